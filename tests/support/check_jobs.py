"""`evenbatch check` on real processes, with a fault put in or with none."""

import contextlib
import io
import json
import os
import sys

from evenbatch.check import _batches, _collectives, _machine, _planner, _training
from evenbatch.cli import main


def check(fault=None):
    """The exit status, and the JSON if this rank printed any. The checks that need no other rank are left out."""
    _planner.plans = _planner.samplers = _batches._compared = lambda *_: "left out"
    _training._STEPS = 3
    if fault:
        _training.resuming = _training.speed = lambda *_, **__: "left out"
        _collectives.loss_scale = lambda targets, real=_collectives.loss_scale: real(targets) / 2
        if os.environ["RANK"] == "1":
            _collectives.versions = lambda: _machine.versions() | {"numpy": "1.0"}
            _planner.plans = lambda: 1 / 0
    sys.argv = ["evenbatch", "check", "--json", "--device", "cpu"]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            main()
        except SystemExit as ended:
            return ended.code, json.loads(printed.getvalue() or "null")
