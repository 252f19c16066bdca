"""Count the tokens of conversations with images or audio, from the files' headers.

A processor writes each image out as some tokens of structure around runs of a placeholder. That text is learnt from a
blank image, with each run cut to one token, and the processor's own arithmetic gives the runs' length for any size.
The arithmetic is private, so the counts are compared with the processor's on a few records. If they differ, and for
audio and video, every record goes through the processor.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from transformers.utils.logging import tqdm

from evenbatch._support.private_transformers import image_layout
from evenbatch._support.types import Ints
from evenbatch.integrations.transformers._headers import NoHeaderError, audio_length, image_size
from evenbatch.integrations.transformers._records import (
    Conversation,
    check_no_file_is_unread,
    conversation_of,
    undecoded,
    unread_columns,
)

_log = logging.getLogger("evenbatch")
_TRIED_SIZES = [(64, 64), (150, 700), (700, 420)]  # if all have one text, then so has any size


class Count(NamedTuple):
    tokens: int
    media_tokens: int  # those that a tower computes


def measure(records: Iterable[Any], processor: Any) -> Ints:
    """The number of tokens that a processor gives each record, with no image or recording decoded.

    Args:
        records: A list or a `datasets.Dataset`. Each has `messages`, or a `prompt` and a `completion`. Its files are in
            the messages' content, or in `images` or `audio`. A file is a path, a URL, bytes, base64, a PIL image or
            an array.
        processor: The model's, as from `AutoProcessor`. The count is that of its `apply_chat_template`.
    """
    if not hasattr(processor, "tokenizer"):
        raise TypeError(f"processor is a {type(processor).__name__}. Pass the model's processor, from AutoProcessor.")
    return count_records(records, processor, lambda _, record: _by_processor(record, processor))[:, 0]


def count_records(
    records: Iterable[Any],
    processor: Any,
    exact: Callable[[int, Any], Count],
    show_progress: bool = False,
    limit: float = np.inf,
) -> Ints:
    """A `Count` for each record. `exact` gives the true one, from a record's number and the record.

    It may cut a record to `limit` tokens.
    """
    counter, counts, witnesses = _QuickCounter(processor), [], _Witnesses()
    for number, record in enumerate(_progress(records, show_progress)):
        with _naming(number):
            if (count := counter.count(record)) is None:
                count = exact(number, record)
            elif count.tokens < limit:
                witnesses.add(number, record, count)
            counts.append((min(count.tokens, limit), count.media_tokens))

    table = np.array(counts, np.int64).reshape(-1, 2)
    added = {exact(number, record).tokens - table[number, 0] for number, record in witnesses.chosen()}
    if len(added) <= 1:  # such as a first token that the template does not write
        table[witnesses.numbers, 0] += sum(added)
        return table
    _log.warning("The files' headers do not give these records' sizes, so each is processed in full. That is slower.")
    for number, record in enumerate(_progress(records, show_progress)):
        with _naming(number):
            table[number] = exact(number, record)
    return table


def media_tokens_in(ids: Any, owner: Any) -> int:
    """`owner` is a processor or a model's config."""
    placeholders = [getattr(owner, f"{kind}_token_id", None) for kind in ("image", "video", "audio")]
    return int(np.isin(ids, [token for token in placeholders if token is not None]).sum())


def _progress(records: Any, show_progress: bool) -> Any:
    if not hasattr(records, "__len__"):
        raise TypeError(f"records is a {type(records).__name__}, which has no length. Pass a list or a Dataset.")
    return tqdm(undecoded(records), total=len(records), desc="Measuring samples", disable=not show_progress, delay=1)


@contextmanager
def _naming(number: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"This came from measuring record {number:,}.")
        raise


def _by_processor(record: Any, processor: Any) -> Count:
    """Blank images and silence stand in for the files."""
    check_no_file_is_unread(record, conversation := conversation_of(record))
    conversation = _with_stand_ins(conversation, "image", lambda image: _blank(image_size(image)))
    if conversation.files("audio"):
        rate = processor.feature_extractor.sampling_rate
        conversation = _with_stand_ins(conversation, "audio", lambda audio: np.zeros(audio_length(audio, rate), "f4"))
    batch = processor.apply_chat_template(
        [conversation.messages], tokenize=True, return_dict=True, **conversation.template_options
    )
    return Count(len(batch["input_ids"][0]), media_tokens_in(batch["input_ids"][0], processor))


def _with_stand_ins(conversation: Conversation, kind: str, stand_in: Callable[[Any], Any]) -> Conversation:
    def replaced(file: Any) -> Any:
        try:
            return stand_in(file)
        except NoHeaderError:
            return file

    return conversation.with_files(kind, replaced)


def _blank(size: tuple[int, int]) -> Any:
    from PIL import Image

    return Image.new("RGB", size[::-1], "grey")


class _Witnesses:
    """The few records whose quick counts are checked: the first, and those with the most and the fewest of things."""

    def __init__(self) -> None:
        self.numbers: list[int] = []
        self._best: dict[int, tuple[float, int, Any]] = {}

    def add(self, number: int, record: Any, count: Count) -> None:
        self.numbers.append(number)
        images = len(conversation_of(record).files("image"))
        merits = 0, images, -images, count.media_tokens, -(count.media_tokens or np.inf), count.tokens, -count.tokens
        for kind, merit in enumerate(merits):
            if kind not in self._best or merit > self._best[kind][0]:
                self._best[kind] = merit, number, record

    def chosen(self) -> list[tuple[int, Any]]:
        return list({number: record for _, number, record in self._best.values()}.items())


class _ImageText(NamedTuple):
    text: str  # with each run of the placeholder cut to one token
    added_tokens: int  # what the cut leaves out, less the count of the processor's arithmetic


class _QuickCounter:
    def __init__(self, processor: Any) -> None:
        self._processor, self._layout_of = processor, cache(lambda size: image_layout(processor, size))
        self._texts: dict[Any, _ImageText] = {}  # by an image's layout
        self._only_text: _ImageText | None = None
        self._knows_images = False
        with suppress(Exception):  # a processor may lack the arithmetic, or fail in any way on a bare image
            if len(texts := set(map(self._text_of, _TRIED_SIZES))) == 1:
                self._only_text = texts.pop()
            self._knows_images = True

    def count(self, record: Any) -> Count | None:
        """None if only the processor or the collator can tell. If the record is at fault, they will say so."""
        with suppress(Exception):  # such as a URL, a path below a collator's own folder, or messages in its own form
            conversation = conversation_of(record)
            if conversation.kinds() or not unread_columns(record):
                return self._count(conversation)
        return None

    def _count(self, conversation: Conversation) -> Count | None:
        types = {part["type"] for message in conversation.messages for part in message["content"]}
        if types - ({"text", "image"} if self._knows_images else {"text"}):
            return None
        sizes, options = list(map(image_size, conversation.files("image"))), conversation.template_options
        text = self._processor.apply_chat_template(conversation.messages, tokenize=False, **options)
        between = text.split(self._processor.image_token) if sizes else [text]
        if len(between) != len(sizes) + 1:
            return None
        images = [self._only_text or self._text_of(size) for size in sizes]
        text = between[0] + "".join(image.text + after for image, after in zip(images, between[1:], strict=True))
        media_tokens = sum(self._layout_of(size)[0] for size in sizes)
        written = len(self._processor.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
        return Count(written + media_tokens + sum(image.added_tokens for image in images), media_tokens)

    def _text_of(self, size: tuple[int, int]) -> _ImageText:
        layout, processor = self._layout_of(size), self._processor
        if layout not in self._texts:
            batch = processor(images=[[_blank(size)]], text=[processor.image_token], add_special_tokens=False)
            ids = np.ravel(batch["input_ids"]).tolist()
            runs = [list(run) for _, run in groupby(ids)]
            placeholder = max(runs, key=len)[0]
            cut = [token for run in runs for token in (run[:1] if run[0] == placeholder else run)]
            text = processor.tokenizer.decode(cut, clean_up_tokenization_spaces=False)
            self._texts[layout] = _ImageText(text, len(ids) - len(cut) - layout[0])
        return self._texts[layout]
