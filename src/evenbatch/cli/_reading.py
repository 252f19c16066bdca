"""The flags that say how to read a corpus of text, which `plan` and `lm prepare` share."""

from typing import Annotated

import typer

SeparatorOption = Annotated[
    str | None, typer.Option(metavar="S", help=r"What ends a document in a text file, such as '\n\n'.")
]
ChatOption = Annotated[
    bool, typer.Option("--chat", help="Put instructions and prompts through the tokenizer's chat template.")
]
IgnoreOption = Annotated[
    list[str] | None,
    typer.Option(metavar="FIELD", help="Pass over a field that looks like a mark or a part of the prompt."),
]


def unescaped(separator: str | None) -> str | None:
    return separator.replace(r"\n", "\n") if separator else None
