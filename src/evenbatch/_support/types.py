"""The types that every layer's signatures share."""

import os
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Codes = NDArray[np.int32]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

Budget = float | Sequence[float | None] | None
Labels = Sequence[Any] | NDArray[Any]  # one for each sample
Layout = Literal["padded", "packed"]
Oversize = Literal["error", "drop", "alone"]
Source = str | os.PathLike[str]
