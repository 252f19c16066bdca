"""The `evenbatch` command."""

import logging
import sys
from itertools import takewhile
from traceback import print_exception, walk_tb
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import evenbatch
from evenbatch._support.errors import OversizeError, is_out_of_memory
from evenbatch.cli import _check, _demo, _lidar, _lm, _plan, _qa, _speech
from evenbatch.cli._common import OVERSIZE, is_first_rank

__all__ = ["main"]

_PICKS_DATA = ("--validation", "--split", "--tsv", "--column", "--channel", "--results")


class _Commands(TyperGroup):
    """The parser keeps only a flag's last value. That lets a script override its defaults, but must not drop data."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        flags = [word.partition("=")[0] for word in takewhile("--".__ne__, args)]
        for flag in _PICKS_DATA:
            if flags.count(flag) > 1:
                raise ValueError(
                    f"{flag} is given {flags.count(flag)} times, and takes one value, so all but the last would be "
                    "left out. Give it once: join the data into one file, or run the command for each."
                )
        return super().resolve_command(ctx, args)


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
    if is_out_of_memory(error):
        return " ".join(getattr(error, "__notes__", ())) or "the device is out of memory. Lower --budget."
    return str(error) if isinstance(error, ValueError | ModuleNotFoundError) and _is_refusal(error) else None


def _is_refusal(error: Exception) -> bool:
    """Whether it began in our own code, and not inside a library."""
    *_, (frame, _) = walk_tb(error.__traceback__)
    return bool(frame.f_globals.get("__name__", "").startswith("evenbatch."))
