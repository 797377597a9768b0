"""What the callbacks for one AllReduce cost NCCL's threads.

pytest benchmarks/test_callbacks.py --peer /path/to/libnccl-profiler-inspector.so
"""

import itertools
import time

import pytest

import nccl_prof
from nccl_sim._host import Plugin
from peers import inspector_settings, load_cuda_stand_ins

ABI = 5
CHANNELS = (1, 8, 32)
OPS_PER_ROUND = 1000
ROUNDS = 100
# A shared machine slows whole seconds at a time, so the plugins take turns, and the best round
# counts.
TURNS = 5
# Lets every plugin's writer catch up, so that none looks cheap by dropping records.
PAUSE_SECONDS = 0.005

best_ns = {}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("callbacks")


@pytest.fixture(scope="module")
def plugins(folder, do_nothing, peer):
    paths = {"do-nothing": do_nothing, "nccl-prof": nccl_prof.plugin_path()}
    if peer:
        load_cuda_stand_ins(folder)
        paths["peer"] = peer.absolute()
    settings = inspector_settings(folder / "peer") | {"NCCL_PROF_DIR": str(folder / "ours")}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(name, value)
        yield {name: Plugin(str(path), ABI) for name, path in paths.items()}


@pytest.mark.parametrize("name", ["do-nothing", "nccl-prof", "peer"])
@pytest.mark.parametrize("channels", CHANNELS)
@pytest.mark.parametrize("turn", range(TURNS))
def test_cost(benchmark, plugins, name, channels, turn):
    if name not in plugins:
        pytest.skip("name a plugin with --peer")
    plugin = plugins[name]
    context = plugin.init(100 * turn + channels, None, 1, 2, 0)
    assert context, "the plugin refused to start"
    seqs = itertools.count(0, OPS_PER_ROUND)
    benchmark.group = f"{OPS_PER_ROUND} operations of {channels} channels"
    benchmark.pedantic(
        lambda: plugin.drive(context, OPS_PER_ROUND, channels, first_seq=next(seqs)),
        setup=lambda: time.sleep(PAUSE_SECONDS),
        rounds=ROUNDS,
        warmup_rounds=20,
    )
    plugin.finalize(context)
    cost_ns = benchmark.stats["min"] * 1e9 / OPS_PER_ROUND
    best_ns[name, channels] = min(cost_ns, best_ns.get((name, channels), cost_ns))


@pytest.mark.parametrize("channels", CHANNELS)
def test_targets(folder, channels, tell):
    floor, ours, peer = (best_ns.get((n, channels)) for n in ("do-nothing", "nccl-prof", "peer"))
    line = (
        f"{channels} channels: do-nothing {floor:.0f} ns, ours {ours:.0f} ns ({ours / floor:.2f}x)"
    )
    below_peer = peer and (peer - floor) / (ours - floor)
    tell(line + (f", peer {peer:.0f} ns ({below_peer:.1f}x ours, above the floor)" if peer else ""))
    assert nccl_prof.open(folder / "ours").query("FROM losses") == []
    assert ours <= 2.5 * floor
    assert not peer or below_peer >= 15
