"""Turns the bytes of a user's file into text. Every reader of such files goes through here."""

import gzip
import io
import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nccl_base.errors import Error
from nccl_base.units import format_bytes

GZIP_MAGIC = b"\x1f\x8b"
# The character that stands for bytes which are not valid in the file's encoding.
REPLACEMENT = "\ufffd"
WINDOWS_1252 = "cp1252"
_DEFAULT_ENCODING = "utf-8-sig"  # UTF-8, with or without a byte-order mark.

# JSON must be in one of these encodings.
_UNICODE = (
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "utf-16-le",
    "utf-16-be",
    "utf-32",
    "utf-32-le",
    "utf-32-be",
)
# People also save files from Windows editors. Our files hold only a few short names, which is too
# little to tell one code page from another: with more to choose from, "Größe" is read as Chinese.
_UNICODE_OR_WINDOWS = (*_UNICODE, WINDOWS_1252)
# This is enough to tell the Unicode encodings of JSON apart. A longer sample may reach the zero
# bytes that a crash leaves at the end of a log, which make UTF-8 look like UTF-16.
JSON_SAMPLE_BYTES = 32


def open_text(
    file: io.BufferedIOBase,
    sample: bytes,
    encodings: Iterable[str] = _UNICODE,
    errors: str = "replace",
) -> io.TextIOWrapper:
    """Read a binary file as text, in the encoding that chardet finds for its first bytes.

    Line ends stay as they are. Allow an encoding that is not Unicode only if `sample` is the whole
    file, since a later character may be the first that is not ASCII.
    """
    import chardet

    found = chardet.detect(
        sample,
        max_bytes=len(sample) + 1,
        include_encodings=encodings,
        no_match_encoding=_DEFAULT_ENCODING,
        compat_names=False,
    )
    binary: Any = file
    # chardet names no encoding for text with many control characters, such as a coloured log.
    encoding = found["encoding"] or _DEFAULT_ENCODING
    return io.TextIOWrapper(binary, encoding, errors, newline="")


@dataclass(frozen=True)
class TextFile:
    text: str  # Every line ends in "\n", whatever it ended in on disk.
    encoding: str


def read_text(path: Path, max_bytes: int, what: str) -> TextFile:
    """Read a whole file, which may be gzipped. `what` names its kind, such as "a workload"."""
    try:
        with path.open("rb") as file:
            is_gzip = file.peek(2)[:2] == GZIP_MAGIC
            data = (gzip.GzipFile(fileobj=file) if is_gzip else file).read(max_bytes + 1)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise Error(f"{path}: the compressed data is damaged ({error}).") from None
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}.") from None
    if len(data) > max_bytes:
        raise Error(f"{path} holds more than {format_bytes(max_bytes)}, the limit for {what}.")
    decoded = open_text(io.BytesIO(data), data, _UNICODE_OR_WINDOWS)
    # UTF-8's byte-order mark looks like this if the rest of the file is in Windows-1252.
    text = decoded.read().removeprefix("ï»¿")
    if "\0" in text:
        raise Error(f"{path} is not text, so it is not {what}.")
    return TextFile(re.sub(r"\r+\n|\r", "\n", text), decoded.encoding)
