"""Chooses the checks for a plugin, runs them, and keeps the tapes of those that fail.

A *tape* is a list of NCCL's calls to a plugin, and a *trial* plays one in a child process. A
*hazard* is a check whose tape has something surprising that real NCCL does. An *ABI* is one version
of NCCL's profiler interface, and a plugin may export several.
"""

import gzip
import json
import os
import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from nccl_base.display import displayable
from nccl_base.drafts import atomic_write
from nccl_base.errors import Error
from nccl_base.units import format_bytes, parse_ns
from nccl_sim import _host, config
from nccl_sim.check import destroy_hang
from nccl_sim.check.hazards import HAZARDS, NORMAL, Check, Hazard, normal
from nccl_sim.check.supervision import START_SECONDS, Failure, supervise
from nccl_sim.check.tapes import FIRST_FREE_CONTEXT, OTHER_RANKS, PID, Tape, TapeMaker
from nccl_sim.check.trial import Mode, TrialResult
from nccl_sim.host.child import exported_versions, start_child
from nccl_sim.workload.definition import Step

# Up to this version, NCCL raises no children of a Group whose handle is null.
_LAST_ABI_WITH_GROUP_PARENTS = 4
_MIN_TIMEOUT_S = 0.1
# The threads that `_many_threads` adds are numbered from here, above those of an ordinary tape.
_FIRST_EXTRA_THREAD = 10
_FAILS_ANYWAY = "It fails without this."


@displayable
@dataclass(frozen=True)
class Verdict:
    """The outcome of one check, at one version of the ABI."""

    name: str
    what: str
    abi: int | None
    status: Literal["passed", "failed", "warning", "skipped"]
    problem: str | None = None  # docs/reference/testing.md lists these.
    message: str = ""
    tape: Path | None = None
    line: int | None = None
    output: str = ""


@displayable
@dataclass(frozen=True)
class PluginChecked:
    """The result of `check_plugin`."""

    library: Path
    passed: bool
    seed: int
    abis: list[int]
    events: list[str]  # The event types that it asks for, at its newest ABI.
    cost_ns_per_op: float | None
    checks: list[Verdict]


@dataclass(frozen=True)
class _Result:
    verdict: Verdict
    trial: TrialResult | None = None  # None unless a tape was played to its end.


def _skipped(check: Check, abi: int | None, why: str) -> _Result:
    return _Result(Verdict(check.name, check.what, abi, "skipped", message=why))


def _just_init(maker: TapeMaker) -> Tape:
    tape = maker.simulate(maker.operations(1))
    return Tape(tape.opening, body=[], closing=tape.closing)


def _many_threads(maker: TapeMaker) -> Tape:
    """Add the job's other ranks to a normal tape, each with its own context and thread."""
    tape = normal(maker)
    init, finalize = tape.opening[-1], tape.closing[-1]
    for index, rank in enumerate(OTHER_RANKS):
        own = {"context": FIRST_FREE_CONTEXT + index, "thread": _FIRST_EXTRA_THREAD + index}
        tape.opening.append(init | own)
        if "rank" in init:
            tape.opening[-1]["rank"] = rank
        tape.closing.append(finalize | own)
    return tape


def _all_reduces(maker: TapeMaker) -> Tape:
    step = Step(op="AllReduce", bytes="1MiB", channels=8, sync=True, repeat=100)
    return maker.simulate([step], nodes=1)


_INIT = Hazard("init", "A communicator is made and destroyed", _just_init)
_THREADS = Hazard("threads", "Four ranks call at once, each on a thread", _many_threads)
_COST = Hazard("cost", "One AllReduce after another, timed", _all_reduces)
_SPECIAL_MODES = {_THREADS: Mode.THREADS, _COST: Mode.COST}
_DESTROY_HANG = Check("destroy-hang", "A job ends soon after an all-to-all and a Broadcast")
_OPTIONAL_CHECKS = (NORMAL, *HAZARDS, _DESTROY_HANG, _THREADS, _COST)


def _judge(hazard: Hazard, abi: int, trial: TrialResult | Failure) -> Verdict:
    """Turn the outcome of a trial into a verdict. Only the first problem is reported."""
    verdict = partial(Verdict, hazard.name, hazard.what, abi)
    if isinstance(trial, Failure):
        return verdict("failed", trial.problem, trial.message, line=trial.line, output=trial.output)
    if trial.n_failed_inits:
        return verdict("failed", "init", "Its init failed, which NCCL mishandles. Return success.")
    if hazard is _INIT and trial.mask == 0:
        message = "It asks for no events, so nothing can be checked. Does it need a setting?"
        return verdict("failed", "no_events", message)
    if trial.growth_bytes_per_op:
        each = format_bytes(round(trial.growth_bytes_per_op))
        message = f"Memory grew by {each} an operation, and had not stopped after {trial.n_ops:,}."
        return verdict("failed", "memory", message)
    if hazard is NORMAL and abi <= _LAST_ABI_WITH_GROUP_PARENTS and trial.n_null_groups:
        message = (
            "It returns a null handle for a Group, after which NCCL raises none of its children."
        )
        return verdict("failed", "null_group", message)
    if hazard is _INIT and trial.n_null_contexts:
        return verdict("warning", "null_context", "Its context is null, which NCCL mishandles.")
    return verdict("passed")


class _Checker:
    """Runs checks on one plugin, and remembers what the first checks found out for the rest."""

    def __init__(
        self, library: Path, abis: list[int], seed: int, timeout_s: float, output: Path
    ) -> None:
        self._library = library
        self._abis = abis
        self._seed = seed
        self._timeout_s = timeout_s
        self._output = output
        # The plugin's event mask, at each ABI where its init works.
        self.masks: dict[int, int] = {}
        # Its problem with ordinary work, if any, at each ABI.
        self._normal_problems: dict[int | None, str | None] = {}

    def run_all(self, checks: list[Check]) -> list[_Result]:
        """Run `init` and `normal` at every ABI, and each other check at one ABI."""
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            results = list(pool.map(partial(self._play, _INIT), self._abis))
            for abi, result in zip(self._abis, results, strict=True):
                if result.trial and result.verdict.status != "failed":
                    self.masks[abi] = result.trial.mask
            if NORMAL in checks:
                results += pool.map(partial(self._play, NORMAL), self.masks)
            self._normal_problems = {each.verdict.abi: each.verdict.problem for each in results}
            results += pool.map(self._run_hazard, [each for each in HAZARDS if each in checks])
        if _DESTROY_HANG in checks:
            results.append(self._run_destroy_hang())
        # The checks of threads and of cost need the cores to themselves, so they run one at a time.
        return results + [self._run_hazard(hazard) for hazard in _SPECIAL_MODES if hazard in checks]

    def _newest_abi(self, limit: int) -> int | None:
        return max((abi for abi in self._abis if abi <= limit), default=None)

    def _survives_normal_work(self, abi: int) -> bool:
        return abi in self.masks and self._normal_problems[abi] not in ("crash", "hang")

    def _run_hazard(self, hazard: Hazard) -> _Result:
        """Play a hazard at the newest ABI that has it, unless ordinary work crashes or hangs."""
        abi = self._newest_abi(hazard.newest_abi)
        if abi is None:
            why = f"Only NCCL with ABI v{hazard.newest_abi} or older does this."
            return _skipped(hazard, abi, why)
        if not self._survives_normal_work(abi):
            return _skipped(hazard, abi, _FAILS_ANYWAY)
        # A leak in ordinary work is reported once, and not again for every hazard.
        mode = Mode.ONCE if self._normal_problems[abi] == "memory" else Mode.MEMORY
        return self._play(hazard, abi, _SPECIAL_MODES.get(hazard, mode))

    def _run_destroy_hang(self) -> _Result:
        abi = self._newest_abi(destroy_hang.RELEASE.abi)
        if abi is None:
            return _skipped(_DESTROY_HANG, abi, f"NCCL {destroy_hang.RELEASE} cannot load it.")
        if not self._survives_normal_work(abi):
            return _skipped(_DESTROY_HANG, abi, _FAILS_ANYWAY)
        verdict = partial(Verdict, _DESTROY_HANG.name, _DESTROY_HANG.what, abi)
        failure = destroy_hang.find_destroy_hang(self._library, abi, self._timeout_s)
        if failure is None:
            return _Result(verdict("passed"))
        return _Result(verdict("failed", failure.problem, failure.message, output=failure.output))

    def _play(self, hazard: Hazard, abi: int, mode: Mode = Mode.MEMORY) -> _Result:
        """Make a hazard's tape and play it. The tape is saved if the plugin fails."""
        generator = random.Random(f"{self._seed} {hazard.name}")
        tape = hazard.make(TapeMaker(abi, self.masks.get(abi, 0), generator))
        if tape is None:
            return _skipped(hazard, abi, "It asks for none of these events.")
        trial = supervise(self._library, abi, tape, mode, self._timeout_s)
        verdict = _judge(hazard, abi, trial)
        if verdict.status == "failed":
            folder = self._output / f"{hazard.name}-v{abi}-seed{self._seed}"
            _save(tape, folder)
            verdict = replace(verdict, tape=folder)
        return _Result(verdict, trial if isinstance(trial, TrialResult) else None)


def _save(tape: Tape, folder: Path) -> None:
    text = "".join(json.dumps(call, separators=(",", ":")) + "\n" for call in tape.calls)
    try:
        with atomic_write(folder / f"process-{PID}.jsonl.gz") as draft:
            draft.write_bytes(gzip.compress(text.encode(), mtime=0))
    except OSError as error:
        raise Error(f"cannot write a failed check's tape to {folder}: {error.strerror}.") from None


def _exported_abis(library: Path, timeout_s: float) -> list[int] | None:
    """Return the ABI versions that a library exports, or None if loading it crashes or hangs."""
    if not library.is_file():
        raise Error(f"{library} {'is not a file' if library.exists() else 'does not exist'}.")
    with start_child(partial(exported_versions, library), {}, run_in_scratch_folder=True) as child:
        child.wait(timeout_s + START_SECONDS)
        return child.result() if child.has_returned else None


def _checks_named(lists: Sequence[str]) -> list[Check]:
    """Look up checks by name. Each string may hold several names, separated by commas."""
    known = {config.plain(check.name): check for check in (_INIT, *_OPTIONAL_CHECKS)}
    checks = []
    for text in [lists] if isinstance(lists, str) else lists:
        for name in text.split(","):
            if config.plain(name) not in known:
                hint = config.suggestion(name, (check.name for check in known.values()))
                raise Error(f"there is no check {config.shown(name)}. {hint}")
            checks.append(known[config.plain(name)])
    return checks


def check_plugin(
    library: str | os.PathLike[str],
    output: str | os.PathLike[str] = "nccl-prof-check",
    *,
    only: Sequence[str] = (),
    skip: Sequence[str] = (),
    seed: int = 0,
    timeout: str | float = 10,
) -> PluginChecked:
    """Check a profiler plugin against what real releases of NCCL do, with no GPU.

    The tapes of failed checks are saved in `output`. A call that takes `timeout` counts as a hang.
    """
    wanted = _checks_named(only) or _OPTIONAL_CHECKS
    unwanted = _checks_named(skip)
    timeout_s = parse_ns(timeout) / 1e9
    if timeout_s < _MIN_TIMEOUT_S:
        raise Error(f"a timeout of {timeout} would fail any plugin. Give 100ms or more.")
    path = Path(library)
    abis = _exported_abis(path.absolute(), timeout_s)
    if abis is None:
        message = "The process died or hung while it loaded the library."
        failure = Verdict(_INIT.name, _INIT.what, None, "failed", "crash", message)
        return PluginChecked(
            path, passed=False, seed=seed, abis=[], events=[], cost_ns_per_op=None, checks=[failure]
        )
    checker = _Checker(path.absolute(), abis, seed, timeout_s, Path(output))
    results = checker.run_all([check for check in wanted if check not in unwanted])
    mask = checker.masks[max(checker.masks)] if checker.masks else 0
    costs_ns = [result.trial.cost_ns_per_op for result in results if result.trial]
    return PluginChecked(
        library=path,
        passed=all(result.verdict.status != "failed" for result in results),
        seed=seed,
        abis=abis,
        events=[name for name, bit in _host.EVENT_TYPES.items() if mask & bit],
        cost_ns_per_op=next(filter(None, costs_ns), None),
        checks=[result.verdict for result in results],
    )
