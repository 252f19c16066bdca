"""What the reader of records must know of a tokenizer, and what stands in where there is none."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from evenbatch._support.reading.documents._content import Span
from evenbatch._support.reading.documents._messages import Message, Tools
from evenbatch._support.reading.tokens import SpecialTokens


class ChatWriter(Protocol):
    def documents(self, messages: list[Message], tools: Tools) -> Iterator[tuple[str, list[Span]]]:
        """The conversation as one text or more, each with the spans of its targets."""

    def reads(self, field: str) -> bool:
        """Whether this field of a message may be written."""


@dataclass(frozen=True)
class Vocabulary:
    chat: ChatWriter
    end_text: str  # the token that ends a document, spelt out
    largest_id: int
    special: SpecialTokens


class _BareChat:
    """Only what the conversation says, with no roles or tags. It serves to count characters."""

    def documents(self, messages: list[Message], tools: Tools) -> Iterator[tuple[str, list[Span]]]:
        parts = [json.dumps(tool, ensure_ascii=False, default=str) for tool in tools]
        for message in messages:
            parts += [message.reasoning, message.content]
            parts += [call.name + json.dumps(call.arguments, ensure_ascii=False, default=str) for call in message.calls]
        yield "".join(parts), []

    def reads(self, field: str) -> bool:
        return False


CHARACTERS = Vocabulary(_BareChat(), "", 2**63 - 1, SpecialTokens(None, None))
