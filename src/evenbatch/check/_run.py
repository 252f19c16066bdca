"""Run the checks in order, on all ranks."""

import platform
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from evenbatch._support.extras import BESIDE_HAYSTACK, is_beside_haystack, require
from evenbatch.check import _machine, _planner
from evenbatch.check._outcome import Outcome, outcome_of

_PATIENCE = timedelta(minutes=3)  # for a rank that has failed, or cannot be reached
_Checks = dict[str, Callable[[], str]]


class Checkup:
    """Iterate for each check's outcome. `machine` says where they run, and `left_out` what was not checked."""

    def __init__(self, device: str, folder: Path | None) -> None:
        self.machine: dict[str, Any] = {"system": platform.platform()}
        self._checks: _Checks = {"planner": _planner.plans, "samplers": _planner.samplers}
        self._gathered: Callable[[Any], list[Any]] = lambda value: [value]
        if folder is not None and not folder.is_dir():
            raise ValueError(f"--folder is {folder}, which is not a folder. Name one that exists.")
        if device.lower() != "auto":
            require("train", *_machine.TRAINING)
        missing = [name for name in _machine.TRAINING if find_spec(name) is None]
        advice = f'Models were not checked: Python lacks {", ".join(missing)}. Run: pip install "evenbatch[train]"'
        self.left_out = advice if missing else None
        if is_beside_haystack():
            self.left_out = f"Models were not checked. {BESIDE_HAYSTACK.format(extra='train')}"
        elif not missing:
            self._checks["versions"] = _machine.supported
            if outcome_of("versions", _machine.supported).passed:
                self._checks |= self._on_device(device, folder)

    def __iter__(self) -> Iterator[Outcome]:
        for name, check in self._checks.items():
            here = outcome_of(name, check)
            try:
                outcomes = self._gathered(here)
            except RuntimeError as error:  # the group is broken, so nothing more can be learnt
                yield replace(here, passed=False, detail=f"{here.detail}\nThe ranks then lost each other: {error}")
                return
            failed = [rank for rank, outcome in enumerate(outcomes) if not outcome.passed]
            shown = outcomes[failed[0] if failed else 0]
            where = f"on rank {', '.join(map(str, failed))}: " if failed and len(outcomes) > 1 else ""
            yield replace(shown, detail=where + shown.detail)

    def finish(self) -> None:
        """Wait for the first rank to print, since `torchrun` ends all the ranks as soon as one exits with a failure."""
        with suppress(RuntimeError):
            self._gathered(None)

    def _on_device(self, name: str, folder: Path | None) -> _Checks:
        import torch

        from evenbatch.check import _attention, _batches, _collectives, _precision, _splitting, _training
        from evenbatch.distributed._internal import gathered, rank_and_ranks
        from evenbatch.training._internal import is_bf16, joined_on

        device, self._gathered = joined_on(name, _PATIENCE), gathered
        ranks, dtypes = rank_and_ranks()[1], [torch.float32] + [torch.bfloat16] * is_bf16(device, "auto")
        self.machine |= {"device": str(device), "ranks": ranks, "threads": torch.get_num_threads()}
        if ranks > 1:
            self.machine["backend"] = torch.distributed.get_backend_config()
        if device.type == "cuda":
            card = torch.cuda.get_device_properties(device)
            built = {"cuda": torch.version.cuda or torch.version.hip, "cudnn": torch.backends.cudnn.version()}
            self.machine |= {"gpu": card.name, "capability": f"{card.major}.{card.minor}", **built}
        elif name.lower() == "auto":
            self.left_out = "No GPU was checked, as PyTorch sees none."
        alone = {
            "attention": _attention.kernels,
            "flat": _batches.flat,
            "shared prefixes": _batches.shared_prefixes,
            "padded": _batches.padded,
            "unpad": _batches.unpadded,
        }
        checks: _Checks = {title: partial(check, device, dtypes) for title, check in alone.items()}
        if ranks > 1:
            checks |= {"ranks": _collectives.agreement, "collectives": partial(_collectives.gradients, device)}
            checks["context parallel"] = partial(_splitting.split_samples, device, dtypes)
            checks["sharded resume"] = partial(_training.resuming, name, folder, shard=True)
        checks["resume"] = partial(_training.resuming, name, folder, shard=False)
        if device.type == "cpu" or torch.bfloat16 in dtypes:
            checks["bf16"] = partial(_precision.in_bf16, name, shard=False)
            checks |= {"sharded bf16": partial(_precision.in_bf16, name, shard=True)} if ranks > 1 else {}
        return checks | {"speed": partial(_training.speed, name, device.type == "cuda")}
