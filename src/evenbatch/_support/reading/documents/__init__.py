"""Read a corpus of texts, chats, instructions or token ids, for `lm prepare` and `plan`. It needs no PyTorch.

`items_in` gives what a file holds, and `Records` turns each item into passages of text with their targets. How a
conversation is written out is the caller's to say, in a `Vocabulary`.
"""

from evenbatch._support.reading.documents._content import Span, without
from evenbatch._support.reading.documents._files import Item, holds_records, items_in
from evenbatch._support.reading.documents._messages import Call, Message, Tools, messages_in
from evenbatch._support.reading.documents._passages import Passage, Tokenized
from evenbatch._support.reading.documents._records import KINDS, Records, Tally
from evenbatch._support.reading.documents._vocabulary import CHARACTERS, Vocabulary

__all__ = [
    "CHARACTERS",
    "KINDS",
    "Call",
    "Item",
    "Message",
    "Passage",
    "Records",
    "Span",
    "Tally",
    "Tokenized",
    "Tools",
    "Vocabulary",
    "holds_records",
    "items_in",
    "messages_in",
    "without",
]
