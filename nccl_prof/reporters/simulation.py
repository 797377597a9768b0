"""Prints the results of `simulate`, `calibrate` and `predict` to a terminal."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from nccl_base.units import counted, format_bytes, format_ns, named_ranks
from nccl_prof.reporters.terminal import MISSING, Column, Terminal

if TYPE_CHECKING:
    from nccl_prof.whatif.calibrate import CalibrationResult
    from nccl_prof.whatif.sweep import Swept
    from nccl_sim.engine.bottleneck import Bottleneck
    from nccl_sim.engine.simulate import Live, Simulated
    from nccl_sim.model.predict import Predicted

# These are the words for the ways in which a case can lie outside a machine's calibration.
_OUTSIDE = {"op": "operation", "nodes": "nodes", "gpus_per_node": "GPUs a node", "bytes": "size"}
_RESOURCES = {
    "nvlink": "NVLink",
    "nic": "the NICs",
    "uplink": "the switches' uplinks",
    "channels": "the speed of NCCL's channels",
    "latency": "latency",
}
_MAX_NOTES = 10
# A resource is named only if it limited at least this share of the transfers' time.
_MIN_NAMED_SHARE = 0.1


def _outside(names: Iterable[str]) -> str:
    return ", ".join(_OUTSIDE[name] for name in names)


def _show_notes(terminal: Terminal, notes: list[str]) -> None:
    for note in notes[:_MAX_NOTES]:
        terminal.paragraph(note, "yellow", label="! ")
    if len(notes) > _MAX_NOTES:
        terminal.line(
            f"! ... and {len(notes) - _MAX_NOTES:,} more, which --format json lists.", "yellow"
        )


def _uncalibrated_notes(uncalibrated: dict[str, list[str]], machine: str | None) -> list[str]:
    cases = "; ".join(f"{op} ({_outside(what)})" for op, what in uncalibrated.items())
    return [f"Outside what {machine or 'the machine'} was calibrated on: {cases}."] if cases else []


def _show_not_modelled(terminal: Terminal, sentences: Iterable[str]) -> None:
    for index, sentence in enumerate(sentences):
        if index == 0:
            terminal.line("This depends on what is not modelled:")
        terminal.paragraph(sentence, label="  - ")


def _describe_bottleneck(bottleneck: Bottleneck) -> str:
    largest, *others = sorted(bottleneck.shares.items(), key=lambda item: -item[1])
    text = f"Transfers were limited by {_RESOURCES[largest[0]]} for {largest[1]:.0%} of their time"
    for name, share in others:
        if share >= _MIN_NAMED_SHARE:
            text += f", by {_RESOURCES[name]} for {share:.0%}"
    if bottleneck.worst_link is None:
        return f"{text}."
    return (
        f"{text}. They lost {bottleneck.delay_share:.0%} of that time on shared or slow links, "
        f"such as {bottleneck.worst_link}."
    )


def _show_live(terminal: Terminal, live: Live) -> None:
    """Print what `simulate --live` checked and sent, and where its times came from."""
    whose = "the GPU's" if live.is_gpu else "the CPU's"
    clock = (
        "own timer, which its kernels wrote to the rings."
        if live.timer == "device"
        else "event profiling, since its kernels lack a timer or shared atomics. Channels that "
        "were launched together therefore have the same times."
    )
    route = f"over {live.mpi}" if live.mpi else "between threads"
    terminal.paragraph(
        f"{counted(live.n_checked, 'result')} checked against NumPy, all right. "
        f"{format_bytes(live.sent_bytes)} sent {route}."
    )
    terminal.paragraph(f"Times are from {whose} {clock}")


def _describe_rerun(result: Simulated, recorded_ns: int, release: str) -> str:
    """Compare a recorded trace's duration with that of its simulation, and say what was changed."""
    places, changes = [], []
    if result.nodes is not None:
        places.append(counted(result.nodes, "node"))
    if result.machine:
        places.append(result.machine)
    if result.without_straggler is not None:
        noun = "rank" if result.without_straggler.isdigit() else "ranks"
        changes.append(f"{noun} {result.without_straggler} on time")
    if result.faults:
        kinds = ", ".join(dict.fromkeys(result.faults))
        changes.append(f"{counted(len(result.faults), 'fault')} ({kinds})")
    phrases = [f"on {' of '.join(places)}"] if places else []
    if changes:
        phrases.append(f"with {' and '.join(changes)}")
    where = " ".join(phrases) or "as it was"
    if stuck := set(result.hung_ranks) - set(result.hung_in_destroy):
        return (
            f"Recorded: {format_ns(recorded_ns)}. Simulated {where}{release}: it hung after "
            f"{format_ns(result.duration_ns)}, and was killed with {named_ranks(stuck)} unfinished."
        )
    # Adding 0 turns a negative zero into a plain one.
    change = "" if result.change is None else f" ({round(result.change, 3) + 0:+.1%})"
    took = format_ns(result.duration_ns)
    return f"Recorded: {format_ns(recorded_ns)}. Simulated {where}{release}: {took}{change}."


def _headline(result: Simulated) -> str:
    work = f"{counted(result.n_ranks, 'rank')}, {counted(result.n_ops, 'operation')}"
    release = f" with NCCL {result.nccl}" if result.nccl else ""
    if result.recorded_duration_ns is not None:
        return f"{work}. {_describe_rerun(result, result.recorded_duration_ns, release)}"
    live = result.live
    how = (
        f"Live on {live.device} ({live.device_name})" if live else f"Simulated on {result.machine}"
    )
    if result.hung_ranks != result.hung_in_destroy:
        stuck = named_ranks(set(result.hung_ranks) - set(result.hung_in_destroy))
        return (
            f"{how}{release}: {work}. It hung in step {result.n_steps}, and was "
            f"{'stopped' if live else 'killed'} with {stuck} unfinished."
        )
    steps = f"{counted(result.n_steps, 'step')} in {format_ns(result.duration_ns)}"
    if result.n_steps > 1:
        steps += f", {format_ns(result.duration_ns / result.n_steps)} each"
    return f"{how}{release}: {work}. {steps}."


def show_simulated(terminal: Terminal, result: Simulated) -> None:
    terminal.paragraph(_headline(result), "bold")
    if result.hung_in_destroy:
        terminal.paragraph(
            f"The job would hang: on {named_ranks(result.hung_in_destroy)}, NCCL {result.nccl} "
            "would wait for ever in ncclCommDestroy. The plugin asked for kernel channels, and "
            "NCCL's proxy thread is polling a work counter that the GPU will never write.",
            "red",
        )
    if result.live:
        _show_live(terminal, result.live)
    if result.communication_share is not None:
        limit = f" {_describe_bottleneck(result.bottleneck)}" if result.bottleneck else ""
        terminal.paragraph(
            f"GPUs spend {result.communication_share:.0%} of the time in NCCL with no compute "
            f"beside it.{limit}"
        )
    notes = [*result.notes, *_uncalibrated_notes(result.uncalibrated, result.machine)]
    if result.n_overruns:
        notes.append(f"The poller read {counted(result.n_overruns, 'channel')} too late.")
    if result.joined_other_runs:
        notes.append(f"{result.trace} held a run already. Both are kept; commands open the latest.")
    _show_notes(terminal, notes)
    _show_not_modelled(terminal, result.not_modelled)
    if result.trace:
        terminal.line(f"Trace: {result.trace}")


def show_swept(terminal: Terminal, result: Swept) -> None:
    rows = result.rows
    where = f" on {result.machine}" if result.machine else ""
    terminal.paragraph(f"Simulated {counted(len(rows), 'run')}{where}.", "bold")

    def percent(share: float | None, sign: str = "") -> str:
        # Adding 0 turns a negative zero into a plain one.
        return MISSING if share is None else f"{round(share, 3) + 0:{sign}.1%}"

    terminal.table(
        [
            *(Column(key, [str(row.settings[key]) for row in rows]) for key in rows[0].settings),
            Column("ranks", [f"{row.n_ranks:,}" for row in rows]),
            Column("run", ["hung" if row.hung else format_ns(row.duration_ns) for row in rows]),
            Column("step", [format_ns(row.step_ns) if row.step_ns else MISSING for row in rows]),
            Column("change", [percent(row.change, "+") for row in rows]),
            Column("communication", [percent(row.communication_share) for row in rows]),
            Column("limited by", [row.bottleneck or MISSING for row in rows], left=True),
        ]
    )
    _show_notes(
        terminal, [*result.notes, *_uncalibrated_notes(result.uncalibrated, result.machine)]
    )
    _show_not_modelled(terminal, result.not_modelled)


def show_calibrated(terminal: Terminal, result: CalibrationResult) -> None:
    terminal.paragraph(
        f"Fitted {result.machine} to {counted(result.n_measurements, 'measurement')}. The median "
        f"error is {result.median_error:.1%}, and the worst {result.worst_error:.1%}.",
        "bold",
    )
    _show_notes(terminal, result.notes)
    terminal.blank()
    rows = result.rows
    terminal.table(
        [
            Column("operation", [row.op or MISSING for row in rows], left=True),
            Column("nodes", [str(row.nodes) for row in rows]),
            Column("GPUs a node", [str(row.gpus_per_node) for row in rows]),
            Column("measurements", [f"{row.n_measurements:,}" for row in rows]),
            Column("median", [f"{row.median_error:.1%}" for row in rows]),
            Column("worst", [f"{row.worst_error:.1%}" for row in rows]),
            Column("at", [format_bytes(row.worst_bytes) for row in rows]),
        ]
    )
    terminal.blank()
    terminal.paragraph(
        "Errors are against the measurements that were fitted, from 64 KiB up where there are any."
    )


def show_predicted(terminal: Terminal, result: Predicted) -> None:
    shape = f"{counted(result.nodes, 'node')} of {counted(result.gpus_per_node, 'GPU')}"
    terminal.paragraph(f"{result.op} on {shape}, predicted for {result.machine}", "bold")
    rows = result.rows
    columns = [
        Column("size", [format_bytes(row.bytes) for row in rows]),
        Column("time", [format_ns(row.duration_ns) for row in rows]),
        Column("busbw GB/s", [f"{row.busbw_gb_per_s:.2f}" for row in rows]),
        Column(
            "algorithm", [f"{r.algo}/{r.proto}" if r.algo else MISSING for r in rows], left=True
        ),
        Column("channels", [str(row.channels) for row in rows]),
    ]
    if any(row.extrapolated for row in rows):
        columns.append(Column("not calibrated for", [_outside(r.outside) for r in rows], left=True))
    terminal.table(columns)
