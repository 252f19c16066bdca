"""Tell the names that corpora give to their training and held-out parts."""

import re
from collections.abc import Iterable

_TRAINING = re.compile(r"train(?:ing)?(?![a-z])", re.IGNORECASE)
_HELD_OUT = re.compile(
    r"(?:dev(?:elopment)?|val(?:id(?:ation)?)?|test(?:ing)?|eval(?:uation)?)(?![a-z])", re.IGNORECASE
)


def is_training(name: str) -> bool:
    """Such as "train-clean-100" or "train.tsv"."""
    return bool(_TRAINING.match(name))


def is_held_out(name: str) -> bool:
    """Such as "dev-clean" or "test.tsv"."""
    return bool(_HELD_OUT.match(name))


def mixed_splits(names: Iterable[str]) -> list[str]:
    """The names that are of splits, if they include both a training and a held-out one. Otherwise none."""
    distinct = sorted({name.strip() for name in names})
    training, held_out = list(filter(is_training, distinct)), list(filter(is_held_out, distinct))
    return training + held_out if training and held_out else []


def check_one_split(source: object, values: Iterable[str]) -> None:
    """Refuse a table whose `split` column has these values, if it would be trained on together with its own test."""
    if splits := mixed_splits(values):
        raise ValueError(
            f'{source}: its "split" field mixes {", ".join(splits[:10])}, so held-out samples would be trained on, or '
            "training samples scored. Save each split as a file of its own or, to use them all, remove the field."
        )
