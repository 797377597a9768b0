"""Reads the logs of nccl-tests and rccl-tests into measurements.

A log may hold several runs, each with a heading and rows of results, among other programs' output.
Old releases do not print which collective they test, so that may have to be inferred from the rows.
"""

import re
import statistics
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from nccl_base.errors import Error
from nccl_base.operations import Op
from nccl_base.text_files import read_text
from nccl_base.units import counted
from nccl_sim.model.cost import ring_traffic
from nccl_sim.model.nccl_tests_rows import ROW, DamagedRowError, Row, clean_lines, parse_row

MAX_LOG_BYTES = 256 << 20

_OPTIONS_LINE = re.compile(r"#\s*nThreads? +\d+ +nGpus +(?P<gpus_per_thread>\d+)")
_AGGREGATED = re.compile(r"\bagg iters: *(\d{1,9})")
_RANK_LINE = re.compile(
    r"#\s*Rank +(?P<rank>\d+)(?: +Group +(?P<group>\d+))?(?: +Pid +\d+)?"
    r" +on +(?P<host>\S+) +device +\d+ +\[[^\]]*\] *(?P<gpu_name>.*)"
)
_COLUMNS_LINE = re.compile(r"#\s+size\s+count\s+type\b")
_TEST_NAME = re.compile(r"\b([a-z_]+)_perf")

# None marks a test that the model does not cover. The longest names come first, so that "reduce"
# is not found inside the others.
_OP_OF_TEST: dict[str, Op | None] = {
    "reducescatter": Op.REDUCE_SCATTER,
    "allreduce": Op.ALL_REDUCE,
    "allgather": Op.ALL_GATHER,
    "broadcast": Op.BROADCAST,
    "hypercube": None,
    "alltoallv": None,
    "alltoall": Op.ALL_TO_ALL,
    "sendrecv": Op.SEND_RECV,
    "scatter": None,
    "reduce": Op.REDUCE,
    "gather": None,
}
_ELEMENT_BYTES = (1, 2, 4, 8)
# The bandwidths are printed with two decimals, so their ratio is not exact.
_BUS_FACTOR_TOLERANCE = 0.015
# One thread that drives several GPUs needs about 4 µs for each, however fast NCCL is. Sizes up to
# _MAX_SMALL_BYTES show that floor. A time below _LAUNCH_BOUND_RATIO times the floor is limited by
# the host.
_MAX_SMALL_BYTES = 4096
_LAUNCH_BOUND_RATIO = 1.25


class NoResultsError(Error):
    """The file has no row of results. It is something else, or its run failed at the start."""


@dataclass(frozen=True)
class Measurement:
    """This is the time of one operation, at one size, on one shape of job."""

    op: Op
    nodes: int
    gpus_per_node: int
    bytes: int
    duration_ns: float
    launch_bound: bool = False  # The host was the limit, so NCCL's own time is at most this long.
    hosts: frozenset[str] = frozenset()  # Empty if they are not known.


@dataclass(frozen=True)
class Log:
    measurements: list[Measurement]
    gpu_names: set[str]
    notes: list[str]  # These say what was left out, and why.


@dataclass
class _Run:
    """This collects the output of one execution of one test."""

    first_line: int
    test_name: str  # Empty if the log does not name it.
    gpus_per_thread: int = 1
    host_of_rank: dict[int, str] = field(default_factory=dict)
    columns: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    n_aggregated: int = 1  # The operations that -m launched together.
    has_results: bool = False  # True even if none of its rows can be used.

    @property
    def unusable_option(self) -> str | None:
        """Describe the option, if any, with which this run does not time single operations."""
        if self.n_aggregated > 1:
            return f"-m {self.n_aggregated}, which times many operations launched together"
        if "cputime" in self.columns:
            return "-C 1, which times the host's call and not the operation"
        return None


def read_log(path: Path) -> Log:
    """Read every run in a log. A run or a row that cannot be used is left out, with a note."""
    reader = _RunReader(path)
    for number, line in clean_lines(read_text(path, MAX_LOG_BYTES, "an nccl-tests log").text):
        reader.read_line(number, line)
    if not any(run.has_results for run in reader.runs):
        raise NoResultsError(
            f"{path} holds no results of nccl-tests. Save what a test prints, as in: "
            "all_reduce_perf -b 1K -e 4G -f 2 > all_reduce.log"
        )
    notes = reader.notes
    measurements = []
    for run in reader.runs:
        try:
            measurements += _measurements_of(run, path)
        except _UnusableRunError as run_kind:
            notes.append(f"{path}, line {run.first_line}: left out {run_kind}.")
    if reader.n_empty_rows:
        notes.append(f"{path}: left out {counted(reader.n_empty_rows, 'row')} of 0 bytes.")
    return Log(measurements, reader.gpu_names if measurements else set(), notes)


class _RunReader:
    """Sorts the lines of a log into runs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.runs: list[_Run] = []
        self.gpu_names: set[str] = set()
        self.notes: list[str] = []
        self.n_empty_rows = 0
        self._next_test_name = ""

    def read_line(self, number: int, line: str) -> None:
        if "#" not in line and (match := ROW.search(line)):
            self._add_row(number, match)
        elif match := _RANK_LINE.search(line):
            self._add_rank(number, match)
        elif match := _OPTIONS_LINE.search(line):
            run = self._start_run(number)
            run.gpus_per_thread = int(match["gpus_per_thread"])
            if aggregated := _AGGREGATED.search(line):
                run.n_aggregated = int(aggregated[1])
        elif _COLUMNS_LINE.search(line):
            self._run_of_heading(number).columns = line.split()
        elif "_perf" in line and "concluded" not in line and (match := _TEST_NAME.search(line)):
            self._next_test_name = match[1]

    def _start_run(self, number: int) -> _Run:
        self.runs.append(_Run(number, self._next_test_name))
        self._next_test_name = ""
        return self.runs[-1]

    def _run_of_heading(self, number: int) -> _Run:
        """Return the run that a heading line belongs to. After results, it starts a new one."""
        if self.runs and not self.runs[-1].has_results:
            return self.runs[-1]
        return self._start_run(number)

    def _add_rank(self, number: int, match: re.Match[str]) -> None:
        self.gpu_names.add(match["gpu_name"].strip())
        # A test may split its ranks into groups, each with a communicator. Group 0 stands for all.
        if int(match["group"] or 0) == 0:
            hosts = self._run_of_heading(number).host_of_rank
            rank = len(hosts) if match["group"] else int(match["rank"])
            hosts[rank] = match["host"]

    def _add_row(self, number: int, match: re.Match[str]) -> None:
        run = self.runs[-1] if self.runs else self._start_run(number)
        if run.unusable_option:
            run.has_results = True
            return
        try:
            row = parse_row(match)
        except DamagedRowError:
            raise Error(
                f"{self.path}, line {number}: this row's size, time and bandwidth do not agree. "
                "Correct the line or delete it."
            ) from None
        if row is None:
            self.notes.append(f"{self.path}, line {number}: left out a row that is cut off.")
            return
        run.has_results = True
        if row.bytes > 0 and row.count > 0:
            run.rows.append(row)
        else:
            self.n_empty_rows += 1


class _UnusableRunError(Exception):
    """The run is left out. The message describes it, as in "a run of one rank"."""


def _measurements_of(run: _Run, path: Path) -> list[Measurement]:
    """Turn a run's rows into measurements. Raise _UnusableRunError if the run must be left out."""
    if option := run.unusable_option:
        raise _UnusableRunError(f"a run with {option}. Run it again without that option")
    if not run.rows:
        raise _UnusableRunError("a run that has no usable row")
    n_ranks = len(run.host_of_rank)
    if n_ranks == 0 or max(run.host_of_rank) != n_ranks - 1:
        raise Error(
            f"{path}, line {run.first_line}: this run lacks {'some of ' if n_ranks else ''}its "
            "`# Rank N ... on HOST` lines, which tell the nodes and GPUs. "
            "Use the output as it was printed."
        )
    if n_ranks == 1:
        raise _UnusableRunError("a run of one rank")
    op = _identify_op(run, n_ranks, path)
    if op is None:
        raise _UnusableRunError("a run of Gather, Scatter or another test that is not modelled")
    ranks_per_host = Counter(run.host_of_rank.values())
    if len(set(ranks_per_host.values())) > 1:
        raise _UnusableRunError("a run of nodes of different sizes")

    hosts = frozenset(ranks_per_host)
    small_times_us = [row.time_us for row in run.rows if row.bytes <= _MAX_SMALL_BYTES]
    has_floor = small_times_us and run.gpus_per_thread > 1
    floor_us = statistics.median(small_times_us) if has_floor else 0
    return [
        Measurement(
            op=op,
            nodes=len(hosts),
            gpus_per_node=n_ranks // len(hosts),
            bytes=row.bytes,
            duration_ns=row.time_us * 1000,
            launch_bound=row.time_us < _LAUNCH_BOUND_RATIO * floor_us,
            hosts=hosts,
        )
        for row in run.rows
    ]


def _identify_op(run: _Run, n_ranks: int, path: Path) -> Op | None:
    """Tell which operation a run timed, or return None if the model does not cover it.

    The test's name in the log decides. Next comes a name in the file's name, unless the rows
    contradict it. Otherwise the rows must decide alone.
    """
    if test := _test_named_in(run.test_name):
        return _OP_OF_TEST[test]
    possible = _possible_ops(run, n_ranks)
    if test := _test_named_in(path.name):
        op = _OP_OF_TEST[test]
        if op in possible or (op is None and len(possible) != 1):
            return op
    if len(possible) == 1:
        return possible[0]
    # On two ranks, AllReduce prints the same as SendRecv, and is run far more often.
    if Op.ALL_REDUCE in possible:
        return Op.ALL_REDUCE
    either = f"could be {' or '.join(op.value for op in possible)}" if possible else "is unclear"
    raise Error(
        f"{path}, line {run.first_line}: the collective {either}. Check that none of the `# Rank` "
        "lines is missing, and name the test above this line, as in `# all_gather_perf`."
    )


def _test_named_in(text: str) -> str | None:
    letters = re.sub("[^a-z]", "", text.lower())
    return next((test for test in _OP_OF_TEST if test in letters), None)


def _possible_ops(run: _Run, n_ranks: int) -> list[Op]:
    """List the operations that could have printed a run's largest row."""
    row = max(run.rows, key=lambda row: row.bytes)
    return [op for op in _ops_with_columns(row, run.columns) if _numbers_fit(op, row, n_ranks)]


def _ops_with_columns(row: Row, columns: list[str]) -> list[Op]:
    """List the operations whose tests fill in the columns as this row does."""
    # AllToAll and SendRecv have their results checked only out of place.
    is_checked_once = row.n_checks == 1
    if row.has_root:
        return [Op.REDUCE] if row.has_redop else [Op.BROADCAST]
    if row.has_redop:
        return (
            [Op.SEND_RECV] if is_checked_once else [Op.ALL_REDUCE, Op.REDUCE_SCATTER, Op.SEND_RECV]
        )
    if columns and "root" not in columns:  # In old releases, each test has its own columns.
        return [Op.ALL_TO_ALL if "redop" in columns else Op.ALL_GATHER, Op.SEND_RECV]
    if row.n_checks:
        return [Op.ALL_TO_ALL, Op.SEND_RECV] if is_checked_once else [Op.ALL_GATHER]
    return [Op.ALL_GATHER, Op.ALL_TO_ALL, Op.SEND_RECV]


def _numbers_fit(op: Op, row: Row, n_ranks: int) -> bool:
    """Tell whether a row's ratio of busbw to algbw, and its element size, suit an operation."""
    bus_factor = 1 if op is Op.SEND_RECV else ring_traffic(op, n_ranks)
    if row.bus_factor is not None and abs(row.bus_factor - bus_factor) >= _BUS_FACTOR_TOLERANCE:
        return False
    return row.bytes / row.count / (n_ranks if op.is_sliced else 1) in _ELEMENT_BYTES
