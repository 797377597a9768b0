"""Workload files: those that ship, those that people write, and their mistakes."""

import gzip
import json
import re
import sys
from dataclasses import fields

import pytest

import nccl_prof
import nccl_sim
from programs import ROOT, cli, execute, rows, value
from simulated import record, traced

EXAMPLE = ROOT / "examples" / "straggler.toml"
ONE_OP = 'gpus_per_node = 2\n[[step]]\nop = "AllReduce"\nbytes = 64\n'


@pytest.mark.slow
def test_the_example_runs_as_it_stands(tmp_path):
    done = cli("simulate", EXAMPLE, "-o", tmp_path, "--format", "json")
    result = json.loads(done.stdout)
    assert (result["n_ranks"], result["n_ops"], result["n_channels"]) == (64, 6400, 51200)
    trace = nccl_prof.open(tmp_path)
    assert rows(trace, "SELECT last_rank, count(*) FROM collectives GROUP BY ALL") == [(11, 100)]
    assert value(trace, "SELECT median(waiting_ns) FROM collectives") == pytest.approx(
        3e6, rel=0.05
    )
    assert "none lost. Simulated." in " ".join(cli("report", tmp_path).stdout.split())


@pytest.mark.parametrize("nodes", [1, 3])
@pytest.mark.parametrize(
    ("name", "funcs"),
    [
        ("ddp", {"AllReduce"}),
        ("fsdp", {"AllGather", "ReduceScatter", "AllReduce"}),
        ("3d", {"AllReduce", "Send", "Recv"}),
        ("moe", {"AllReduce", "Send", "Recv"}),
    ],
)
@pytest.mark.quick(1)
def test_a_shipped_workload_runs_by_name_at_any_size(tmp_path, name, funcs, nodes):
    trace = traced(tmp_path, name, nodes=nodes, steps=2)
    assert (trace.overview.n_ranks, trace.overview.notes) == (8 * nodes, [])
    assert set(rows(trace, "SELECT func, state FROM ops")) == {(func, "done") for func in funcs}


@pytest.mark.slow
def test_a_folder_with_a_workloads_name_does_not_hide_it(tmp_path):
    for _ in range(2):
        done = cli("simulate", "ddp", "--steps", 1, "-o", "ddp", cwd=tmp_path)
        assert done.stdout.startswith("Simulated on h100")
    assert "as it was" in " ".join(cli("simulate", "./ddp", cwd=tmp_path).stdout.split())


def test_a_workload_of_format_1_still_runs():
    result = nccl_prof.simulate(ROOT / "tests" / "samples" / "workload-1.toml")
    assert (result.n_ranks, result.n_steps, result.n_ops) == (8, 5, 6 * (4 * 8 + 2))


def test_python_and_toml_say_the_same():
    job = nccl_sim.Workload(
        machine="h100",
        nodes=8,
        steps=100,
        seed=1,
        step=[
            nccl_sim.Step(compute="5ms"),
            nccl_sim.Step(op="AllReduce", bytes=25 << 20, channels=8),
        ],
        fault=[nccl_sim.Fault(kind="straggler", rank=11, cause="gpu", delay="3ms")],
    )
    assert nccl_prof.simulate(job) == nccl_prof.simulate(EXAMPLE)


def test_the_manual_lists_every_key():
    manual = (ROOT / "docs" / "reference" / "workloads.md").read_text()
    for table in (nccl_sim.Workload, nccl_sim.Step, nccl_sim.Comm, nccl_sim.Fault):
        for field in fields(table):
            assert re.search(rf"`\[*{field.name}\b", manual), field.name


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ('"25M"', 25 << 20),
        ('"25 MiB"', 25 << 20),
        ('"25mib"', 25 << 20),
        ("1e6", 10**6),
        ('"1e6"', 10**6),
        ("1_001", 1001),
    ],
)
def test_sizes_are_read_as_people_write_them(tmp_path, text, size):
    (tmp_path / "w.toml").write_text(ONE_OP.replace("64", text))
    call = record(tmp_path / "w.toml", ["Coll"]).starts("Coll")[0]
    assert call["count"] * {"ncclFloat32": 4, "ncclInt8": 1}[call["datatype"]] == size


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: ("# caf\xe9\n" + text).encode("latin-1"),
        lambda text: gzip.compress(text.encode()),
        lambda text: text.upper().encode(),
        lambda text: (
            text.replace("gpus_per_node", "gpus-per-node")
            .replace("AllReduce", "all_reduce")
            .encode()
        ),
    ],
)
def test_a_workload_is_read_as_people_save_it(tmp_path, save):
    (tmp_path / "w.toml").write_bytes(save(EXAMPLE.read_text()))
    assert nccl_prof.simulate(tmp_path / "w.toml") == nccl_prof.simulate(EXAMPLE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            ONE_OP + "chanels = 2",
            "line 5, step 1, chanels: there is no such key. Did you mean channels?",
        ),
        (
            ONE_OP + "[[step]]\nop = 'AllReduc'",
            "line 6, step 2, op: 'AllReduc' is not an operation. Did you mean AllReduce?",
        ),
        (
            ONE_OP + "[[step]]\nop = 'Reduce'",
            'line 5, step 2: bytes is missing. Add it, as in bytes = "25MiB"',
        ),
        (
            ONE_OP + "[[step]]\ncompute = 5",
            'line 6, step 2, compute: 5 has no unit. Write it as "5ms"',
        ),
        (ONE_OP + "[[step]]\ncompute = 5ms", 'Text needs quotes, as in compute = "5ms"'),
        (ONE_OP + "[[step]]\ncompute = '-1ms'", "line 6, step 2, compute: '-1ms' is not a time"),
        (ONE_OP + "compute = '1ms'", "line 2, step 1: it has both compute and op"),
        (ONE_OP + "comm = 'tp'", "line 5, step 1, comm: no [[comm]] is named 'tp'"),
        (
            ONE_OP + "channels = 65",
            "channels: 65 is not a whole number from 1 to 64",
        ),
        (ONE_OP + "root = 1", "line 5, step 1, root: AllReduce takes no root"),
        (ONE_OP + "ranks = 0", "AllReduce needs every rank of its communicator"),
        (ONE_OP + "wait = 'side'", "no step runs on a stream named 'side'"),
        (ONE_OP + "algo = 'NVLS'", "line 5, step 1, algo: NVLS cannot run this"),
        (ONE_OP + "[[comm]]\nname = 'x'\nsize = 3", "line 5, comm 1: 2 ranks do not split"),
        (
            ONE_OP + "[[step]]\nop = 'Send'\nshift = 1\nbytes = 8",
            "line 5, step 2: rank 0 sends to rank 1, which has no call to match it",
        ),
        (
            ONE_OP + "[[step]]\ndo = [{op = 'Send', shift = 1, bytes = 8}, "
            "{op = 'Recv', shift = -1, bytes = 4}]",
            "line 6, step 2, do 2: rank 1 receives from rank 0, which gives another size",
        ),
        (
            ONE_OP + "[[step]]\n[[step.do]]\ncompute = '1ms'\n[[step.do]]\nbytes = 1",
            "line 8, step 2, do 2: it does nothing",
        ),
        (
            ONE_OP.replace("64", "'lots'"),
            "line 4, step 1, bytes: 'lots' is not a size. Write it as",
        ),
        (ONE_OP.replace("64", "0"), "bytes: 0 is not a size from 1 B"),
        (ONE_OP.replace("64", "nan"), "bytes: nan is not a size"),
        ("machine = 'b900'\n" + ONE_OP, "line 1, machine: "),
        ("nodes = true\n" + ONE_OP, "line 1, nodes: true is not a number"),
        ("format = 2\n" + ONE_OP, "line 1, format: a later nccl-prof wrote this"),
        ("base = 'w.toml'", "it is its own base"),
        (
            ONE_OP + "[[comm]]\nsize = 2",
            'line 5, comm 1: name is missing. Add it, as in name = "tp"',
        ),
        (ONE_OP + "[[comm]]\nnme = 'x'", "line 6, comm 1, nme: there is no such key. Did you mean"),
        (ONE_OP + "nodes = 2", "A key of the whole file goes above the first heading"),
        (ONE_OP + "BYTES = 8", "line 5, step 1, BYTES: bytes is given twice"),
        (ONE_OP + "[fault]\nkind = 'hang'\nrank = 9", "line 7, fault 1, rank: there is no rank 9"),
        ("step = [3]", "line 1, step 1: 3 is not a table"),
        ("step = 3", "step: this is a list of tables"),
        ("[[step]]\ncompute = '1ms'", "no step calls NCCL"),
        ("", "it has no [[step]]"),
        ("\0\1\2", "is not text"),
        # Past the limits.
        ("nodes = 200000\n" + ONE_OP, "from 2 to 65,536 ranks, or up to 262,144 if it writes no"),
        ("steps = 1e12\n" + ONE_OP, "is not a number from 1 to 10,000,000"),
        (
            "steps = 10_000_000\nnodes = 1000\n" + ONE_OP,
            "20,000,000,000 calls in all, and the limit is",
        ),
        (
            "nodes = 8000\n" + ONE_OP.replace("AllReduce", "AllToAll"),
            "calls in a step, and the limit is",
        ),
        (
            "step = [" + "{repeat = 1000, do = [" * 4 + "{compute = '1ms'}" + "]}" * 4 + "]",
            "items in a step",
        ),
        ("steps = 100000\n" + ONE_OP + "[[step]]\ncompute = '1d'", "more than ten years"),
        ("x = " + "[" * 100_000, "line 1: nested more than 16 deep"),
        ("a" + ".a" * 100_000 + " = 1", "line 1: nested more than 16 deep"),
        ("#" * 5_000_000, "more than 4 MiB, the limit for a workload"),
    ],
    ids=lambda text: text[-24:],
)
def test_a_mistake_is_named_with_its_file_line_and_fix(tmp_path, text, message):
    (tmp_path / "w.toml").write_text(text)
    with pytest.raises(nccl_prof.Error) as error:
        nccl_prof.simulate(tmp_path / "w.toml")
    assert str(error.value).startswith(str(tmp_path / "w.toml"))
    assert message in str(error.value)


def test_a_mistake_in_python_is_found_when_the_workload_runs():
    job = nccl_sim.Workload(step=[nccl_sim.Step(do=[nccl_sim.Step(compute=5)])])
    with pytest.raises(nccl_prof.Error, match=r"^Workload, step 1, do 1, compute: 5 has no unit"):
        nccl_prof.simulate(job)


def test_a_step_that_contains_itself_is_refused():
    steps = []
    steps.append(nccl_sim.Step(do=steps))
    with pytest.raises(nccl_prof.Error, match="steps may be nested 6 deep"):
        nccl_prof.simulate(nccl_sim.Workload(step=steps))


def test_a_value_that_is_overridden_is_not_checked(tmp_path):
    (tmp_path / "w.toml").write_text('nodes = "to be given"\n' + ONE_OP)
    assert nccl_prof.simulate(tmp_path / "w.toml", nodes=3).n_ranks == 6


@pytest.mark.parametrize(
    "arguments",
    [
        ["-m", "nccl_prof", "--help"],
        ["-c", "import nccl_prof, nccl_sim.pytest_plugin"],
        ["-c", "import nccl_sim.engine.simulate; nccl_sim.Step(op='AllReduce')"],
    ],
    ids=["help", "imports", "classes"],
)
@pytest.mark.quick(1)
def test_pydantic_is_not_imported_until_something_is_validated(arguments):
    done = execute([sys.executable, "-X", "importtime", *arguments])
    assert done.returncode == 0
    assert "pydantic" not in done.stderr


def test_a_mistake_found_in_the_child_leaves_no_folder(tmp_path):
    done = cli("simulate", "ddp", "--fault", "slow_channel,channel=60", "-o", tmp_path / "trace")
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert done.stderr.startswith("error: the options, fault 1, channel: none of")


def test_an_unknown_name_gets_the_list():
    assert "3d, ddp, fsdp, llama3-405b" in cli("simulate", "dpp").stderr
