"""Defines the tables that users see, as SQL views of the columns that the reader stores.

docs/reference/tables.md describes each column. Tables whose names begin with `raw_` are private.

A *worker* is one rank of the job, and a *member* is one worker in one communicator. A *shape* holds
what many operations have in common, such as their function and data type.

The stored columns have `UNKNOWN` in place of NULL, which the macro `known` converts, and numbers in
place of names. `timing`, `suspicion` and an operation's `state` hold the enums of those names in
`reader.tables`. `pattern` holds a `pipeline.matching.Pattern`. The `state` of a transfer or of the
proxy is the value that NCCL reported.
"""

import numpy as np

from nccl_prof.reader.columns import UNKNOWN


def _of(dtype: type, *names: str) -> dict[str, type]:
    return dict.fromkeys(names, dtype)


# These are the large tables, as NumPy columns. Each is registered as raw_NAME.
ARRAYS: dict[str, dict[str, type]] = {
    "ops": {
        **_of(np.int32, "op", "member", "shape", "peer", "position", "collective"),
        **_of(np.int64, "seq", "bytes", "number", "step"),
        **_of(np.int64, "call_ns", "start_ns", "duration_ns", "waiting_ns"),
        **_of(np.int16, "n_channels", "n_channels_left_out"),
        **_of(np.uint8, "timing", "state", "enqueued", "pattern"),
    },
    "steps": {
        **_of(np.int32, "worker", "calls"),
        **_of(
            np.int64, "step", "start_ns", "end_ns", "own_ns", "waiting_ns", "transfer_ns", "bytes"
        ),
    },
    "user_tags": {"op": np.int32, "user_tag": np.uint64},
    "channels": {
        **_of(np.int32, "op"),
        **_of(np.int64, "start_ns", "duration_ns"),
        **_of(np.uint8, "channel", "timing", "suspicion"),
    },
    "transfers": {
        **_of(np.int64, "transfer", "op", "worker", "comm", "channel", "peer", "is_send"),
        **_of(np.int64, "bytes", "steps", "steps_done", "state", "start_ns", "end_ns"),
        **_of(np.int64, "gpu_wait_ns", "peer_wait_ns", "net_wait_ns", "flush_wait_ns"),
    },
    "net_requests": {
        **_of(np.int64, "transfer", "kind", "device", "endpoint", "opcode"),
        **_of(np.int64, "requests", "bytes", "busy_ns"),
    },
    "phases": _of(np.int64, "op", "channel", "phase", "text", "start_ns", "duration_ns"),
    "launches": _of(np.int64, "worker", "comm", "stream", "start_ns", "end_ns"),
    "proxy_states": _of(np.int64, "worker", "comm", "at_ns", "state", "appended"),
    "gpu_metrics": {
        "worker": np.int32,
        **_of(np.int64, "text", "start_ns"),
        "duration_ns": np.uint32,
        "value": np.float32,
    },
    "pc_samples": {
        "worker": np.int32,
        **_of(np.int64, "text", "reason", "at_ns"),
        **_of(np.uint32, "address", "count"),
        "is_nccl": np.uint8,
    },
}

# These are the small tables, with their columns' SQL types.
ROWS = {
    "runs": "run INT, is_open BOOL, started_unix_ns BIGINT, duration_ns BIGINT, n_processes INT, "
    "run_id TEXT, job_id TEXT, attempt INT",
    "processes": "process INT, host TEXT, pid INT, source TEXT, nccl_version TEXT, "
    "plugin_version TEXT, sample BIGINT, min_bytes BIGINT, started_ns BIGINT, from_ns BIGINT, "
    "last_seen_ns BIGINT, exited BOOL, cut_short BOOL, damaged_bytes BIGINT, gaps BIGINT, "
    "warnings TEXT, started_unix_ns BIGINT, last_seen_unix_ns BIGINT",
    "workers": "worker INT, host TEXT, pid INT, device INT, world_rank BIGINT, "
    "clock_error_ns BIGINT, process INT, gpu_uuid TEXT, gpu_name TEXT, gpu_bus TEXT, "
    "launcher_rank INT, job_id TEXT, attempt INT, nccl_version TEXT, clock_tick_ns DOUBLE, "
    "clock_drift_ppm DOUBLE, is_aligned BOOL",
    "comms": "comm INT, name TEXT, n_ranks BIGINT, n_nodes INT, nccl_id TEXT",
    "members": "member INT, comm INT, rank INT, worker INT, abi INT, has_channels BOOL, "
    "has_network BOOL, started_ns BIGINT, closed_ns BIGINT",
    "progress": "worker INT, comm INT, rank INT, mark TEXT, number BIGINT, func TEXT, seq BIGINT, "
    "peer INT, bytes BIGINT, call_ns BIGINT, channels_started INT, channels_ended INT",
    "losses": "worker INT, reason TEXT, count BIGINT, channels BIGINT, other_records BIGINT",
    "unread_files": "path TEXT, reason TEXT",
    "raw_shapes": "shape INT, func TEXT, dtype TEXT, algo TEXT, proto TEXT, variant TEXT, "
    "stream BIGINT, region TEXT, is_p2p BOOL, has_root BOOL, is_replay BOOL, is_copy_engine BOOL",
    "raw_texts": "text BIGINT, value TEXT",
    "raw_families": "name TEXT, family TEXT",
}

# `raw_parts` has a row for each rank's part in a collective. That is one operation, except in an
# all-to-all, a gather or a scatter, where all of the rank's sends and receives make one row.
# `raw_late_ops` adds how long after the collective's first rank each operation started.
VIEWS = f"""
CREATE MACRO known(x) AS nullif(x, {UNKNOWN});
CREATE MACRO timing_name(x) AS
    CASE x WHEN 1 THEN 'gpu' WHEN 2 THEN 'host' WHEN 3 THEN 'suspect' WHEN 4 THEN 'repaired'
        ELSE 'none' END;
CREATE MACRO suspicion_name(x) AS
    CASE x WHEN 1 THEN 'shift' WHEN 4 THEN 'shift' WHEN 2 THEN 'overrun' WHEN 3 THEN 'invalid' END;
CREATE MACRO collective_name(pattern, func) AS CASE pattern WHEN 0 THEN func WHEN 1 THEN 'SendRecv'
    WHEN 2 THEN 'AlltoAll' WHEN 3 THEN 'Gather' ELSE 'Scatter' END;

CREATE VIEW ops AS SELECT
    op, worker, comm, rank, func, known(seq) AS seq,
    CASE WHEN is_p2p AND peer >= 0 THEN peer END AS peer,
    known(bytes) AS bytes, dtype, algo, proto,
    known(o.call_ns) AS call_ns,
    known(o.start_ns) AS start_ns,
    known(o.start_ns) + known(o.duration_ns) AS end_ns,
    known(o.duration_ns) AS duration_ns,
    timing_name(timing) AS timing,
    CASE state WHEN 1 THEN 'done' WHEN 2 THEN 'running' WHEN 3 THEN 'queued'
        WHEN 4 THEN 'aborted' ELSE 'unknown' END AS state,
    CASE WHEN has_root AND peer >= 0 THEN peer END AS root,
    n_channels, n_channels_left_out,
    CASE WHEN enqueued = 1 THEN number END AS number,
    CASE WHEN enqueued = 1 THEN number - position END AS kernel,
    stream, is_replay, is_copy_engine, variant, user_tag, collective,
    known(waiting_ns) AS waiting_ns, known(o.duration_ns) - known(waiting_ns) AS transfer_ns,
    known(step) AS step, region
FROM raw_ops o JOIN members USING (member) JOIN raw_shapes USING (shape)
    LEFT JOIN raw_user_tags USING (op);

CREATE VIEW ops_wide AS SELECT world_rank, host, name AS comm_name, family, ops.*
FROM ops JOIN workers USING (worker)
    JOIN (FROM comms LEFT JOIN raw_families USING (name)) USING (comm);

CREATE VIEW steps AS SELECT
    step, worker, world_rank, start_ns, end_ns, end_ns - start_ns AS duration_ns,
    own_ns, waiting_ns, transfer_ns, calls, bytes
FROM raw_steps JOIN workers USING (worker);

CREATE VIEW channels AS SELECT
    op, channel::SMALLINT AS channel,
    known(c.start_ns) AS start_ns,
    known(c.start_ns) + known(c.duration_ns) AS end_ns,
    known(c.duration_ns) AS duration_ns,
    timing_name(timing) AS timing,
    suspicion_name(suspicion) AS suspicion
FROM raw_channels c;

CREATE VIEW transfers AS SELECT
    known(op) AS op, channel, peer, is_send = 1 AS is_send, known(bytes) AS bytes,
    known(gpu_wait_ns) AS gpu_wait_ns, known(peer_wait_ns) AS peer_wait_ns,
    known(net_wait_ns) AS net_wait_ns, known(flush_wait_ns) AS flush_wait_ns,
    known(t.start_ns) AS start_ns, known(t.end_ns) AS end_ns,
    known(t.end_ns) - known(t.start_ns) AS duration_ns,
    steps, known(steps_done) AS steps_done,
    CASE WHEN state IN (8, 12) THEN 'gpu' WHEN state = 20 THEN 'peer'
        WHEN state IN (9, 10) THEN 'net' WHEN state = 11 THEN 'flush' END AS waiting_for,
    transfer, worker, known(comm) AS comm
FROM raw_transfers t;

CREATE VIEW net_requests AS SELECT
    transfer, CASE kind WHEN 1 THEN 'infiniband' WHEN 2 THEN 'socket' END AS network,
    nullif(device, -1) AS device, endpoint, opcode, requests, bytes, busy_ns
FROM raw_net_requests;

CREATE VIEW phases AS SELECT
    op, p.channel, phase, value AS name,
    known(p.start_ns) AS start_ns, known(p.start_ns) + known(p.duration_ns) AS end_ns,
    known(p.duration_ns) AS duration_ns,
    CASE WHEN c.timing = 'suspect' THEN 'suspect'
        WHEN p.duration_ns = {UNKNOWN} THEN 'none' ELSE 'gpu' END AS timing
FROM raw_phases p JOIN channels c USING (op, channel) LEFT JOIN raw_texts USING (text);

CREATE VIEW launches AS SELECT
    worker, known(comm) AS comm, stream, known(start_ns) AS start_ns, known(end_ns) AS end_ns
FROM raw_launches;

CREATE VIEW proxy_states AS SELECT
    worker, known(comm) AS comm, known(at_ns) AS at_ns,
    CASE state WHEN 13 THEN 'idle' WHEN 14 THEN 'active' WHEN 15 THEN 'sleep' WHEN 16 THEN 'wake'
        WHEN 17 THEN 'append' WHEN 18 THEN 'append_end' END AS state,
    known(appended) AS appended
FROM raw_proxy_states;

CREATE VIEW gpu_metrics AS SELECT
    worker, t.value AS metric, start_ns, start_ns + duration_ns AS end_ns, m.value::DOUBLE AS value
FROM raw_gpu_metrics m JOIN raw_texts t USING (text);

CREATE VIEW pc_samples AS SELECT
    worker, at_ns, nullif(f.value, '') AS function,
    CASE WHEN r.value <> '' THEN address::BIGINT END AS address, nullif(r.value, '') AS reason,
    count::BIGINT AS count, CASE WHEN r.value <> '' THEN is_nccl = 1 END AS is_nccl
FROM raw_pc_samples p JOIN raw_texts f USING (text) JOIN raw_texts r ON r.text = p.reason;

CREATE VIEW raw_parts AS SELECT
    collective, worker, comm, rank, op, collective_name(pattern, func) AS func, pattern,
    known(seq) AS seq, is_replay, known(bytes) AS bytes,
    coalesce(known(o.call_ns), known(o.start_ns)) AS call_ns, known(o.start_ns) AS start_ns,
    known(o.start_ns) + known(o.duration_ns) AS end_ns
FROM raw_ops o JOIN members USING (member) JOIN raw_shapes USING (shape)
WHERE NOT is_copy_engine AND pattern <= 1
UNION ALL SELECT
    collective, worker, any_value(comm) AS comm, any_value(rank) AS rank,
    coalesce(min(op) FILTER (o.duration_ns >= 0), min(op)) AS op,
    any_value(collective_name(pattern, func)) AS func,
    any_value(pattern) AS pattern, min(known(seq)) AS seq, bool_or(is_replay) AS is_replay,
    greatest(sum(known(bytes)) FILTER (func = 'Recv'),
        sum(known(bytes)) FILTER (func IS DISTINCT FROM 'Recv'))::BIGINT AS bytes,
    min(known(o.call_ns)) AS call_ns, min(known(o.start_ns)) AS start_ns,
    CASE WHEN count(*) FILTER (state IN (2, 3, 4)) = 0
        THEN max(known(o.start_ns) + known(o.duration_ns)) END AS end_ns
FROM raw_ops o JOIN members USING (member) JOIN raw_shapes USING (shape)
WHERE pattern > 1 GROUP BY collective, worker;

CREATE VIEW collectives AS SELECT
    any_value(comm) AS comm, any_value(func) AS func, min(seq) AS seq, max(bytes) AS bytes,
    count(DISTINCT worker) AS n_ranks_seen, min(start_ns) AS start_ns, max(end_ns) AS end_ns,
    max(start_ns) - min(start_ns) AS arrival_spread_ns,
    arg_max(rank, start_ns::HUGEINT * {2**31} + rank) AS last_rank,
    max(end_ns - start_ns) - min(end_ns - start_ns) AS waiting_ns,
    min(end_ns - start_ns) AS transfer_ns, collective
FROM raw_parts GROUP BY collective;

-- A send's receiver may rightly have come long before.
CREATE VIEW raw_late_ops AS SELECT ops.*,
    CASE WHEN pattern <> 1 AND waiting_ns IS NOT NULL
        THEN start_ns - min(start_ns) OVER (PARTITION BY collective) END AS lateness_ns
FROM ops JOIN (SELECT op, pattern FROM raw_ops) USING (op);

-- The job has gone on without these closed communicators, so nothing in them is a hang any more.
CREATE VIEW raw_abandoned_members AS SELECT worker, comm
FROM members JOIN (
    SELECT worker, max(call_ns) AS call_ns FROM raw_ops JOIN members USING (member)
    WHERE state = 1 GROUP BY worker
) USING (worker) WHERE call_ns > closed_ns;

CREATE VIEW peer_bytes AS SELECT
    collective, comm, CASE func WHEN 'Send' THEN rank ELSE peer END AS sender,
    CASE func WHEN 'Send' THEN peer ELSE rank END AS receiver, max(bytes) AS bytes
FROM ops WHERE peer IS NOT NULL GROUP BY ALL;
"""
