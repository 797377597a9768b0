"""Works out latency, metrics and comparisons.

Each analysis is an accumulator. An *accumulator* reads the trace in *windows*, which hold all
ranks' operations for a stretch of the job: `summarise` reduces one window, and `add` takes in the
result. nccl_prof/pipeline/accumulator.py defines the protocol.
"""
