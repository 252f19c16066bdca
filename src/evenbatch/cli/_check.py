"""`evenbatch check`."""

import json
import logging
from dataclasses import asdict
from pathlib import Path
from textwrap import indent
from typing import Annotated, Any

import typer

from evenbatch.check._internal import Checkup, Outcome, versions
from evenbatch.cli import _options as options
from evenbatch.cli._common import is_first_rank, quieten


def check(
    device: options.DeviceOption = "auto",
    folder: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Where to try a save. All ranks must see it.")
    ] = None,
    as_json: options.JsonOption = False,
) -> None:
    """Prove on this machine that batching changes no result, and time it. It takes about a minute, with no download."""

    def say(text: str) -> None:
        if is_first_rank():
            typer.echo(text, err=as_json)

    logging.getLogger("evenbatch").setLevel(logging.WARNING)
    say(_listed(installed := versions()))
    checkup, outcomes = Checkup(device, folder), []
    if "device" in checkup.machine:
        quieten()
    say(_listed(checkup.machine) + "\n")
    for outcome in checkup:
        outcomes.append(outcome)
        say(_line(outcome))
    failed = [outcome.name for outcome in outcomes if not outcome.passed]
    verdict = f"Failed: {', '.join(failed)}. For a bug report, add --json." if failed else "All checks passed."
    say(f"\n{verdict} {checkup.left_out or ''}".rstrip())
    if as_json and is_first_rank():
        facts = {"versions": installed, "machine": checkup.machine, "left_out": checkup.left_out}
        print(json.dumps({"passed": not failed, "checks": list(map(asdict, outcomes)), **facts}), flush=True)
    checkup.finish()
    raise typer.Exit(1 if failed else 0)


def _listed(facts: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in facts.items())


def _line(outcome: Outcome) -> str:
    return f"{'ok' if outcome.passed else 'FAILED':<7}{outcome.name:<17}{indent(outcome.detail, ' ' * 24).lstrip()}"
