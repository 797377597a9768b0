"""The plugin keeps each release of NCCL from hanging. See docs/reference/safety.md."""

import pytest

import nccl_prof
from nccl_sim import Step
from programs import compile_cc, job, plugin_warnings
from simulated import workload

GET_SETTING = """
import ctypes
getenv = ctypes.CDLL(None).getenv
getenv.restype = ctypes.c_char_p
"""


@pytest.mark.parametrize(("abi", "setting"), [(5, None), (6, b"0"), (7, None)])
def test_broadcasts_are_unfused_only_on_the_releases_that_fuse_them(tmp_path, abi, setting):
    source = f"Plugin(PLUGIN, {abi}).init(1, None, 1, 2, 0); "
    done = job(GET_SETTING + source + "print(getenv(b'NCCL_ALLGATHERV_ENABLE'))", tmp_path)
    assert done.stdout == f"{setting}\n"


def test_a_rank_without_channels_unfuses_broadcasts_like_the_others(tmp_path):
    source = "Plugin(PLUGIN, 6).init(1, None, 1, 2, 0); print(getenv(b'NCCL_ALLGATHERV_ENABLE'))"
    assert job(GET_SETTING + source, tmp_path, events="-channels").stdout == "b'0'\n"


def test_a_plugin_for_nccls_settings_gets_a_warning(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_ENV_PLUGIN", "site")
    done = job("Plugin(PLUGIN, 6).init(1, None, 1, 2, 0)", tmp_path, events="channels")
    (warning,) = plugin_warnings(done)
    assert "must pass on NCCL_ALLGATHERV_ENABLE=0" in warning


def broadcasts(*roots):
    return Step(group=[Step(op="Broadcast", bytes=4096, root=root) for root in roots])


def exchanges(*sizes):
    return Step(
        group=[Step(op="SendRecv", bytes=size, shift=shift) for shift, size in enumerate(sizes, 1)]
    )


ALL_REDUCE = Step(op="AllReduce", bytes=4096)


@pytest.fixture
def warnings_of(tmp_path, capfd):
    def simulate(nccl, *steps, **options):
        nccl_prof.simulate(workload(*steps), tmp_path, nccl=nccl, **options)
        return [line for line in capfd.readouterr().err.splitlines() if "warning" in line]

    return simulate


@pytest.mark.parametrize(
    ("nccl", "step", "words"),
    [
        ("2.30.7", broadcasts(0, 1), "they are not fused"),
        ("2.26.2", ALL_REDUCE, "kernel channels are off"),
        ("2.31.2", ALL_REDUCE, "4 to 13%"),
        ("2.27.7", exchanges(64, 1 << 20), "Proxy append mismatch"),
        ("2.26.5", exchanges(64, 1 << 20), "Proxy append mismatch"),
    ],
)
@pytest.mark.quick(1)
def test_a_hazard_is_warned_of_once(warnings_of, nccl, step, words):
    (warning,) = warnings_of(nccl, step)
    assert words in warning


@pytest.mark.parametrize(
    ("nccl", "steps"),
    [
        ("2.30.7", [broadcasts(0), broadcasts(1), broadcasts(1, 1)]),
        ("2.27.7", [exchanges(64, 64), exchanges(1 << 20), Step(op="AllToAll", bytes=4096)]),
        ("2.28.9", [broadcasts(0, 1), exchanges(64, 1 << 20)]),
        ("2.32.7", [broadcasts(0, 1), exchanges(64, 1 << 20)]),
    ],
)
@pytest.mark.quick(1)
def test_a_job_that_gives_up_nothing_gets_no_warning(warnings_of, nccl, steps):
    assert warnings_of(nccl, *steps) == []


def test_a_job_without_channels_gets_no_warning_about_them(warnings_of):
    assert warnings_of("2.31.2", ALL_REDUCE, events="-channels") == []


# This plays NCCL 2.28 on the real clock. It calls startEvent through ctypes, which lets other
# threads run during the call.
CAPTURES = """
import ctypes, struct, threading
plugin = Plugin(PLUGIN, 5)
table = (ctypes.c_void_p * 6).in_dll(ctypes.CDLL(PLUGIN), "ncclProfiler_v5")
start_event = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)(table[2])

def capture(context):
    # The descriptor of a CollApi: type, parent, rank, func, count, dtype, root, stream, captured.
    descriptor = struct.pack("QPiPNPiP?", EVENT_TYPES["CollApi"], 0, 0, 0, 1, 0, 0, 0, True)
    start_event(context, ctypes.byref(handle := ctypes.c_void_p()), descriptor.ljust(256, b"\\0"))
    return handle.value
"""
# An eager kernel is launched behind a replay, so another thread enqueues it later. The application
# captures again meanwhile.
CAPTURE_BEHIND_AN_EAGER_KERNEL = """
context = plugin.init(1, None, 1, 2, 0)

def start(kind, **fields):
    event = Event()
    event.type, event.func, event.dtype = EVENT_TYPES[kind], "AllReduce", "ncclInt8"
    for name, value in fields.items():
        setattr(event, name, value)
    return plugin.start(context, event)

def call(captured):
    plugin.stop(handle := capture(context) if captured else start("CollApi"))
    if plugin.mask & EVENT_TYPES["KernelLaunch"]:
        plugin.stop(start("KernelLaunch"))
    return handle

def enqueue(call):
    group = start("Group")
    plugin.stop(start("Coll", parent=call, group=group))
    order.append("enqueued")
    plugin.stop(group)

order = []
captured = call(captured=True)
eager = call(captured=False)
callback = threading.Timer(0.3, lambda: (enqueue(captured), time.sleep(0.1), enqueue(eager)))
callback.start()
call(captured=True)
order.append("captured")
callback.join()
print(*order)
"""


def test_a_capture_waits_until_earlier_eager_kernels_are_enqueued(tmp_path):
    done = job(CAPTURES + CAPTURE_BEHIND_AN_EAGER_KERNEL, tmp_path, events="channels")
    assert (done.stdout, done.stderr) == ("enqueued enqueued captured\n", "")


ONE_GPU = """
extern "C" int cuCtxGetDevice(int* device) { return *device = 0; }
extern "C" int cuDeviceGetUuid(char* uuid, int) { return uuid[0] = 7, 0; }
"""


@pytest.mark.parametrize(("second_comm", "n_warnings"), [(1, 1), (2, 0)])
def test_ranks_that_share_a_gpu_are_warned_when_they_capture(tmp_path, second_comm, n_warnings):
    (tmp_path / "cuda.cc").write_text(ONE_GPU)
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", tmp_path / "cuda.cc"]
    source = f"""
ctypes.CDLL({str(compile_cc(tmp_path / "libcuda.so.1", *flags))!r})
contexts = [plugin.init(1, None, 1, 2, 0), plugin.init({second_comm}, None, 1, 2, 1)]
list(map(capture, contexts))
"""
    warnings = plugin_warnings(job(CAPTURES + source, tmp_path / "trace", events="channels"))
    assert ["share a GPU" in warning for warning in warnings] == [True] * n_warnings
