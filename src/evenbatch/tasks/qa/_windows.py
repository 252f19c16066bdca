"""Cut contexts into overlapping windows, and map between their tokens and characters.

Each distinct context is tokenized once, however many questions share it. A window is then only three numbers, and its
tokens are put together when a batch needs them.
"""

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.checks import whole
from evenbatch.tasks.qa._squad import Question, listed

LONGEST = 1 << 24  # characters in a context. The tokenizer needs a few hundred bytes for each.
_GROUP = 1 << 19  # characters that are tokenized together, so that a folder needs no more than its longest file


@dataclass(frozen=True, kw_only=True)
class Windowing:
    """How a long context is cut into overlapping windows, each of which the model reads after the question.

    Attributes:
        length: The most tokens in a window, with its question and the special tokens.
        stride: Tokens from one window's start to the next's.
        question_length: Cut questions to this many tokens. By default they are read whole, and one that would fill
            over half a window is refused.
    """

    length: int = 384
    stride: int = 128
    question_length: int | None = None

    def __post_init__(self) -> None:
        for name in ("length", "stride"):
            whole(name, getattr(self, name), least=1)
        if self.question_length is not None:
            whole("question_length", self.question_length, least=1)


class Window(NamedTuple):
    question: int
    start: int  # in the context's tokens
    stop: int


class _Context(NamedTuple):
    ids: NDArray[np.int32]
    offsets: NDArray[np.int32]  # (tokens, 2)


class Encoded:
    """Questions and their contexts, as tokens. `cut_short` has the ids of the questions that lost their ends."""

    def __init__(self, questions: Sequence[Question], tokenizer: Any, windowing: Windowing) -> None:
        self.questions, self._windowing = list(questions), windowing
        pair = tokenizer("a", "b", return_token_type_ids=True)
        sides, ids, types = pair.sequence_ids(), pair["input_ids"], pair["token_type_ids"]
        # The tokenizer's own layout of a pair: special tokens, with one place for each of the two texts.
        places = [at for at, side in enumerate(sides) if side is None or sides.index(side) == at]
        self._layout = [(sides[at], ids[at], types[at]) for at in places]
        self._specials, self._classifier = len(places) - 2, tokenizer.cls_token_id
        self._has_types = "token_type_ids" in tokenizer.model_input_names
        most = windowing.question_length or max(windowing.length // 2, min(64, windowing.length - self._specials - 1))
        if windowing.length <= most + self._specials:
            raise ValueError(f"A window of {windowing.length} has no room after a question of {most}.")

        for one in questions:
            if max(len(one.context), len(one.question)) > LONGEST:
                raise ValueError(f"Question {one.id!r} has a text of over {LONGEST:,} characters. Split it up.")

        core = tokenizer.backend_tokenizer
        core.no_truncation()
        core.no_padding()
        asked = _encodings(core.encode_batch_fast, [one.question.strip() for one in questions])
        whole_ids = [np.array(encoding.ids, np.int32) for encoding in asked]
        self._asked = [ids[:most] for ids in whole_ids]
        self.longest_question = max(map(len, whole_ids), default=0)
        self.cut_short = [question.id for question, ids in zip(questions, whole_ids, strict=True) if len(ids) > most]
        if self.cut_short and windowing.question_length is None:
            ids_of_first = listed(list(dict.fromkeys(self.cut_short))[:3])
            raise ValueError(
                f"Questions of up to {self.longest_question} tokens ({ids_of_first}) leave too little of "
                f"a window of {windowing.length}. Raise --window to {2 * self.longest_question}, or pass "
                f"--question-length {most} to cut off their ends. In Python, those are length and question_length of "
                "Windowing, or Haystack's max_seq_len and max_query_length."
            )
        distinct = list(dict.fromkeys(one.context for one in questions))
        known = dict(zip(distinct, map(_context, _encodings(core.encode_batch, distinct)), strict=True))
        self._contexts = [known[one.context] for one in questions]

    def every_window(self) -> list[Window]:
        return [window for question in range(len(self.questions)) for window in self.windows(question)]

    def windows(self, question: int) -> list[Window]:
        """They cover the context, with no gap even if the stride is longer than a window."""
        room, tokens = self.room(question), len(self._contexts[question].ids)
        stride = min(self._windowing.stride, room)
        return [self.window_at(question, start) for start in range(0, max(tokens - room, 0) + stride, stride)]

    def window_at(self, question: int, start: int) -> Window:
        return Window(question, start, min(start + self.room(question), len(self._contexts[question].ids)))

    def room(self, question: int) -> int:
        return self._windowing.length - self._specials - len(self._asked[question])

    def size(self, window: Window) -> int:
        return self._specials + len(self._asked[window.question]) + window.stop - window.start

    def sample(self, window: Window) -> tuple[dict[str, Any], int, int]:
        """The model's inputs, where the context begins in them, and the place that stands for no answer."""
        texts = self._asked[window.question], self._contexts[window.question].ids[window.start : window.stop]
        parts = [[token] if side is None else texts[side] for side, token, _ in self._layout]
        lengths = list(map(len, parts))
        sample = {"input_ids": np.concatenate(parts)}
        if self._has_types:
            sample["token_type_ids"] = np.repeat([kind for _, _, kind in self._layout], lengths)
        begins = next(at for at, (side, _, _) in enumerate(self._layout) if side == 1)
        nothing = next((at for at, part in enumerate(self._layout) if part[:2] == (None, self._classifier)), 0)
        return sample, sum(lengths[:begins]), sum(lengths[:nothing])

    def tokens_of(self, question: int, span: tuple[int, int]) -> tuple[int, int] | None:
        """The first and last token that a span of characters touches. One character may be several tokens."""
        offsets = self._contexts[question].offsets
        first, last = int(offsets[:, 1].searchsorted(span[0], "right")), int(offsets[:, 0].searchsorted(span[1])) - 1
        return (first, last) if first <= last else None

    def characters_of(self, question: int, first: int, last: int) -> tuple[int, int]:
        """Without the space that some tokens begin with, and with the accents that some tokenizers strip."""
        context, offsets = self.questions[question].context, self._contexts[question].offsets
        start, end = int(offsets[first, 0]), int(offsets[last, 1])
        while end < len(context) and unicodedata.category(context[end]) == "Mn":
            end += 1
        start = end - len(context[start:end].lstrip())
        return start, start + len(context[start:end].rstrip())


def _encodings(encode: Any, texts: list[str]) -> Iterator[Any]:
    start, held = 0, 0
    for stop, text in enumerate(texts, 1):
        if (held := held + len(text)) >= _GROUP or stop == len(texts):
            yield from encode(texts[start:stop], add_special_tokens=False)
            start, held = stop, 0


def _context(encoding: Any) -> _Context:
    offsets = np.fromiter(chain.from_iterable(encoding.offsets), np.int32, 2 * len(encoding))
    return _Context(np.array(encoding.ids, np.int32), offsets.reshape(-1, 2))
