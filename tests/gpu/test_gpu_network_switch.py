"""Real NCCL must not mind when network events are switched. `test_gpu.py` says what this needs."""

import itertools
import threading

import pytest

import nccl_prof
from call_sequences import ALL_REDUCE, random_sequence
from gpu_jobs import run_sequences
from programs import column

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("release", ["2.28.9", "2.30.7", "2.32.7"])]


@pytest.fixture
def folder(tmp_path):
    """Give a folder in which the file comes and goes. The plugin looks once a second."""
    file, is_done = tmp_path / "network-events", threading.Event()

    def switch():
        while not is_done.wait(1.5):
            file.unlink() if file.exists() else file.touch()

    thread = threading.Thread(target=switch)
    thread.start()
    yield tmp_path
    is_done.set()
    thread.join()


def test_transfers_come_and_go_while_every_operation_keeps_its_times(folder, release):
    sequence = [("eager", ALL_REDUCE), ("sleep", 0.01)] * 800
    done = run_sequences([sequence], release, folder, patience_s=40)
    assert done.stdout == "All 1 ended normally.\n", done.stderr
    trace = nccl_prof.open(folder)
    assert column(trace, "SELECT count(*) FROM ops WHERE timing = 'gpu'") == [2 * 800]
    is_on = column(
        trace, "SELECT op IN (SELECT op FROM transfers) FROM ops WHERE worker = 0 ORDER BY seq"
    )
    assert sum(before != after for before, after in itertools.pairwise(is_on)) >= 3
    assert column(trace, "SELECT count(*) FROM transfers WHERE end_ns IS NULL") == [0]
    assert {each.kind for each in trace.diagnose().findings} <= {"data_quality"}


def test_random_sequences_end_normally(folder, release):
    sequences = [random_sequence(seed) for seed in range(20)]
    done = run_sequences([[*s, ("sleep", 0.2), *s] for s in sequences], release, folder)
    assert done.stdout == "All 20 ended normally.\n", done.stderr
    assert nccl_prof.open(folder).query("FROM transfers LIMIT 1")
