"""Files of sizes, in every format that `evenbatch plan` reads. Start reading at `_file.py`."""

from evenbatch._reading._file import SizesFile, read_file

__all__ = ["SizesFile", "read_file"]
