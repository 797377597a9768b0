"""Sets how large a simulation may be. docs/reference/workloads.md lists the main limits."""

MAX_RANKS = 65_536
MAX_GPUS_PER_NODE = 1024
# A member is one rank of one communicator. The plugin has room for 2^18 of them in one process.
MAX_MEMBERS = 262_000
# A job that runs under no plugin, and so writes no trace, may be larger.
MAX_RANKS_WITHOUT_TRACE = 262_144
MAX_MEMBERS_WITHOUT_TRACE = 6 * MAX_RANKS_WITHOUT_TRACE
MAX_STEPS = 10_000_000
MAX_BYTES = 1 << 40
MAX_TIME_NS = 86_400 * 10**9  # One day.
# Ten years. Added to today's date, this still fits easily in 64 bits of nanoseconds.
MAX_RUN_NS = 3650 * MAX_TIME_NS
MAX_CHANNELS = 64
MAX_STREAMS = 64
MAX_FAULTS = 100
MAX_SLOWDOWN_FACTOR = 1000
MAX_OVERSUBSCRIPTION = 1000
MAX_SEED = 2**63 - 1  # The largest integer in TOML.
MAX_JITTER = 100  # Jitter scales the noise. A healthy job has 1.
MAX_RUN_AHEAD = 100  # The steps by which a host may be ahead of its GPU.
MAX_CLOCK_DRIFT_PPM = 1000
# How deeply steps may be nested with `do`, `graph` and `group`.
MAX_DEPTH = 6
# An item is one entry of a step, such as a call or some compute. The items are counted with every
# `repeat` written out.
MAX_ITEMS_IN_STEP = 100_000
# The calls are summed over all ranks. A step is held in memory, at about 400 bytes for each call.
MAX_CALLS_IN_STEP = 8_000_000
MAX_CALLS_IN_STEP_WITHOUT_TRACE = 10_000_000
# This many calls take about an hour to simulate, and make 50 GB of trace.
MAX_CALLS = 1_000_000_000
MAX_LAYERS = 10_000
MAX_STAGES = 512  # Of a pipeline.
# This bounds each of a model's other sizes, such as its vocabulary or its batch.
MAX_MODEL_DIMENSION = 100_000_000

# A live run moves real data in real time. It is kept small, because every rank builds the whole
# job's step, and ranks that are threads share one interpreter.
MAX_LIVE_RANKS = 1024
MAX_LIVE_THREADS = 64
# MPI counts a message's bytes in an int.
MAX_LIVE_BYTES = 1 << 30
