"""The size of an image and the length of a recording, from the file's header. Nothing is decoded."""

import io
import os
import re
from base64 import b64decode
from collections.abc import Mapping
from typing import Any

import numpy as np

_ORIENTATION, _TURNED = 0x0112, (5, 6, 7, 8)  # EXIF's tag, and its values for a photograph that lies on its side
_BASE64 = re.compile(r"(?:data:[^,]*;base64,)?([A-Za-z0-9+/\n]{64,}=*\n?)")


class NoHeaderError(TypeError):
    """Only a processor can open this file, which may be a URL."""


def image_size(image: Any) -> tuple[int, int]:
    """Its height and width as a processor will get it. transformers and `datasets` turn a file upright as they load."""
    from PIL import Image

    if isinstance(image, Image.Image):
        return image.height, image.width
    if hasattr(image, "shape"):
        channels_first = len(image.shape) == 3 and image.shape[0] in (1, 3)
        return tuple(image.shape[1:] if channels_first else image.shape[:2])
    with Image.open(_file_of(image)) as opened:
        has_exif = opened.format != "PNG" or "exif" in opened.info  # to seek it further, Pillow would decode a PNG
        has_exif = has_exif and opened.format != "TIFF"  # Pillow gives a TIFF's size upright already
        is_turned = has_exif and opened.getexif().get(_ORIENTATION) in _TURNED
        return (opened.width, opened.height) if is_turned else (opened.height, opened.width)


def audio_length(audio: Any, rate: int) -> int:
    """Its samples at this rate. An array is taken to have that rate already, as a processor takes it."""
    if isinstance(audio, Mapping) and "array" in audio:
        return _resampled(np.shape(audio["array"])[-1], audio.get("sampling_rate") or rate, rate)
    if isinstance(audio, list) or hasattr(audio, "shape"):
        return int(np.shape(audio)[-1])
    import soundfile

    header = soundfile.info(_file_of(audio))
    return _resampled(header.frames, header.samplerate, rate)


def _resampled(samples: int, old_rate: int, new_rate: int) -> int:
    return -(-samples * new_rate // old_rate)


def _file_of(source: Any) -> Any:
    """`datasets` stores a file as its bytes or its path."""
    if isinstance(source, Mapping):
        source = source.get("bytes") or source.get("path")
    if isinstance(source, str) and (encoded := _BASE64.fullmatch(source)) and not _exists(source):
        source = b64decode(encoded[1])
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if not isinstance(source, str | os.PathLike) or str(source).startswith(("http://", "https://", "data:")):
        raise NoHeaderError(f"{str(source)[:60]!r} has no header to read. Give a file's path or its bytes.")
    return os.fspath(source).removeprefix("file://")


def _exists(path: str) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (pathlib raises for a name as long as base64 is)
