"""Models for jobs with a thread per rank. Each function enqueues one step of one rank.

`rank` is a `thread_job.Rank`. Compute is given in milliseconds, and messages in bytes.
"""

import random
import time

KB, MB = 1 << 10, 1 << 20


def tensor_parallel(rank, step):
    """Run five Megatron-style layers, then reduce the gradients and their norm."""
    for scale in (1, 2):  # The backward pass takes twice as long as the forward pass.
        for _ in range(5):
            for block_ms in (0.45, 0.7):
                rank.compute(scale * block_ms)
                rank.tp.all_reduce(2 * MB)
    rank.dp.all_reduce(12 * MB)
    rank.compute(0.3)
    rank.world.all_reduce(4)
    rank.compute(0.8)


def pipeline(rank, step):
    """Run Megatron's 1F1B schedule, with two micro-batches for each stage."""
    pp, n_micro_batches = rank.pp, 2 * rank.pp.size
    before = [pp.rank - 1] if pp.rank > 0 else []
    after = [pp.rank + 1] if pp.rank < pp.size - 1 else []

    def run_layers(ms):
        for _ in range(2):
            rank.compute(ms / 2 * rank.tp.size)
            rank.tp.all_reduce(MB)

    def exchange(to=(), source=()):
        pp.send_recv(dict.fromkeys(to, MB), dict.fromkeys(source, MB))

    n_ahead = pp.size - pp.rank - 1
    for _ in range(n_ahead):
        exchange(source=before)
        run_layers(0.8)
        exchange(to=after)
    exchange(source=before)
    for n_left in reversed(range(n_micro_batches - n_ahead)):
        run_layers(0.8)
        exchange(to=after, source=after)
        run_layers(1.6)
        exchange(to=before, source=before if n_left else ())
    for _ in range(n_ahead):
        exchange(source=after)
        run_layers(1.6)
        exchange(to=before)
    rank.dp.all_reduce(8 * MB)
    rank.world.all_reduce(4)
    rank.compute(0.6)


def fully_sharded(rank, step):
    """Gather each layer's weights on a second stream, while the layer before it computes.

    With tensor parallelism, each layer also has two reductions of its own on the main stream.
    """
    n_layers, side = 6, rank.side_stream
    for is_backward in (False, True):
        side.wait_event(rank.stream.record())
        rank.dp.all_gather(8 * MB, side)
        gathered = side.record()
        for layer in range(n_layers):
            rank.stream.wait_event(gathered)
            if layer < n_layers - 1:
                side.wait_event(rank.stream.record())
                rank.dp.all_gather(8 * MB, side)
                gathered = side.record()
            for _ in range(2):
                rank.compute(1.2 if is_backward else 0.6)
                rank.tp.all_reduce(MB)
            if is_backward:
                side.wait_event(rank.stream.record())
                rank.dp.reduce_scatter(8 * MB, side)
    rank.stream.wait_event(side.record())
    rank.world.all_reduce(4)
    rank.compute(0.7)


def log_and_evaluate(rank, step, log_every, evaluate_every):
    """Reduce the loss every few steps, and run an evaluation phase more rarely."""
    if (step + 1) % log_every == 0:
        rank.world.all_reduce(16)
    if (step + 1) % evaluate_every == 0:
        for _ in range(12):
            rank.compute(2.2)
            rank.world.all_gather(96 * KB)
        rank.world.all_reduce(64)


def gradient_accumulation(rank, step):
    """Compute four micro-batches with no communication, then reduce their gradients."""
    for _ in range(4):
        rank.compute(1.5)
        rank.compute(3.0)
    for n_bytes in (3 * MB, 12 * MB, 12 * MB, 6 * MB):
        rank.world.all_reduce(n_bytes)
    rank.compute(1.0)
    log_and_evaluate(rank, step, log_every=10, evaluate_every=60)


def bucketed_data_parallel(rank, step):
    """Reduce each bucket of gradients on a second stream, while the backward pass goes on."""
    rank.world.broadcast(24 * KB)
    rank.compute(5.5)
    for bucket_mb in (1, 9, 9, 10, 9, 11, 4):
        rank.compute(1.7)
        rank.side_stream.wait_event(rank.stream.record())
        rank.world.all_reduce(bucket_mb * MB, rank.side_stream)
    rank.stream.wait_event(rank.side_stream.record())
    rank.compute(0.9)
    log_and_evaluate(rank, step, log_every=25, evaluate_every=400)


def mixture_of_experts(rank, step):
    """Dispatch tokens to the experts and combine them again, with two all-to-alls a layer."""
    world = rank.world
    peers = range(world.size)
    routing = random.Random(f"routing {step}")
    for scale in (1, 2):
        for _ in range(3):
            sizes = [routing.randrange(192, 320) * KB for _ in peers]
            rank.compute(scale * 1.1)
            world.send_recv(dict(enumerate(sizes)), dict.fromkeys(peers, sizes[world.rank]))
            rank.compute(scale * 1.0)
            world.send_recv(dict.fromkeys(peers, sizes[world.rank]), dict(enumerate(sizes)))
    world.all_reduce(10 * MB)
    rank.compute(0.8)


def sequence_parallel(rank, step):
    """Run a batch whose length, the same on every rank, sets the sizes and the compute."""
    n_tokens = 64 * random.Random(f"length {step}").randrange(20, 45)
    for scale in (1, 2):
        for _ in range(4):
            rank.tp.all_gather(n_tokens * KB)
            rank.compute(scale * 1.4 * n_tokens / 2048)
            rank.tp.reduce_scatter(n_tokens * KB)
            rank.compute(scale * 0.1)
    rank.dp.reduce_scatter(12 * MB)
    rank.compute(0.6)
    rank.dp.all_gather(12 * MB)


def server(rank, request):
    """Wait for a request, process its prompt, and generate a random number of tokens."""
    draws = random.Random(f"request {request}")
    time.sleep(draws.expovariate(1 / 0.02))
    rank.world.broadcast(256)
    prompt_tokens = draws.randrange(30, 1500)
    for n_tokens in [prompt_tokens] + [1] * draws.randrange(1, 22):
        for _ in range(4):
            rank.compute(0.8 + n_tokens / 500)
            rank.world.all_reduce(n_tokens * 4 * KB)
        rank.world.all_gather(128 * KB)
        rank.stream.synchronize()  # The host samples the next token.


def tensor_parallel_with_buckets(rank, step):
    """Run tensor-parallel layers, and reduce each one's gradients beside the next one's."""
    for is_backward in (False, True):
        for _ in range(4):
            for block_ms in (0.8, 1.2):
                rank.compute(2 * block_ms if is_backward else block_ms)
                rank.tp.all_reduce(2 * MB)
            if is_backward:
                rank.side_stream.wait_event(rank.stream.record())
                rank.dp.all_reduce(16 * MB, rank.side_stream)
    rank.stream.wait_event(rank.side_stream.record())
    rank.world.all_reduce(4)
    rank.compute(0.9)


def all_forward_then_backward(rank, step):
    """Run the GPipe schedule with four micro-batches."""
    pp = rank.pp
    before = {pp.rank - 1: MB} if pp.rank > 0 else {}
    after = {pp.rank + 1: MB} if pp.rank < pp.size - 1 else {}
    for source, target, ms in ((before, after, 1.1), (after, before, 2.2)):
        for _ in range(4):
            pp.send_recv({}, source)
            rank.compute(ms)
            pp.send_recv(target, {})
    rank.dp.all_reduce(6 * MB)
    rank.compute(0.5)
