"""`check-plugin`, on ours and on plugins with one mistake each."""

import json

import pytest

import nccl_prof
from nccl_sim.check.hazards import HAZARDS
from programs import ROOT, TAPES, cli, compile_cc

SOURCE = ROOT / "tests" / "native" / "broken_plugin.cc"
SHARED = ["-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-gnu-unique"]

# Each hazard's mistake, and what must be said of it.
REASONS = {
    "late-children": ("crash", "start of a KernelCh whose parent had stopped"),
    "early-children": ("crash", "start of a KernelCh (line"),
    "shifted-times": ("crash", "state of a KernelCh"),
    "overrun": ("crash", "state of a KernelCh"),
    "equal-times": ("crash", "state of a KernelCh"),
    "api-only": ("memory", "Memory grew by"),
    "sparse-channels": ("crash", "start of a KernelCh"),
    "unknown-type": ("crash", "Aborted in the start of a"),
    "reordered-group": ("crash", "start of a Coll"),
    "no-name": ("crash", "in the init (line 1)"),
    "graph-replays": ("crash", "whose parent had stopped"),
    "open-steps": ("crash", "stop of a ProxyOp"),
    "abort": ("hang", "No return for 1 s in the finalize"),
    "no-finalize": ("crash", "at exit"),
    "pxn": ("crash", "start of a ProxyOp from another process"),
    "skipped-start": ("crash", "stop of a KernelCh, which had stopped already"),
    "finalized-context": ("crash", "start of a ProxyCtrl on a finalized context"),
    "copy-engine": ("crash", "start of a CeColl"),
    "idle-comms": ("crash", "in the init (line 3)"),
    "rccl-channels": ("crash", "start of a KernelCh"),
    "rccl-parents": ("crash", "whose parent is garbage"),
    "threads": ("crash", "with several threads at work"),
}


@pytest.fixture(scope="module")
def broken(tmp_path_factory):
    return compile_cc(tmp_path_factory.mktemp("plugin") / "libbroken.so", *SHARED, SOURCE)


@pytest.fixture
def check(broken, tmp_path, monkeypatch):
    def run(mistake, *only, library=broken, timeout=20):
        monkeypatch.setenv("MISTAKE", mistake)
        result = nccl_prof.check_plugin(library, tmp_path, only=only, timeout=timeout)
        return {c.name: c for c in result.checks if c.status in ("failed", "warning")}

    return run


def test_every_hazard_has_a_broken_plugin():
    assert {*REASONS, "reload"} == {*(hazard.name for hazard in HAZARDS), "threads"}


@pytest.mark.parametrize("name", REASONS)
@pytest.mark.quick(1)
def test_a_plugin_with_one_mistake_passes_normal_work_and_fails_its_hazard(check, name):
    failed = check(name, "normal", name, timeout=1 if name == "abort" else 20)
    assert list(failed) == [name]
    assert failed[name].problem == REASONS[name][0]
    assert REASONS[name][1] in failed[name].message


@pytest.mark.parametrize(
    ("mistake", "name", "problem", "message"),
    [
        ("init", "init", "crash", "Aborted in the init (line 1)"),
        ("no-events", "init", "no_events", "It asks for no events"),
        ("null-context", "init", "null_context", "Its context is null"),
        ("reload", "init", "crash", "Segmentation fault at its unloading"),
        ("unrequested", "normal", "crash", "start of a Group, which it did not ask for"),
        ("freed-parent", "normal", "crash", "start of a KernelCh whose parent had stopped"),
        ("leak", "normal", "memory", "B an operation"),
    ],
)
@pytest.mark.quick(2)
def test_a_mistake_that_shows_at_once_is_named_once(check, mistake, name, problem, message):
    failed = check(mistake, "normal", "overrun")
    assert (list(failed), failed[name].problem) == ([name], problem)
    assert message in failed[name].message


def test_a_plugin_that_simply_asks_for_channels_would_hang_a_job(check):
    failed = check("destroy-hang", "destroy-hang")
    assert failed["destroy-hang"].problem == "job_hang"
    assert "NCCL_ALLGATHERV_ENABLE=0" in failed["destroy-hang"].message


@pytest.mark.quick(1)
@pytest.mark.parametrize("which", ["ours", "sound"])
def test_a_plugin_that_guards_against_it_would_not_hang_a_job(broken, tmp_path, which):
    library = nccl_prof.plugin_path() if which == "ours" else broken
    last = nccl_prof.check_plugin(library, tmp_path, only=["destroy-hang"]).checks[-1]
    assert (last.name, last.status) == ("destroy-hang", "passed")


@pytest.mark.slow
def test_a_null_group_fails_where_it_silences_children(check, tmp_path):
    old = compile_cc(tmp_path / "libold.so", *SHARED, "-DOLD", SOURCE)
    assert check("null-group", "normal", library=old)["normal"].problem == "null_group"
    assert check("null-group", "normal") == {}


def test_what_a_null_group_silences_is_not_played(tmp_path):
    old = compile_cc(tmp_path / "libold.so", *SHARED, "-DOLD", SOURCE)
    tape = TAPES / "2.27.7-v4-mixed-2procs"
    assert cli("replay", tape, "--plugin", old, env={"MISTAKE": "null-group"}).returncode == 0


@pytest.mark.slow
def test_a_failure_comes_with_a_tape_and_a_seed_that_reproduce_it(broken, tmp_path):
    options = {"env": {"MISTAKE": "pxn"}, "cwd": tmp_path}
    arguments = ["check-plugin", broken, "--only", "pxn", "--seed", 7]
    done = cli(*arguments, "--format", "json", **options)
    failure = json.loads(done.stdout)["checks"][-1]
    (tape,) = (tmp_path / failure["tape"]).iterdir()
    saved = tape.read_bytes()
    again = cli(*arguments, **options)
    assert (done.returncode, again.returncode, tape.read_bytes()) == (1, 1, saved)
    assert f"--only pxn --seed 7\n  nccl-prof replay {failure['tape']}" in again.stdout
    assert "Aborted" in cli("replay", failure["tape"], "--plugin", broken, **options).stderr
    assert cli("replay", failure["tape"], "--plugin", broken, cwd=tmp_path).returncode == 0


@pytest.mark.slow
def test_ours_passes_normal_work_at_its_cost(tmp_path):
    result = nccl_prof.check_plugin(nccl_prof.plugin_path(), tmp_path / "out", only=["pxn,cost"])
    assert (result.passed, result.abis) == (True, list(range(1, 9)))
    assert result.cost_ns_per_op > 0
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("which", ["ours", "sound"])
def test_a_sound_plugin_passes_every_check(broken, tmp_path, monkeypatch, which):
    monkeypatch.setenv("MISTAKE", "")
    result = nccl_prof.check_plugin(
        nccl_prof.plugin_path() if which == "ours" else broken, tmp_path
    )
    assert [(c.name, c.message) for c in result.checks if c.status != "passed"] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing.so"], "nothing.so does not exist"),
        ([ROOT / "README.md"], "cannot load the plugin"),
        ([nccl_prof.plugin_path(), "--only", "overun"], "Did you mean overrun?"),
    ],
)
@pytest.mark.quick(1)
def test_bad_usage_is_not_a_failed_check(arguments, message):
    done = cli("check-plugin", *arguments)
    assert (done.returncode, message in done.stderr) == (2, True)


def test_the_manual_lists_every_check():
    manual = (ROOT / "docs" / "reference" / "testing.md").read_text()
    assert [hazard.name for hazard in HAZARDS if f"`{hazard.name}`" not in manual] == []
