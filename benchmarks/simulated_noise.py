"""Compares the simulator's noise with a real job's, for docs/reference/simulation.md.

    python benchmarks/simulated_noise.py TRACE

TRACE is a healthy recording of the job that JOB describes, on 8 ranks.
"""

import sys
import tempfile
from dataclasses import replace

import numpy as np

import nccl_prof
from nccl_sim import Step, Workload

JOB = Workload(
    steps=200,
    step=[
        Step(compute="2ms"),
        *(
            Step(do=[Step(compute="1.2ms"), Step(op="AllReduce", bytes=size, channels=4)])
            for size in ("1MiB", "2MiB", "3MiB")
        ),
        Step(op="AllReduce", bytes=8),
    ],
)
OPS_IN_STEP = 4
# The recording's start-up calls and first steps are left out.
MEASURED_STEPS = 190
PERCENTILES = (50, 99)
TIMES = """
    SELECT list(start_ns ORDER BY call_ns) AS starts, list(end_ns ORDER BY call_ns) AS ends
    FROM ops GROUP BY worker"""


def noise_of(path):
    """Return the samples of each measure, in nanoseconds."""
    with nccl_prof.open(path, cache=False) as trace:
        ranks = trace.query(TIMES)
    starts, ends = (np.array([rank[name] for rank in ranks]) for name in ("starts", "ends"))
    # These are indexed by rank, step and operation.
    gaps, starts, ends = (
        times[:, -MEASURED_STEPS * OPS_IN_STEP :].reshape(len(ranks), -1, OPS_IN_STEP)
        for times in (starts[:, 1:] - ends[:, :-1], starts, ends)
    )
    from_peers = abs(gaps - np.median(gaps, axis=0))
    steps = np.diff(ends[..., -1].max(axis=0))
    return {
        "A rank's first gap of a step, from its peers' median": from_peers[..., 0],
        "A rank's gap of 1.2 ms, from its peers' median": from_peers[..., 1:3],
        "The gap between two collectives in a row": gaps[..., 3],
        "First to last arrival, at a step's first collective": np.ptp(starts[..., 0], axis=0),
        "First to last arrival, after 1.2 ms of compute": np.ptp(starts[..., 1:3], axis=0),
        "First to last end, for 1 to 3 MiB": np.ptp(ends[..., :3], axis=0),
        "A step's time, from the median step's": abs(steps - np.median(steps)),
    }


def simulated_noise(noise):
    with tempfile.TemporaryDirectory() as folder:
        nccl_prof.simulate(replace(JOB, noise=noise), folder)
        return noise_of(folder)


def main(recording):
    sources = [noise_of(recording), simulated_noise("training"), simulated_noise("quiet")]
    print("| Median / 99th percentile, in µs | Recorded | `training` | `quiet` |")
    print("| --- | --- | --- | --- |")
    for measure in sources[0]:
        figures = (np.percentile(source[measure], PERCENTILES) / 1000 for source in sources)
        print(f"| {measure} |", *(f"{median:.0f} / {tail:.0f} |" for median, tail in figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
