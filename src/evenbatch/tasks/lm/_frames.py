"""Remember what a template writes around plain messages, so that the next such conversation is rendered only once.

A frame is used only where it gives, letter for letter, the text that the template gave.
"""

from dataclasses import dataclass
from itertools import accumulate

from evenbatch._support.reading.documents import Message, Span, Tools

Turns = tuple[tuple[str, bool], ...]  # each message's role, and whether it is a target


def plain_turns(messages: list[Message], tools: Tools) -> Turns | None:
    """None unless each message is only text, with no white space to trim and no tag to open it."""
    for message in messages:
        content, has_more = message.content, message.reasoning or message.calls or message.rest or message.partly_masked
        if tools or has_more or not content or content[0] == "<" or content[0].isspace() or content[-1].isspace():
            return None
    return tuple((message.role, message.target) for message in messages)


@dataclass(frozen=True)
class Frame:
    """`gaps` surround the contents. `margins` say how far each target starts and ends from its message's content."""

    gaps: list[str]
    margins: list[tuple[int, int, int]]  # after the message's number

    @classmethod
    def of(cls, text: str, contents: list[Span], targets: dict[int, Span]) -> "Frame":
        bounds = [0, *(place for span in contents for place in span), len(text)]
        gaps = [text[start:stop] for start, stop in zip(bounds[::2], bounds[1::2], strict=True)]
        return cls(
            gaps, [(at, start - contents[at][0], stop - contents[at][1]) for at, (start, stop) in targets.items()]
        )

    def targets_in(self, text: str, messages: list[Message]) -> list[Span] | None:
        """None if the text is not these messages in this frame."""
        pieces = [piece for gap, message in zip(self.gaps, messages, strict=False) for piece in (gap, message.content)]
        if "".join([*pieces, self.gaps[-1]]) != text:
            return None
        ends = list(accumulate(map(len, pieces)))
        return [(ends[2 * at] + before, ends[2 * at + 1] + after) for at, before, after in self.margins]
