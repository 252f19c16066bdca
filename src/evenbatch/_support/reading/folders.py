"""List the files in a folder, and the shards of a dataset."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from evenbatch._support.reading.records import document_of
from evenbatch._support.reading.splits import is_held_out, is_training, mixed_splits
from evenbatch._support.reading.text import Fault, blocks_of, opened, text_of, uncompressed_name

_RECORD_SUFFIXES = (".parquet", ".arrow", ".jsonl", ".ndjson", ".bin", ".idx", ".npy", ".tokens")
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|notice|citation|changelog|checksums?|(md5|sha\d+)sums?)(\.(md|txt|rst|cff))?"
    r"|dataset_(infos?|dict)\.json|_success|_(common_)?metadata|cache-\w+\.arrow|.*\.(lock|md5|sha\d+|crc)",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"(\d+)")


class MixedSplitsError(ValueError):
    """A folder holds both training and held-out files. `training` lists the first."""

    def __init__(self, message: str, training: Sequence[Path] = ()) -> None:
        super().__init__(message)
        self.training = list(training)


def visible_entries(folder: Path) -> list[Path]:
    """In order of name. Hidden files, such as the `._name.wav` that macOS adds, are never data."""
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))


def files_under(folder: Path) -> Iterator[Path]:
    """The visible files at any depth, in order of name. Links are followed, into each folder once."""
    waiting, seen = [folder], set()
    while waiting:
        path = waiting.pop()
        if not path.is_dir():
            yield path
        elif (real := os.path.realpath(path)) not in seen:
            seen.add(real)
            waiting += reversed(visible_entries(path))


def shards_in(path: Path) -> list[Path]:
    """The files of one dataset: a file itself, those of a folder that `datasets` saved, or any other folder's."""
    if not path.is_dir():
        return [path]
    listed = _saved_by_datasets(path)
    shards = _data_files(path) if listed is None else listed
    if not shards:
        raise ValueError(f"{path} holds no data. Name a file, or a folder that has some.")
    _check_one_split(path, shards)
    return shards


def grouped_shards(paths: Sequence[Path]) -> list[list[Path]]:
    """Put files together whose names differ only in a count from 0 or 01, as `part-000` and `part-001` do."""
    alike: dict[tuple[object, ...], list[Path]] = {}
    for path in paths:
        stem = re.sub(r"-[0-9a-f]{16}\b", "", path.name)  # older uploads to the hub end in a hash
        alike.setdefault((path.parent, *_NUMBER.split(stem)[::2]), []).append(path)
    groups = []
    for group in alike.values():
        numbers = zip(*(_NUMBER.findall(path.name) for path in group), strict=False)
        counted = any(len(set(column)) > 1 and min(column).startswith("0") for column in numbers)
        groups += [group] if counted else [[path] for path in group]
    return sorted(groups, key=lambda group: paths.index(group[0]))


def _saved_by_datasets(folder: Path) -> list[Path] | None:
    """`save_to_disk` lists its files in order. Other Arrow files beside them are the caches of later calls."""
    if not ((folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()):
        return None
    with opened(folder / "state.json") as stream:
        state = document_of(blocks_of(text_of(stream)), "one object")
        try:
            return [folder / Path(entry["filename"]).name for entry in state["_data_files"]]
        except (LookupError, TypeError):
            raise Fault("it does not list the dataset's files. Save the dataset again.") from None


def _data_files(folder: Path) -> list[Path]:
    files = [path for path in files_under(folder) if not _ABOUT_THE_DATA.fullmatch(path.name)]
    for inner in [path.parent for path in files if path.name == "state.json"]:
        if (listed := _saved_by_datasets(inner)) is not None:
            files = [path for path in files if path.parent != inner] + listed
    if any(uncompressed_name(path.name).lower().endswith(_RECORD_SUFFIXES) for path in files):
        files = [path for path in files if path.suffix.lower() not in (".py", ".md", ".yaml", ".yml", ".log")]
    return sorted(files, key=_counting_order)


def _counting_order(path: Path) -> list[tuple[str, int]]:
    """So that `part-2` comes before `part-10`."""
    pieces = _NUMBER.split(path.as_posix())
    return list(zip(pieces[::2], [*map(int, pieces[1::2]), -1], strict=True))


def _check_one_split(folder: Path, shards: list[Path]) -> None:
    parts = {path: _split_names(path.relative_to(folder)) for path in shards}
    if splits := mixed_splits(name for names in parts.values() for name in names):
        training = [path for path in shards if any(map(is_training, parts[path]))]
        training = [path for path in training if not any(map(is_held_out, parts[path]))]
        example = f", such as {training[0].parent if training[0].parent != folder else training[0]}" if training else ""
        raise MixedSplitsError(
            f"{folder} holds both training and held-out data: {', '.join(splits[:10])}. Name the folder or the files "
            f"of one split{example}.",
            training,
        )


def _split_names(path: Path) -> list[str]:
    """The folders' names, and the words of a shard's, as in `c4-train.00000.json`. A text's title is no split."""
    name = uncompressed_name(path.name).lower()
    is_shard = name.endswith((*_RECORD_SUFFIXES, ".json", ".csv", ".tsv"))
    words = re.findall(r"[a-z]+", name) if is_shard else [re.sub(r"[\d_.-]*\.\w+$", "", name)]
    return [*path.parts[:-1], *(word for word in words if word.isalpha())]
