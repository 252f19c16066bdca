"""Find the audio of NeMo's tarred sets inside their tar files, so that it can be read in place and in any order."""

import os
import re
import tarfile
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np

from evenbatch._support.reading.text import Fault
from evenbatch.tasks.speech._audio import SUFFIXES, Recording
from evenbatch.tasks.speech._corpora._entry import MissingFile
from evenbatch.tasks.speech._corpora._hub import audio_column, embedded_rows
from evenbatch.tasks.speech._utterance import Utterance

_RANGE = re.compile(r"(?:[{(\[<]|_OP_)(\d{1,9})\.\.(\d{1,9})(?:[})\]>]|_CL_)")
_TAR = re.compile(r".*[_-](\d+)\.(?:tar|tar\.gz|tgz)")
_MOST_SHARDS = 1_000_000


class NotGiven(Exception):
    """A manifest's line is of a tar file that was not asked for."""


def served(
    utterances: Sequence[Utterance], rank: tuple[int, int], worker: tuple[int, int], reach: int, seed: int
) -> list[int]:
    """The utterances that one loader worker of one rank reads, each given as its number and their count.

    Ranks take equal stretches of the set, as it lies in the tar files. The first utterances fill up the last stretch.
    With a `reach`, the tar files come in a random order, and an utterance moves by up to that many places.
    """
    members = [one._member or Recording(one.path) for one in utterances]
    tars = {tar: number for number, tar in enumerate(dict.fromkeys(member.path for member in members))}
    shard = np.array([tars[member.path] for member in members], int)
    stored = np.lexsort((np.array([member.start for member in members], int), shard))
    share = np.array_split(np.resize(stored, (rank[1], -(-len(stored) // rank[1])))[rank[0]], worker[1])[worker[0]]
    if reach:
        rng = np.random.default_rng(seed)
        share = share[np.argsort(rng.permutation(len(tars))[shard[share]], kind="stable")]
        share = share[np.argsort(np.arange(len(share)) + rng.uniform(0, reach, len(share)))]
    return share.tolist()


def expanded(pattern: str) -> list[str]:
    """The names that `audio_{0..7}.tar` stands for. NeMo also writes the braces as brackets, or as _OP_ and _CL_."""
    if not (found := _RANGE.search(pattern)) or os.path.exists(pattern):  # noqa: PTH110
        return [pattern]
    width = len(found[1]) if found[1].startswith("0") else 0
    numbers, endings = range(int(found[1]), int(found[2]) + 1), expanded(pattern[found.end() :])
    if not 0 < len(numbers) * len(endings) <= _MOST_SHARDS:
        raise ValueError(f"{pattern} must stand for 1 to {_MOST_SHARDS:,} files. Correct its range.")
    return [f"{pattern[: found.start()]}{number:0{width}}{ending}" for number in numbers for ending in endings]


class Shards:
    """The tar files that are `given`, or else those beside a manifest. Each is listed when it is first needed."""

    def __init__(self, manifest: Path | None = None, given: Sequence[Path] = ()) -> None:
        self._manifest, self._given = manifest, list(given)
        self._listed: dict[Path, dict[str, list[Recording]]] = {}
        self._members: dict[Path, dict[str, Recording]] = {}

    def member(self, name: str, shard: object, loose: Path) -> Recording | None:
        """The member that a manifest's line means. None if it means the file `loose`, as it is not of a tarred set."""
        if not self._given and (archive := _archive_above(loose)):
            return self._inside(archive, loose.relative_to(archive).as_posix())
        if not self._given and ((shard is None and os.path.isfile(loose)) or not self._numbered):  # noqa: PTH113
            return None
        stem = Path(name).stem  # the suffix changes if the set was made with another codec
        keys = stem, re.sub(r"-sub\d+$", "", stem)  # further segments of a file are named so
        own = (self._list(tar) for tar in self._numbered.get(str(shard), []))
        found = next((_only(members[key], name) for members in own for key in keys if key in members), None)
        if found or (not self._given and os.path.isfile(loose)):  # noqa: PTH113
            return found
        if shard is None and not self._given and Path(name).name != name:  # a tarred set's names have no folders
            return None
        if found := next((_only(self._all[key], name) for key in keys if key in self._all), None):
            return found
        if self._given:
            raise NotGiven
        raise MissingFile(
            f"there is no file {loose}, and no tar file holds {name}. Correct the name, or add its tar file."
        )

    def _inside(self, archive: Path, name: str) -> Recording:
        """A path may lead into a tar, Parquet or Arrow file, as an `Utterance`'s does."""
        if archive not in self._members:
            if column := audio_column(archive):
                members = [recording for _, _, recording in embedded_rows(archive, column) if recording]
            else:
                members = list(chain.from_iterable(self._list(archive).values()))
            self._members[archive] = {recording.member: recording for recording in members}
        if name not in self._members[archive]:
            raise MissingFile(f"{archive} holds no {name}. If it has changed, make the manifest again.")
        return self._members[archive][name]

    @cached_property
    def _numbered(self) -> dict[str, list[Path]]:
        tars = self._given
        if self._manifest and not tars:
            folder = self._manifest.absolute().parent
            folder = folder.parent if folder.name == "sharded_manifests" else folder
            tars = sorted(path for path in folder.glob("[!.]*") if _TAR.fullmatch(path.name))
        numbered = defaultdict(list)
        for tar in tars:
            found = _TAR.fullmatch(tar.name)
            numbered[str(int(found[1])) if found else ""].append(tar)
        return numbered

    @cached_property
    def _all(self) -> dict[str, list[Recording]]:
        every: dict[str, list[Recording]] = defaultdict(list)
        for tar in chain.from_iterable(self._numbered.values()):
            for key, members in self._list(tar).items():
                every[key] += members
        return dict(every)

    def _list(self, tar: Path) -> dict[str, list[Recording]]:
        """Its audio, by name without folder or suffix."""
        if tar not in self._listed:
            members = defaultdict(list)
            try:
                with tarfile.open(tar, "r:") as archive:
                    for one in archive:
                        if one.isfile() and one.name.lower().endswith(SUFFIXES):
                            name = Path(one.name.lstrip("/"))
                            members[name.stem].append(Recording(tar, name.as_posix(), one.offset_data, one.size))
            except tarfile.TarError as error:
                remedy = "Copy it again or, if it is compressed, run gunzip on it."
                raise Fault(f"{tar} is not a whole, plain tar file ({error}). {remedy}") from None
            self._listed[tar] = dict(members)
        return self._listed[tar]


def _archive_above(path: Path) -> Path | None:
    nearest = next(filter(os.path.exists, path.parents), None)
    return nearest if nearest and nearest.is_file() else None


def _only(members: list[Recording], name: str) -> Recording:
    """A file whose segments are in several shards is stored in each."""
    members = [one for one in members if one.member == Path(name.lstrip("/")).as_posix()] or members
    if len({(one.member, one.size) for one in members}) > 1:
        raise Fault(f'{name} may be {members[0]} or {members[-1]}. Give its name in full, and its "shard_id".')
    return members[0]
