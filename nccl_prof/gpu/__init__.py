"""Reads a GPU's hardware counters and PC samples from Python. See docs/reference/gpu.md.

A *PC sample* is the program counter of a warp at one moment, with the reason why it was stalled.
"""

from nccl_prof.gpu.counters import CounterGroup, Counters
from nccl_prof.gpu.pc_sampling import PcOption, PcSample, PcSampling
from nccl_prof.gpu.sampler import Metric, Sampler, Samples, list_metrics

__all__ = [
    "CounterGroup",
    "Counters",
    "Metric",
    "PcOption",
    "PcSample",
    "PcSampling",
    "Sampler",
    "Samples",
    "list_metrics",
]
