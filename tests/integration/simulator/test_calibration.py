"""Reading nccl-tests' output, fitting a machine to it, and predicting from that."""

import gzip
import json
import re
from dataclasses import asdict

import numpy as np
import pytest

import nccl_prof
from nccl_sim.model.machine import load_machine
from nccl_sim.model.nccl_tests import read_log
from programs import ROOT, cli

SHARED = ROOT.parent / "shared" / "data" / "nccl-tests"
SIZES = [4096 * 4**power for power in range(10)]
needs_logs = pytest.mark.skipif(
    not SHARED.is_dir(), reason="other people's logs are not in ../shared"
)

# Each test's bus factor for 4 ranks, its parts, and its columns between the type and the time.
TESTS = {
    "AllReduce": (1.5, 1, "sum -1", "redop", "sum"),
    "AllGather": (0.75, 4, "none -1", "", ""),
    "ReduceScatter": (0.75, 4, "sum -1", "redop", "sum"),
    "Broadcast": (1, 1, "none 0", "root", "0"),
    "Reduce": (1, 1, "sum 0", "redop root", "sum 0"),
    "AllToAll": (0.75, 4, "none -1", "redop", ""),
    "SendRecv": (1, 1, "sum -1", "", ""),
}


def ring_us(size):
    """A latency and a bandwidth, and nothing else."""
    return 30 + 1.5 * size / 40_000


def log(op="AllReduce", is_old=False, hosts=("a", "a", "b", "b")):
    factor, parts, new, old_heading, old = TESTS[op]
    lines = ["# nThread 1 nGpus 1 minBytes 4096 maxBytes 1073741824 step: 4(factor)", "#"]
    for rank, host in enumerate(hosts):
        group = "" if is_old else "Group  0 "
        lines.append(f"#  Rank {rank:2} {group}Pid  77 on  node-{host} device  0 [0x00] Some GPU")
    lines.append(f"#  size  count  type {old_heading if is_old else 'redop root'} time algbw busbw")
    for size in SIZES:
        algbw = size / ring_us(size) / 1000
        timing = f"{ring_us(size):.1f} {algbw:.2f} {algbw * factor:.2f}"
        in_place = "N/A" if op in ("AllToAll", "SendRecv") else "0"
        start = f" {size} {size // 4 // parts} float {old if is_old else new}"
        lines.append(f"{start} {timing} 0 {timing} {in_place}")
    return "\n".join([*lines, "# Avg bus bandwidth : 1.0", ""])


def read(tmp_path, content, name="results.txt"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_log(tmp_path / name)


def facts(read):
    return [
        (m.op.value, m.nodes, m.gpus_per_node, m.bytes, m.duration_ns) for m in read.measurements
    ]


def expected(op="AllReduce"):
    return [(op, 2, 2, size, pytest.approx(ring_us(size) * 1000, abs=51)) for size in SIZES]


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("op", TESTS)
def test_the_collective_is_told_from_the_columns(tmp_path, op, is_old):
    assert facts(read(tmp_path, log(op, is_old))) == expected(op)


def prefixed(prefix):
    return lambda text: "".join(prefix + line for line in text.splitlines(keepends=True))


INFO = "node-a:77:90 [0] NCCL INFO Connected all rings # 2 4 float\n"


@pytest.mark.parametrize(
    "save",
    [
        prefixed("[1,0]<stdout>:"),
        prefixed("  0: "),
        prefixed("[0] "),
        prefixed("2026-03-01T10:00:00.123Z "),
        prefixed(INFO),
        lambda text: text.replace("node-b", "node-[1,0]<stdout>:b", 1),
        lambda text: text.replace("sum -1 ", "sum -1 " + INFO + INFO),
        lambda text: text.replace("sum -1 ", "sum -1" + INFO),
        lambda text: text.replace(" 0\n", " 0  2026-03-01 10:00:00\n"),
        lambda text: text.replace("float", "\x1b[32mfloat\x1b[0m"),
        lambda text: text.replace(" ", "\t"),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
        lambda text: b"caf\xe9\n" + text.encode(),
    ],
)
def test_a_log_is_read_as_people_save_it(tmp_path, save):
    assert facts(read(tmp_path, save(log()))) == expected()


def test_several_runs_in_a_file_keep_their_own_shapes_and_names(tmp_path):
    text = (
        log() + "$ mpirun gather_perf -b 4K\n" + log("AllGather") + log("Broadcast", hosts="aaaa")
    )
    found = read(tmp_path, text)
    assert {row[:3] for row in facts(found)} == {("AllReduce", 2, 2), ("Broadcast", 1, 4)}
    assert "another test that is not modelled" in found.notes[0]


def test_the_file_name_settles_what_the_columns_cannot(tmp_path):
    unchecked = re.sub(r" 0(?= \d+\.\d |\n)", " N/A", log("AllToAll"))
    with pytest.raises(
        nccl_prof.Error, match="line 1: the collective could be AllGather or AllToAll"
    ):
        read(tmp_path, unchecked)
    assert facts(read(tmp_path, unchecked, "alltoall-4.log")) == expected("AllToAll")


def test_a_row_that_is_cut_off_is_left_out_and_said_so(tmp_path):
    found = read(tmp_path, log()[: log().rindex("sum -1") + 9])
    assert facts(found) == expected()[:-1]
    assert "line 17: left out a row that is cut off" in found.notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (log().replace("30.2", "3o.2"), "line 8: this row's size, time and bandwidth do not agree"),
        (
            re.sub(r"#  Rank.*\n", "", log()),
            "line 1: this run lacks its `# Rank N ... on HOST` lines",
        ),
        (log(hosts="aab"), "Check that none of the `# Rank` lines is missing"),
        ("Segmentation fault\n", "holds no results of nccl-tests"),
    ],
)
@pytest.mark.quick(1)
def test_a_mistake_in_a_log_is_named_and_nothing_is_written(tmp_path, text, message):
    (tmp_path / "x.log").write_text(text)
    done = cli("calibrate", "x.log", "-o", "m.toml", cwd=tmp_path)
    assert (done.returncode, (tmp_path / "m.toml").exists()) == (2, False)
    assert done.stderr.startswith("error: x.log")
    assert message in done.stderr


@pytest.mark.slow
def test_a_log_is_never_overwritten(tmp_path):
    for name in ("a.log", "b.log"):
        (tmp_path / name).write_text(log())
    assert "is not a machine file" in cli("calibrate", "-o", "a.log", "b.log", cwd=tmp_path).stderr
    assert (tmp_path / "a.log").read_text() == log()


@pytest.mark.slow
def test_a_fit_follows_a_formula_and_marks_what_it_has_not_seen(tmp_path):
    (tmp_path / "x.log").write_text(log())
    fitted = json.loads(cli("calibrate", tmp_path, "-o", tmp_path / "m", "--format", "json").stdout)
    assert fitted["median_error"] < 0.02
    sizes = ["--bytes", "100MiB", "--bytes", "8GiB"]
    done = cli(
        "predict", tmp_path / "m", "--nodes", 2, "--gpus-per-node", 2, *sizes, "--format", "json"
    )
    assert [
        (r["bytes"], r["duration_ns"], r["outside"]) for r in json.loads(done.stdout)["rows"]
    ] == [
        (100 << 20, pytest.approx(ring_us(100 << 20) * 1000, rel=0.02), []),
        (8 << 30, pytest.approx(ring_us(8 << 30) * 1000, rel=0.07), ["bytes"]),
    ]
    (row,) = nccl_prof.predict(tmp_path / "m", op="all_gather", bytes=8).rows
    assert (row.extrapolated, row.outside) == (True, ["op"])


@pytest.mark.parametrize("machine", ["a100", "h100"])
@pytest.mark.parametrize("op", TESTS)
def test_time_grows_with_size_and_never_beats_the_wire(machine, op):
    nic = load_machine(machine).parameters.nic_gb_per_s
    for nodes, gpus in [(1, 2), (1, 8), (2, 1), (3, 4), (512, 8)]:
        sizes = [1 << power for power in range(36)]
        rows = nccl_prof.predict(machine, op=op, nodes=nodes, gpus_per_node=gpus, bytes=sizes).rows
        durations = np.array([row.duration_ns for row in rows])
        assert (durations[1:] > 0.85 * durations[:-1]).all()  # It dips as channels are added.
        assert nodes == 1 or durations[-1] > sizes[-1] * (nodes - 1) / nodes / (gpus * nic)


def test_a_machine_can_be_a_change_to_another(tmp_path):
    nic = load_machine("h100").parameters.nic_gb_per_s
    (tmp_path / "m.toml").write_text(f'base = "h100"\n[parameters]\nnic_gb_per_s = {nic / 2}')
    slow, usual = (
        nccl_prof.predict(machine, nodes=4, gpus_per_node=1, bytes="8GiB").rows[0].duration_ns
        for machine in (tmp_path / "m.toml", "h100")
    )
    assert slow == pytest.approx(2 * usual, rel=0.01)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "[parameters]\nnic_gbps = 9",
            "line 3, parameters, nic_gbps: .* Did you mean nic_gb_per_s",
        ),
        ("[parameters]\nNIC_GB_PER_S = 0", "line 3, parameters, nic_gb_per_s: 0 is not a number"),
        ("[[calibrated]]\nop = 'Reduce'", "line 2, calibrated 1: nodes is missing"),
        ("nvls = 'yes'", "line 2, nvls: 'yes' is neither true nor false"),
    ],
)
def test_a_mistake_in_a_machine_is_named_with_its_file_and_line(tmp_path, text, message):
    (tmp_path / "m.toml").write_text(f'base = "h100"\n{text}')
    with pytest.raises(nccl_prof.Error, match=f"m.toml, {message}"):
        nccl_prof.predict(tmp_path / "m.toml")


def test_a_machine_of_format_1_still_opens():
    machine = ROOT / "tests" / "samples" / "machine-1.toml"
    (row,) = nccl_prof.predict(machine, nodes=8, bytes="4GiB").rows
    assert (row.duration_ns, row.extrapolated) == (pytest.approx(66.4e6, rel=0.03), False)


def test_the_manual_lists_every_parameter():
    manual = (ROOT / "docs" / "reference" / "calibration.md").read_text()
    assert [
        name for name in asdict(load_machine("h100").parameters) if f"`{name}`" not in manual
    ] == []


@needs_logs
def test_every_row_of_the_real_logs_is_read():
    for path in SHARED.iterdir():
        sizes = re.findall(r"(?m)^\S*\s+([1-9]\d*)\s+\d+\s+(?:float|double)", path.read_text())
        assert [m.bytes for m in read_log(path).measurements] == list(map(int, sizes)), path


@needs_logs
@pytest.mark.parametrize(("preset", "pattern"), [("a100", "*a100*"), ("h100", "h100*")])
@pytest.mark.slow
def test_a_preset_is_what_calibrate_makes_of_its_logs(tmp_path, preset, pattern):
    nccl_prof.calibrate(sorted(SHARED.glob(pattern)), tmp_path / "m.toml")
    for nodes in (1, 10):
        fresh, shipped = (
            [row.duration_ns for row in nccl_prof.predict(machine, nodes=nodes).rows[8:]]
            for machine in (tmp_path / "m.toml", preset)
        )
        assert fresh == pytest.approx(shipped, rel=0.03)
