"""The `evenbatch` command."""

import sys
from typing import Annotated

import typer

import evenbatch
from evenbatch.cli import _demo, _plan

__all__ = ["main"]

_app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
_app.command()(_plan.plan)
_app.command()(_demo.demo)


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
    try:
        _app(prog_name="evenbatch")
    except ValueError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {error.filename}: {error.strerror}. Check the path." if error.filename else f"Error: {error}")
    except MemoryError:
        sys.exit("Error: there is not enough memory. Use a part of the sizes, or a larger machine.")
