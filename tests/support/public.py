"""Each public name and flag that the user docs show, one a line, with its arguments or its default.

To pin new ones, run: python tests/support/public.py > tests/fixtures/public.txt
"""

import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import typer

import evenbatch
from evenbatch import cli

_ROOT = Path(__file__).parents[2]


def lines():
    pages = [_ROOT / "README.md", *_ROOT.glob("docs/*.md"), *_ROOT.glob("examples/*.py")]
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    shown = set(re.findall(r"--[a-z][a-z-]*|\w+", text))
    return [line for line in _all_lines() if _words(line) <= shown]


def _words(line):
    """A command's words and its flag, or a name's parts."""
    if line.startswith("evenbatch "):
        *command, flags = line.partition(": ")[0].split()
        return {*command, *(flag for flag in flags.split("/")[:1] if flag.startswith("--"))}
    return {word for word in line.partition("(")[0].split(".") if not word.startswith("__")}


def _all_lines():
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
