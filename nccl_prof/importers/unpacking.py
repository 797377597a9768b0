"""Streams a log's bytes from a plain file, a gzip file or a tar archive, within size limits."""

import gzip
import io
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any, Protocol

from nccl_base.text_files import GZIP_MAGIC, JSON_SAMPLE_BYTES, REPLACEMENT, open_text
from nccl_prof.importers.problems import DamagedError, RefusedError

# This is the limit for the unpacked size over the packed size. Real logs unpack to 10 or 20 times
# their size, and the most that gzip can reach is 1,032 times.
MAX_RATIO = 250
FREE_BYTES = 32 << 20  # This much may be unpacked whatever the ratio is.
MAX_MEMBERS = 100_000  # The limit for the number of entries in one tar archive.
HEAD_BYTES = 4096  # A log's kind is recognised from this many bytes at its start.
_TAR_MAGIC_AT = 257
_CHUNK_BYTES = 1 << 20


class _Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class Stream(io.BufferedIOBase):
    """A binary stream whose first bytes, `head`, can be looked at before it is read.

    `on_disk` is the outermost file. Its position tells how many packed bytes have been used, so
    that a decompression bomb can be refused.
    """

    def __init__(self, inner: _Readable, on_disk: io.BufferedReader) -> None:
        self._inner, self._on_disk, self._n_read = inner, on_disk, 0
        self.is_cut_short = False
        self.n_replaced_characters = 0  # In the text read so far, for bytes that were not valid.
        self.head = b""
        while len(self.head) < HEAD_BYTES and (
            more := self._read_inner(HEAD_BYTES - len(self.head))
        ):
            self.head += more
        self._unread = self.head

    def _read_inner(self, size: int) -> bytes:
        # gzip's `read` would lose what it had unpacked if the file is truncated. `read1` does not.
        read = getattr(self._inner, "read1", self._inner.read)
        try:
            data: bytes = b"" if self.is_cut_short else read(min(size, _CHUNK_BYTES))
        except (EOFError, zlib.error, gzip.BadGzipFile, tarfile.TarError):
            data, self.is_cut_short = b"", True
        self._n_read += len(data)
        if self._n_read > FREE_BYTES + MAX_RATIO * self._on_disk.tell():
            raise RefusedError(
                f"it unpacks to over {MAX_RATIO} times its size, which is the limit. "
                "If it really is a log, unpack it first"
            )
        return data

    def readable(self) -> bool:
        return True

    def read(self, size: int) -> bytes:  # type: ignore[override]  # Nothing may read it all at once.
        """Read up to `size` bytes. The result is empty only at the end of the stream."""
        data, self._unread = self._unread[:size], self._unread[size:]
        return data or self._read_inner(size)

    def read1(self, size: int = _CHUNK_BYTES, /) -> bytes:
        return self.read(size)

    def chunks(self) -> Iterator[bytes]:
        return iter(lambda: self.read(_CHUNK_BYTES), b"")

    @cached_property
    def head_text(self) -> str:
        return open_text(io.BytesIO(self.head), self.head[:JSON_SAMPLE_BYTES]).read()

    def texts(self) -> Iterator[str]:
        """Read the whole stream as text, a piece at a time."""
        decoded = open_text(self, self.head[:JSON_SAMPLE_BYTES])
        while text := decoded.read(_CHUNK_BYTES):
            self.n_replaced_characters += text.count(REPLACEMENT)
            yield text

    def unzipped(self) -> "Stream":
        if not self.head.startswith(GZIP_MAGIC):
            return self
        packed: Any = self
        return Stream(gzip.GzipFile(fileobj=packed), self._on_disk)

    def members(self) -> Iterator[tuple[str, "Stream"]]:
        """Yield the name and contents of each file in a tar archive, without writing to disk."""
        packed: Any = self
        try:
            with tarfile.open(fileobj=packed, mode="r|") as archive:
                for number, member in enumerate(archive):
                    if number == MAX_MEMBERS:
                        raise RefusedError(f"it holds over {MAX_MEMBERS:,} files, the limit")
                    if member.isfile() and (inside := archive.extractfile(member)):
                        yield member.name, Stream(inside, self._on_disk).unzipped()
        except (tarfile.TarError, RecursionError) as error:
            raise DamagedError(f"the archive is damaged ({error})") from None


@dataclass(frozen=True)
class Log:
    """One log, which may be a file or a member of an archive."""

    name: PurePath
    stream: Stream
    # How many records the importer left out, by reason. A reason is a phrase that completes "Left
    # out 3 records", such as "that could not be read".
    dropped: Counter[str] = field(default_factory=Counter)


def unpack(path: Path, with_archives: bool) -> Iterator[Log]:
    """Yield the logs in a file. A log can be read only until the next one is yielded."""
    with path.open("rb") as file:
        stream = Stream(file, file).unzipped()
        if not stream.head.startswith(b"ustar", _TAR_MAGIC_AT):
            yield Log(path, stream)
        elif with_archives:
            for name, member in stream.members():
                yield Log(path / name.lstrip("/"), member)
