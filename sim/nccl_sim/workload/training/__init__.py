"""Turns a workload's [model] into communicators and steps. See docs/reference/models.md.

`config` checks the model and its degrees of parallelism. `blocks` gives its weights and its FLOPs.
`pipeline` orders the micro-batches, and `steps` writes out the calls and the compute. `symmetry`
chooses the ranks that stand in for a job that is too large to simulate whole.
"""
