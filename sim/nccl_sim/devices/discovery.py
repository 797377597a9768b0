"""Finds devices by name."""

from nccl_base.errors import Error
from nccl_sim import config
from nccl_sim.devices.cpu import CpuDevice
from nccl_sim.devices.cuda import cuda_devices
from nccl_sim.devices.device import Device
from nccl_sim.devices.opencl import opencl_devices

_KINDS = ("cpu", "cuda", "opencl")
_MAX_THREADS = 1024


def _cpu(n_threads: str) -> Device:
    if n_threads and not (n_threads.isdecimal() and 1 <= int(n_threads) <= _MAX_THREADS):
        raise Error(f"cpu:{n_threads} is not a device. Give from 1 to {_MAX_THREADS} threads.")
    return CpuDevice(int(n_threads) if n_threads else None)


def find_devices(name: str = "cpu") -> list[Device]:
    """Return the devices that match a name, GPUs first.

    Names look like "cuda", "cuda:1", "opencl:cpu", "opencl:nvidia" or "cpu:4".

    A `Device` is a queue of tasks on one processor. Each call makes new ones, so two calls with the
    same name give two independent queues on the same hardware.
    """
    kind, _, choice = config.text(name).strip().lower().partition(":")
    if kind not in _KINDS:
        raise Error(f"{config.shown(name)} is not a device. {config.suggestion(kind, _KINDS)}")
    if kind == "cpu":
        return [_cpu(choice)]
    available = cuda_devices() if kind == "cuda" else opencl_devices()
    if choice.isdecimal():
        chosen = [device for index, device in enumerate(available) if index == int(choice)]
    elif choice in ("cpu", "gpu"):
        chosen = [device for device in available if device.is_gpu == (choice == "gpu")]
    else:
        chosen = [device for device in available if choice in device.name.lower()]
    if not chosen:
        listed = "; ".join(
            f"{kind}:{index} is {device.name}" for index, device in enumerate(available)
        )
        raise Error(f"there is no device {name}. Here {listed or 'there is none'}.")
    return chosen
