"""The `evenbatch` command."""

import logging
import re
import sys
from typing import Annotated

import typer

import evenbatch
from evenbatch.cli import _demo, _lidar, _lm, _plan, _qa, _speech
from evenbatch.cli._common import is_first_rank

__all__ = ["main"]

_app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
_app.command()(_plan.plan)
_app.command()(_demo.demo)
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
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Uneven data in, even batches out."""


def main() -> None:
    """Run the command line. Here, and only here, a user's mistake becomes one message and exit status 1."""
    log, handler = logging.getLogger("evenbatch"), logging.StreamHandler() if is_first_rank() else logging.NullHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        _app(prog_name="evenbatch")
    except (ValueError, ModuleNotFoundError) as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {error.filename}: {error.strerror}. Check the path." if error.filename else f"Error: {error}")
    except MemoryError:
        sys.exit("Error: there is not enough memory. Use less data, or a larger machine.")
    except RuntimeError as error:
        if not re.search("out of memory|can't allocate memory", str(error)):  # PyTorch's, on a GPU and on a CPU
            raise
        sys.exit("Error: the device is out of memory. Lower --budget, and raise --accumulate to keep the step's size.")
    finally:
        log.removeHandler(handler)
        if (distributed := sys.modules.get("torch.distributed")) and distributed.is_initialized():
            distributed.destroy_process_group()
