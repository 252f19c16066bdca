"""Read users' files. `_text` and `_records` serve every reader, and the rest read sizes, from `_file` on."""

from evenbatch._reading._file import SizesFile, read_file

__all__ = ["SizesFile", "read_file"]
