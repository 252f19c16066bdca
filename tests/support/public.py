"""Every public name, argument and flag, one a line.

To pin new ones, run: python tests/support/public.py > tests/fixtures/public.txt
"""

import importlib
import inspect
import pkgutil
import re

import typer

import evenbatch
from evenbatch import cli


def lines():
    names = [
        module.name for module in pkgutil.walk_packages(evenbatch.__path__, "evenbatch.") if "._" not in module.name
    ]
    for module in map(importlib.import_module, ["evenbatch", *names]):
        for name in getattr(module, "__all__", ()):
            yield from _described(f"{module.__name__}.{name}", getattr(module, name))
    yield from _commands("evenbatch", typer.main.get_command(cli._app))


def _described(name, thing):
    yield name + (_signature(thing) if inspect.isfunction(thing) else "")
    if inspect.isclass(thing):
        own = [kind for kind in thing.__mro__ if kind.__module__.startswith("evenbatch")]
        members = {key for kind in own for key in (*vars(kind), *vars(kind).get("__annotations__", ()))}
        for member in sorted(members):
            if not member.startswith("_") or member in ("__init__", "__call__", "__iter__", "__len__", "__getitem__"):
                value = getattr(thing, member, None)
                yield f"{name}.{member}" + (_signature(value) if inspect.isroutine(value) else "")


def _signature(function):
    parameters = inspect.signature(function).parameters.values()
    kept = [one.replace(annotation=one.empty) for one in parameters if not one.name.startswith("_")]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(kept)))


def _commands(name, command):
    for one in command.params:
        default = "required" if one.required else getattr(one.default, "value", one.default)
        yield f"{name} {'/'.join(one.opts + one.secondary_opts)}: {default}"
    for word, inner in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {word}", inner)


if __name__ == "__main__":
    print(*lines(), sep="\n")
