"""Read mmdet3d's pickles without running them.

Published checkpoints hold logs, configs and NumPy values beside the weights, which `weights_only=True` rejects. Here
a file can build tensors and ordered dicts. Every other name in it gets a stand-in that does nothing.
"""

import pickle
import zipfile
from collections import OrderedDict
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, Self

import torch


class _Inert:
    def __new__(cls, *_: Any, **__: Any) -> Self:
        return super().__new__(cls)

    def _nothing(*_: Any, **__: Any) -> None:
        pass

    __init__ = __call__ = __setstate__ = __setitem__ = append = extend = add = _nothing


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch._utils" and name in ("_rebuild_tensor_v2", "_rebuild_parameter"):
            return partial(getattr(torch._utils, name))  # a file can set attributes on what it is given
        return OrderedDict if (module, name) == ("collections", "OrderedDict") else _Inert


def plain_values(stream: IO[bytes], **options: Any) -> Any:
    return _Unpickler(stream, **options).load()


def read_checkpoint(path: Path) -> Any:
    reader = SimpleNamespace(__name__=__name__, Unpickler=_Unpickler, load=plain_values)
    with path.open("rb") as stream:
        try:
            if stream.read(4) == b"PK\x03\x04":
                with zipfile.ZipFile(stream) as archive:  # torch.load would run a TorchScript archive
                    if any(name.endswith("constants.pkl") for name in archive.namelist()):
                        raise pickle.UnpicklingError
            stream.seek(0)
            return torch.load(stream, map_location="cpu", pickle_module=reader, weights_only=False)
        except Exception:  # a damaged pickle may raise anything
            raise ValueError(f"{path} is damaged, or is not a checkpoint of weights. Copy it again.") from None
