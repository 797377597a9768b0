"""Runs kernels on CPUs and GPUs. docs/reference/devices.md describes the public names."""

from nccl_sim.devices.arguments import Buffer, Image, Kernel, Pipe
from nccl_sim.devices.discovery import find_devices
from nccl_sim.devices.task import Task

__all__ = ["Buffer", "Image", "Kernel", "Pipe", "Task", "find_devices"]
