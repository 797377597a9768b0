"""Turns network events on and off in a running job, with a file in the trace's folder."""

import subprocess
import time
from contextlib import contextmanager

import pytest

import nccl_prof
from nccl_prof.diagnosis.slowdown import slow_links
from nccl_prof.reader.columns import rows_of
from programs import job_command
from simulated import workload

# These are the bits that NCCL's profiler interface defines.
PROXY_OP, PROXY_STEP, KERNEL_CHANNEL, NET_PLUGIN = 1 << 3, 1 << 4, 1 << 6, 1 << 7
NETWORK = PROXY_OP | PROXY_STEP | NET_PLUGIN
JOB = """
plugin = Plugin(PLUGIN, {abi})
contexts = [plugin.init(1, None, 1, 2, 0)]
print(plugin.mask, flush=True)
for seq, line in enumerate(sys.stdin):
    if line == "new\\n":
        contexts.append(plugin.init(len(contexts) + 1, None, 1, 2, 0))
    else:
        plugin.drive(contexts[int(line)], 1, 2, first_seq=seq)
    print(plugin.mask, flush=True)
"""


class Job:
    def __init__(self, process):
        self.process, self.masks = process, [int(process.stdout.readline())]

    def do(self, line):
        print(line, file=self.process.stdin, flush=True)
        self.masks.append(int(self.process.stdout.readline()))
        return self.masks[-1]

    def call_until_the_mask_changes(self, comm=0):
        before = self.masks[-1]
        for _ in range(300):
            if self.do(comm) != before:
                return self.masks[-1]
            time.sleep(0.1)
        raise AssertionError("the mask did not change")


@contextmanager
def running(folder, abi=5, events=""):
    env = {"NCCL_PROF_DIR": str(folder), "NCCL_PROF_EVENTS": events}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(job_command(JOB.format(abi=abi)), env=env, text=True, **pipes) as process:
        yield Job(process)
        assert process.communicate()[1].count("network events are recorded while") == 1


@pytest.mark.parametrize(
    ("abi", "events", "added"),
    [
        (5, "", NETWORK),
        (5, "-channels", PROXY_STEP | NET_PLUGIN),  # It needs proxy operations at all times.
        (2, "", PROXY_STEP),
        (7, "", NETWORK),
    ],
)
@pytest.mark.quick(1)
def test_the_file_changes_the_networks_events_and_no_others(tmp_path, abi, events, added):
    with running(tmp_path, abi, events) as job:
        (first,) = job.masks
        assert first & added == 0
        (tmp_path / "network-events").touch()
        assert job.call_until_the_mask_changes() == first | added
        assert job.do("new") == first | added
        (tmp_path / "network-events").unlink()
        # Any communicator's next call must turn them off, even if it has made none before.
        assert job.call_until_the_mask_changes(comm=1) == first
    assert {mask & KERNEL_CHANNEL for mask in job.masks} == {first & KERNEL_CHANNEL}


@pytest.mark.slow
def test_removing_the_file_leaves_on_what_the_job_asked_for(tmp_path):
    (tmp_path / "network-events").touch()
    with running(tmp_path, events="net") as job:
        time.sleep(1.5)
        job.do(0)
        (tmp_path / "network-events").unlink()
        time.sleep(1.5)
        job.do(0)
    assert {mask & NETWORK for mask in job.masks} == {NETWORK}


def test_a_slow_link_is_found_if_transfers_were_recorded_only_at_the_end(tmp_path, monkeypatch):
    job, fault = workload(nodes=4, steps=2000), "slow_link,rank=3,factor=3"
    nccl_prof.simulate(job, tmp_path, faults=[fault], events="net")
    trace, timed_sends = nccl_prof.open(tmp_path), slow_links._timed_sends
    (whole,) = trace.diagnose().findings
    (late,) = trace.query("SELECT min(start_ns) AS ns FROM ops WHERE seq = 1985")

    def only_late(*arguments):
        sends = timed_sends(*arguments)
        return rows_of(sends, sends["start_ns"] >= late["ns"])

    monkeypatch.setattr(slow_links, "_timed_sends", only_late)
    (finding,) = nccl_prof.open(tmp_path).diagnose().findings
    assert (finding.kind, finding.ranks) == ("slow_link", [3])
    assert finding.cost_ns == pytest.approx(whole.cost_ns * 15 / 2000, rel=0.2)
    assert "in which transfers were recorded" in finding.advice
