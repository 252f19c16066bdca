"""The `evenbatch` command."""

import dis
import logging
import re
import sys
from collections import Counter
from traceback import print_exception
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import evenbatch
from evenbatch._support.errors import OversizeError
from evenbatch.cli import _check, _demo, _lidar, _lm, _plan, _qa, _speech
from evenbatch.cli._common import OVERSIZE, is_first_rank

__all__ = ["main"]

_PICKS_DATA = {"--validation", "--split", "--tsv", "--column", "--channel", "--results"}


class _Commands(TyperGroup):
    """Looks for a flag of any command that is given twice, as the parser keeps only its last value.

    Scripts put a flag after their defaults in order to override one, so that is allowed, unless it would drop data.
    """

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        resolved = super().resolve_command(ctx, args)
        _check_repeats(ctx, *resolved)
        return resolved


def _check_repeats(parent: Any, name: str | None, command: Any, words: list[str]) -> None:
    context = command.context_class(command, parent, name, resilient_parsing=True)  # faults are reported later
    values, rest, order = command.make_parser(context).parse_args(list(words))
    for flag, count in Counter(order).items():
        if count > 1 and not (flag.multiple or flag.count) and (flag.secondary_opts or not flag.is_flag):
            if _PICKS_DATA.intersection(flag.opts):
                raise ValueError(
                    f"{flag.opts[0]} is given {count} times, and takes one value, so all but the last would be left "
                    "out. Give it once: join the data into one file, or run the command for each."
                )
            last = values[flag.name]
            logging.getLogger("evenbatch").warning(
                "%s is given %d times, and takes one value. Only the last is used: %s",
                "/".join(flag.opts + flag.secondary_opts),
                count,
                (flag.opts if last else flag.secondary_opts)[0] if flag.is_flag else last,
            )
    if rest and rest[0] in getattr(command, "commands", ()):
        _check_repeats(context, rest[0], command.commands[rest[0]], rest[1:])


_app = typer.Typer(
    cls=_Commands, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
_app.command()(_plan.plan)
_app.command()(_demo.demo)
_app.command()(_check.check)
_app.add_typer(_lm.app, name="lm")
_app.add_typer(_qa.app, name="qa")
_app.add_typer(_speech.app, name="speech")
_app.add_typer(_lidar.app, name="lidar")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"evenbatch {evenbatch.__version__}")
        raise typer.Exit


@_app.callback()
def _evenbatch(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
    traceback: Annotated[
        bool, typer.Option("--traceback", envvar="EVENBATCH_TRACEBACK", help="Show where an error came from.")
    ] = False,
) -> None:
    """Uneven data in, even batches out."""
    context.obj["traceback"] = traceback


def main() -> None:
    """Run the command line. Here, and only here, a user's mistake becomes one message and exit status 1."""
    log, handler = logging.getLogger("evenbatch"), logging.StreamHandler() if is_first_rank() else logging.NullHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    switches = {"traceback": False}
    try:
        _app(prog_name="evenbatch", obj=switches)
    except Exception as error:
        cause: BaseException | None = error
        while cause and switches["traceback"]:  # also show the errors that `raise ... from None` replaced
            cause.__suppress_context__, cause = False, cause.__context__
        if (message := _message(error)) is None:
            error.add_note("evenbatch did not expect this error. Please report it, with the traceback above.")
            raise
        if switches["traceback"]:
            print_exception(error)
        sys.exit(f"Error: {message}")
    finally:
        log.removeHandler(handler)
        if (distributed := sys.modules.get("torch.distributed")) and distributed.is_initialized():
            distributed.destroy_process_group()


def _message(error: Exception) -> str | None:
    """What to tell the user, or None for a fault of ours."""
    if isinstance(error, OversizeError):
        return f"Sample {error.sample + 1}: {error.problem} {OVERSIZE}"
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}. Check the path." if error.filename else str(error)
    if isinstance(error, MemoryError):
        return "there is not enough memory. Use less data, or a larger machine."
    if isinstance(error, RuntimeError) and re.search("out of memory|can't allocate memory", str(error)):  # PyTorch's
        return "the device is out of memory. Lower --budget, and raise --accumulate to keep the step's size."
    return str(error) if isinstance(error, ValueError | ModuleNotFoundError) and _is_refusal(error) else None


def _is_refusal(error: Exception) -> bool:
    """Whether it began at a `raise` statement of ours, and not in a library or in an operation such as `int(text)`."""
    origin = error.__traceback__
    while origin and origin.tb_next:
        origin = origin.tb_next
    if not origin or not origin.tb_frame.f_globals.get("__name__", "").startswith("evenbatch."):
        return False
    return dis.opname[origin.tb_frame.f_code.co_code[origin.tb_lasti]] == "RAISE_VARARGS"
