"""What each plugin costs real AllReduce on a real GPU. It needs nvcc, and NCCL 2.30 or later.

pytest benchmarks/test_gpu_overhead.py -m gpu --nccl libnccl.so.2 --peer libinspector.so
"""

import json
import os
import subprocess
from collections import defaultdict

import numpy as np
import pytest

import nccl_prof
from peers import HERE, inspector_settings

pytestmark = pytest.mark.gpu

SIZES = (8, 16_000_000)
# A process falls into one of two latencies at random, so compare the lower quartiles of many.
LAUNCHES = 20
SHARED_GPU = {
    "NCCL_MULTI_RANK_GPU_ENABLE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",
    "CUDA_DEVICE_MAX_CONNECTIONS": "32",
}


def launch(command, plugin, folder):
    settings = SHARED_GPU | inspector_settings(folder) | {"NCCL_PROF_DIR": str(folder)}
    env = {**os.environ, **settings, "NCCL_PROFILER_PLUGIN": str(plugin)}
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, timeout=60, check=True)
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith(b"{")]


def test_overhead(request, tmp_path, do_nothing, peer, tell):
    if not (nccl := request.config.getoption("--nccl")):
        pytest.skip("name a library with --nccl")
    program = tmp_path / "allreduce_latency"
    subprocess.run(
        ["nvcc", "-O2", "-arch=native", HERE / "allreduce_latency.cu", "-o", program], check=True
    )
    plugins = {"none": "none", "do-nothing": do_nothing, "nccl-prof": nccl_prof.plugin_path()}
    plugins |= {"peer": peer.absolute()} if peer else {}

    samples = defaultdict(list)
    for _ in range(LAUNCHES):
        for name, plugin in plugins.items():
            for row in launch(
                [program, nccl.absolute(), *map(str, SIZES)], plugin, tmp_path / name
            ):
                for measure in ("gpu_us", "enqueue_us"):
                    samples[measure, row["bytes"], name].append(row[measure])

    low = {key: np.percentile(values, 25) for key, values in samples.items()}
    lines = ["measure, bytes, plugin: min, lower quartile, median, max; against none, do-nothing"]
    for key in sorted(samples):
        spread = " ".join(f"{us:8.2f}" for us in np.percentile(samples[key], [0, 25, 50, 100]))
        against = " ".join(
            f"{low[key] / low[key[0], key[1], base] - 1:+7.1%}" for base in list(plugins)[:2]
        )
        lines.append(f"{key[0]:<11}{key[1]:>9} {key[2]:<11}{spread}  {against}")
    tell("\n".join(lines))
    assert nccl_prof.open(tmp_path / "nccl-prof").query("FROM losses") == []
    assert not peer or any((tmp_path / "peer").iterdir()), "the peer recorded nothing"
    for size in SIZES:
        assert low["gpu_us", size, "nccl-prof"] <= 1.02 * low["gpu_us", size, "do-nothing"]
