"""A stand-in for NCCL. It reaches a plugin only through the profiler ABI."""
