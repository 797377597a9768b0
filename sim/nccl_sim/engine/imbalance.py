"""Injects an imbalance, in which each rank draws its own pauses or its own work in every step.

An *action* is a row of a program: one kernel on one rank, with the host's time before it.
"""

from collections.abc import Callable

import numpy as np

from nccl_sim.engine.editing import (
    add_time,
    compute_of_fault,
    editable_copy,
    first_of_each_step,
    multiply_time,
)
from nccl_sim.engine.program import NONE, Program
from nccl_sim.model.cost import Array
from nccl_sim.workload.faults import Cause, PlannedFault


class Imbalance:
    """Adds one `imbalance` fault to each step's program. A step's draws depend on no other step."""

    def __init__(self, fault: PlannedFault, n_ranks: int, seed: list[int], example: Program):
        """Refuse the fault if it would change nothing in a job whose steps are like `example`."""
        self._fault, self._n_ranks, self._seed = fault, n_ranks, seed
        schedule = fault.schedule
        if fault.cause is Cause.PAUSES:
            # Every rank pauses with the same period, but at its own offset within that period.
            self._offsets = np.random.default_rng(seed).integers(schedule.every, size=n_ranks)
            ever_happens = any(self._is_paused(step).any() for step in schedule.steps)
        else:
            compute_of_fault(example, fault)
            self._is_active = schedule.active_steps(schedule.steps.stop, seed)
            ever_happens = bool(self._is_active.any())
        if not ever_happens:
            raise fault.never_strikes_error()

    def _draw_for_each_rank(self, step: int) -> Array:
        """Return uniform numbers from 0 to 1."""
        # NumPy ignores a 0 at the end of a seed, so step 0 would repeat the fault's own draws.
        return np.random.default_rng([*self._seed, step + 1]).random(self._n_ranks)

    def _is_paused(self, step: int) -> Array:
        """Return a boolean for each rank, which says whether it pauses in this step."""
        schedule = self._fault.schedule
        is_paused = schedule.is_due(step, self._offsets)
        if schedule.probability < 1:
            is_paused &= self._draw_for_each_rank(step) < schedule.probability
        return is_paused

    def add_to(self, program: Program, step: int) -> Program:
        """Return the program with this step's imbalance. The original is not changed."""
        if step not in self._fault.schedule.steps:
            return program
        if self._fault.cause is Cause.PAUSES:
            return self._add_pauses(program, step)
        return self._vary_work(program, step) if self._is_active[step] else program

    def _add_pauses(self, program: Program, step: int) -> Program:
        """Delay each paused rank's host before its first action."""
        rank = program.actions["rank"]
        paused_actions = np.flatnonzero(self._is_paused(step)[rank])
        if len(paused_actions) == 0:
            return program
        _, first = np.unique(rank[paused_actions], return_index=True)
        program = editable_copy(program)
        add_time(program.actions, "host_ns", paused_actions[first], self._fault.delay_ns)
        return program

    def _factors(self, step: int) -> Array:
        """Return each rank's factor on its compute in this step, uniform within 1 ± `spread`."""
        factors: Array = 1 + self._fault.spread * (2 * self._draw_for_each_rank(step) - 1)
        return factors

    def add_to_recorded_steps(self, program: Program) -> Program:
        """Return a recorded job's program with the imbalance of each of its steps."""
        fault, rank, step = self._fault, program.actions["rank"], program.actions["step"]

        def drawn(draw: Callable[[int], Array], rows: Array) -> Array:
            """Call `draw` once for each step, and return its value for each of these actions."""
            steps, position = np.unique(step[rows], return_inverse=True)
            values: Array = np.array([draw(each) for each in steps.tolist()])[position, rank[rows]]
            return values

        program = editable_copy(program)
        if fault.cause is Cause.PAUSES:
            rows = first_of_each_step(program, np.flatnonzero(step != NONE))
            add_time(program.actions, "host_ns", rows[drawn(self._is_paused, rows)], fault.delay_ns)
        else:
            rows = compute_of_fault(program, fault)
            multiply_time(program.actions, "gpu_ns", rows, drawn(self._factors, rows))
        return program

    def _vary_work(self, program: Program, step: int) -> Program:
        """Multiply all of a rank's compute by one factor."""
        factor = self._factors(step)
        compute = compute_of_fault(program, self._fault)
        program = editable_copy(program)
        multiply_time(program.actions, "gpu_ns", compute, factor[program.actions["rank"][compute]])
        return program
