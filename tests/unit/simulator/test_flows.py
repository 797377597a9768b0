"""Compares the solver of link rates with a plain max-min solver in exact fractions."""

import random
from fractions import Fraction

import pytest

from nccl_sim._host import FlowSolver

NONE = -1


def max_min_rates(capacities, flows):
    """Raise all rates together. Each stops at its maximum, or when one of its links is full."""
    rates, rising = dict.fromkeys(flows, Fraction(0)), set(flows)

    def load(link, weighted):
        return sum(weighted(name) * flows[name]["path"].get(link, 0) for name in flows)

    while rising:
        rises = [flows[name]["max_rate"] - rates[name] for name in rising]
        for link, capacity in enumerate(capacities):
            if weight := load(link, rising.__contains__):
                rises.append((capacity - load(link, rates.get)) / weight)
        for name in rising:
            rates[name] += min(rises)
        full = {link for link, each in enumerate(capacities) if load(link, rates.get) == each}
        rising = {
            name
            for name in rising
            if rates[name] < flows[name]["max_rate"] and full.isdisjoint(flows[name]["path"])
        }
    return rates


def make_solver(capacities):
    solver = FlowSolver(len(capacities))
    for link, capacity in enumerate(capacities):
        solver.set_capacity(link, capacity)
    return solver


def random_flow(draw, n_links, max_path=4):
    links = draw.sample(range(n_links), draw.randint(0, min(max_path, n_links)))
    return {
        "path": {link: draw.randint(1, 4) for link in links},
        "bytes": draw.randint(10**6, 10**8),
        "max_rate": draw.randint(1, 60),
    }


def start(solver, flow):
    return solver.start(list(flow["path"].items()), flow["bytes"], flow["max_rate"])


def loads(solver, running, n_links):
    totals = [0.0] * n_links
    for name, flow in running.items():
        for link, weight in flow["path"].items():
            totals[link] += weight * solver.rate(name)
    return totals


@pytest.mark.parametrize("seed", range(40))
def test_rates_are_max_min_fair_and_each_flow_delivers_its_bytes(seed):
    draw = random.Random(seed)
    capacities = [draw.randint(10, 100) for _ in range(draw.randint(1, 8))]
    solver, running, sent = make_solver(capacities), {}, {}
    n_unstarted = 14
    while running or n_unstarted:
        for _ in range(min(draw.choice([0, 1, 1, 3]), n_unstarted)):
            flow = random_flow(draw, len(capacities))
            name = start(solver, flow)
            running[name], sent[name] = flow, 0
            n_unstarted -= 1
        expected, before_ns = max_min_rates(capacities, running), solver.now_ns
        ended = solver.advance(before_ns + draw.randint(1, 10**6))
        if solver.now_ns > before_ns:
            assert {name: solver.rate(name) for name in running} == pytest.approx(expected)
            for load, capacity in zip(
                loads(solver, running, len(capacities)), capacities, strict=True
            ):
                assert load <= capacity * (1 + 1e-8)
        for name in running:
            sent[name] += expected[name] * (solver.now_ns - before_ns)
        if ended != NONE:
            # Times are whole nanoseconds, in which a flow sends up to 60 bytes.
            assert float(sent[ended]) == pytest.approx(running.pop(ended)["bytes"], abs=100)


def test_with_too_many_flows_to_solve_each_change_no_link_is_overloaded_and_little_is_lost():
    draw, n_links, capacity = random.Random(0), 40, 50
    solver, running = make_solver([capacity] * n_links), {}
    for _ in range(24_000):
        flow = random_flow(draw, n_links) | {"path": {draw.randrange(n_links): 1}}
        running[start(solver, flow)] = flow
    bytes_on_link = [0] * n_links
    for flow in running.values():
        bytes_on_link[next(iter(flow["path"]))] += flow["bytes"]
    while running:
        del running[solver.advance(2**62)]
        if len(running) % 1000 == 0:
            assert max(loads(solver, running, n_links)) <= capacity * (1 + 1e-8)
    assert solver.now_ns == pytest.approx(max(bytes_on_link) / capacity, rel=0.01)
