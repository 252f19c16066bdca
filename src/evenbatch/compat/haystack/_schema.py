"""The least of Haystack's `Document`, `Answer` and `Span` that a reader needs."""

import hashlib
from dataclasses import asdict, dataclass, field
from typing import Any

from evenbatch._support.checks import one_of


@dataclass
class Document:
    """A text. Its `id` is by default a hash of that text, though not the one that Haystack takes."""

    content: str
    content_type: str = "text"
    id: str | None = None
    score: float | None = None
    meta: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        one_of("content_type", self.content_type, ("text",))
        if not isinstance(self.content, str):
            raise TypeError(f"content is a {type(self.content).__name__}. Pass the document's text.")
        if self.id is None:
            self.id = hashlib.blake2b(self.content.encode(errors="replace"), digest_size=16).hexdigest()
        self.id, self.meta = str(self.id), self.meta or {}

    def to_dict(self) -> dict[str, Any]:
        """Its fields by name, which `from_dict` takes."""
        return asdict(self)

    @classmethod
    def from_dict(cls, dict: dict[str, Any]) -> "Document":
        """Make a document from its fields. Keys that are no field of a document go into `meta`."""
        own = {name: value for name, value in dict.items() if name in cls.__annotations__}
        rest = {name: value for name, value in dict.items() if name not in own}
        own["meta"] = (own.get("meta") or {}) | rest
        return cls(**own)


@dataclass
class Span:
    """A place in a text, in characters: `text[start:end]`."""

    start: int
    end: int


@dataclass
class Answer:
    """What a reader found. `answer` is its text, and empty for no answer. `context` is the text around it."""

    answer: str
    type: str = "extractive"
    score: float | None = None
    context: str | None = None
    offsets_in_document: list[Span] | None = None
    offsets_in_context: list[Span] | None = None
    document_ids: list[str] | None = None
    meta: dict[str, Any] = field(default_factory=dict)

    def __lt__(self, other: "Answer") -> bool:
        return (self.score or 0) < (other.score or 0)

    def to_dict(self) -> dict[str, Any]:
        """Its fields by name, with each `Span` as a dict too."""
        return asdict(self)
