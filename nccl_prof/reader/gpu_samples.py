"""Makes rows of `gpu_metrics` and `pc_samples`, from records that each hold many samples.

A PC sample is a sample of a GPU's program counter, with the reason why the code was stalled there.
A *worker* is one rank of the job. docs/internals/trace-format.md gives the layout of the records'
bytes.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np

from nccl_prof.reader.columns import Columns
from nccl_prof.reader.fields import MAX_SANE_VALUE, decode

_PC_ROW = np.dtype([("address", "<u4"), ("count", "<u4"), ("reason", "u1")])
_NCCL_FUNCTION = re.compile(rb"nccl(Dev|Sym\w*)?(Kernel|Func)")
_MAX_METRICS = 256
# A sample this far in time from its record is garbage.
_FARTHEST_NS = 86_400 * 10**9
# A larger count of lost samples is garbage too, and is cut down to this.
_MAX_LOST = 2**40


class SampleUnpacker:
    """Unpacks one process's samples. Each record's `text` is the index of its bytes in `texts`."""

    def __init__(
        self, worker_of: Callable[[int], int], text_id: Callable[[str], int], to_timeline_ns: int
    ) -> None:
        """Take a function that gives a device's worker, and one that gives a name's number."""
        self._worker_of, self._text_id, self._to_timeline_ns = worker_of, text_id, to_timeline_ns
        self._nccl_modules: set[int] = set()
        self.losses = Counter[str]()

    def _each(
        self, records: Columns, column: str, texts: list[bytes]
    ) -> Iterator[tuple[int, int, int, bytes]]:
        """Yield each record's worker, its time on the timeline, one more column, and its bytes."""
        columns = (records[name].tolist() for name in ("device", "host_ns", column, "text"))
        for device, host_ns, value, text in zip(*columns, strict=True):
            if text >= 0 and abs(host_ns) < MAX_SANE_VALUE:
                yield self._worker_of(device), host_ns + self._to_timeline_ns, value, texts[text]

    def metrics(self, records: Columns, texts: list[bytes]) -> Iterator[Columns]:
        """Yield a table for each record, with a row for each sample and metric."""
        self.losses["gpu_overflow"] += int(records["overflows"].clip(0, _MAX_LOST).sum())
        for worker, at_ns, unix_ns, data in self._each(records, "unix_ns", texts):
            listed, _, packed = data.partition(b"\0")
            names = decode(listed).split(",")[:_MAX_METRICS]
            row = np.dtype([("start", "<i8"), ("length", "<u4"), ("values", "<f4", (len(names),))])
            rows = np.frombuffer(packed, row, len(packed) // row.itemsize)
            rows = rows[np.abs(rows["start"].astype(float) - unix_ns) < _FARTHEST_NS]
            yield {
                "worker": np.full(len(rows) * len(names), worker, np.int32),
                "text": np.tile([self._text_id(name) for name in names], len(rows)),
                "start_ns": np.repeat(rows["start"] - unix_ns + at_ns, len(names)),
                "duration_ns": np.repeat(rows["length"], len(names)),
                "value": rows["values"].ravel(),
            }

    def pc_samples(self, records: Columns, texts: list[bytes]) -> Iterator[Columns]:
        """Yield a table for each record, with a row for each address and stall reason."""
        self.losses["pc_dropped"] += int(records["dropped"].clip(0, _MAX_LOST).sum())
        well_formed = [
            each for each in self._each(records, "module", texts) if each[-1].count(b"\0") >= 2
        ]
        # Much of NCCL's device code has no "nccl" in its own name, so its module decides.
        self._nccl_modules |= {
            module
            for _, _, module, data in well_formed
            if _NCCL_FUNCTION.search(data.partition(b"\0")[0])
        }
        for worker, at_ns, module, data in well_formed:
            function, listed, packed = data.split(b"\0", 2)
            reasons = np.array([self._text_id(reason) for reason in decode(listed).split(",")])
            rows = np.frombuffer(packed, _PC_ROW, len(packed) // _PC_ROW.itemsize)
            rows = rows[rows["reason"] < len(reasons)]
            yield {
                "worker": np.full(len(rows), worker, np.int32),
                "at_ns": np.full(len(rows), at_ns),
                "text": np.full(len(rows), self._text_id(decode(function))),
                "is_nccl": np.full(len(rows), module in self._nccl_modules),
                "address": rows["address"],
                "count": rows["count"],
                "reason": reasons[rows["reason"]],
            }
