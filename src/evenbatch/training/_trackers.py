"""Send each step's numbers to Accelerate's trackers, such as TensorBoard."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from accelerate import PartialState, tracking

_FOLDER = "trackers"


class Trackers(ExitStack):
    """Every rank checks the names. Only the first calls `start`, so only it logs."""

    def __init__(self, names: Sequence[str], run: Path | None) -> None:
        super().__init__()
        self._run, self._started = run, list[Any]()
        installed = set(map(str, tracking.get_available_trackers()))
        missing = set(tracking.LoggerType.list()) - installed
        for name in names:
            if name not in tracking.LOGGER_TYPE_TO_CLASS:
                raise ValueError(f"track is {name!r}. Pass one of {', '.join(tracking.LOGGER_TYPE_TO_CLASS)}.")
            if name in missing:
                raise ValueError(f"track is {name!r}, which is not installed. Run: pip install {name}")
            if run is None and tracking.LOGGER_TYPE_TO_CLASS[name].requires_logging_directory:
                raise ValueError(f"track is {name!r}, which writes into the run's folder. Pass out too.")
        self._kinds = [tracking.LOGGER_TYPE_TO_CLASS[name] for name in dict.fromkeys(names)]

    def start(self, on_cpu: bool) -> None:
        if self._kinds and not PartialState._shared_state:  # the trackers log through it, so it is lent for the run
            PartialState(cpu=on_cpu)
            self.callback(PartialState._reset_state)
        for kind in self._kinds:
            place = [str(self._run / _FOLDER)] if self._run and kind.requires_logging_directory else []
            tracker = kind(self._run.resolve().name if self._run else "evenbatch", *place)
            tracker.start()
            self.callback(tracker.finish)
            self._started.append(tracker)

    def log(self, line: Mapping[str, Any]) -> None:
        for tracker in self._started:
            tracker.log({name: value for name, value in _numbers(line) if name != "step"}, step=line["step"])


def _numbers(values: Mapping[str, Any], above: str = "") -> Iterator[tuple[str, float]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{above}{name}/")
        elif isinstance(value, int | float):
            yield f"{above}{name}", value
