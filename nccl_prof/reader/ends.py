"""Decodes only the very end of each process's files, which is enough to show where a job hangs.

A *stream* is one process's series of files, and a *segment* is a piece of a file that can be read
alone. A *context* holds a process's records for one rank of one communicator. Context 0 holds those
of the process as a whole.
"""

from nccl_prof import _format
from nccl_prof.reader.files import Part
from nccl_prof.reader.selection import last_segment, stream_since
from nccl_prof.reader.streams import Process, Stream, StreamReader

# Each context keeps the operations that may be unfinished, and this many before those.
_N_FINISHED_OPS = 4
_READ_BYTES = 1 << 20


class DecodedEnds:
    """Holds a reader for each process, which has already decoded the end of its files."""

    def __init__(self) -> None:
        self.shapes = _format.Interner()
        self.readers: dict[Process, StreamReader] = {}

    def _decoded(self, stream: Stream) -> StreamReader:
        reader = StreamReader(stream, self.shapes)
        while reader.n_unread_bytes:
            reader.read(_READ_BYTES)
        return reader

    def add(self, parts: list[Part]) -> tuple[Process, Stream]:
        """Decode a process's last segment, and earlier ones if their calls may be unfinished."""
        stream = last_segment(parts)
        reader = self._decoded(stream)
        needed_ns = _format.earliest_needed_ns(reader.decoder)
        if stream.skipped_start and needed_ns < (stream.parts[0].process.number("begin_ns") or 0):
            stream = stream_since(parts, needed_ns)
            reader = self._decoded(stream)
        _format.keep_latest(reader.decoder, _N_FINISHED_OPS)
        process = reader.describe()
        self.readers[process] = reader
        return process, stream
