"""Finds hangs, and the ranks that cause them.

Start with `hangs.examine`. It finds how far each rank has got (`standings`) and whether its process
is alive (`lives`). From those it builds the graph of who waits for whom (`wait_graph`). Then
`wrong_calls`, `failures`, `stalls` and `deadlocks` look for root causes, and `wording` turns those
into findings.

The input is one of these:

- A *trace*, which our plugin wrote. Each process also writes a *heartbeat* to it every second.
- A *tape*, which is a recording of NCCL's calls to the plugin, and has been replayed into a trace.
  It has no heartbeats, and ends with its last call.
- *Dumps* of PyTorch's flight recorder. They list calls, but not how long any has waited.

These terms are used throughout:

- A *worker* is one rank of the job, identified by its index in the trace. Users see its *world
  rank* instead. A *member* is one worker in one communicator.
- A *message* is a send or a receive.
- A *meeting* is a collective, or a send and its receive, in which some worker is waiting.
- A *root* is a root cause of a hang. Only `Call.root` means the root rank of a collective.
- `run` is the command `nccl-prof run`, which starts a job and records its exits and stacks.
"""
