"""Works out the order in which one NCCL kernel runs its tasks.

A kernel runs in stages, and the tasks of one stage run at once. Each collective is a stage of its
own. Sends and receives come after the collectives, in rounds: in round n, a rank sends to the rank
n places ahead and receives from the rank n places behind. One stage holds many rounds.

A *task* is one rank's collective, send or receive. A *member* is one rank of one communicator.
"""

import numpy as np

from nccl_sim.engine.groups import cumcount
from nccl_sim.engine.program import NONE, SEND, Columns, TaskFlag
from nccl_sim.model.cost import P2P_BATCH, P2P_CHANNELS, Array
from nccl_sim.model.layout import Layout

# A kernel runs P2P_BATCH rounds at once on each channel. When there are enough peers to need a
# second stage, each round takes at most two channels.
ROUNDS_PER_STAGE = P2P_BATCH * P2P_CHANNELS // 2


def p2p_round(layout: Layout, sender: Array, receiver: Array) -> Array:
    """Return the round in which each sending member sends to its receiving member."""
    rounds: Array = (receiver - sender) % layout.n_ranks[layout.comm[sender]]
    return rounds


def p2p_stage(rounds: Array) -> Array:
    """Return the stage that each round belongs to, counting from 0."""
    return rounds // ROUNDS_PER_STAGE


def sender_and_receiver(
    layout: Layout, member: Array, func: Array, peer: Array
) -> tuple[Array, Array]:
    """Return the members at the two ends of each task. For a collective, both are meaningless."""
    other = member - layout.rank[member] + np.where(func >= SEND, peer, 0)
    return np.where(func == SEND, member, other), np.where(func == SEND, other, member)


def sort_into_stages(layout: Layout, tasks: Columns, kernel: Array, call_order: Array) -> Columns:
    """Sort tasks into the order in which their kernels run them, and flag those that run together.

    Collectives keep their `call_order`. A second send to the same peer waits for a second pass
    through the rounds, and so does a second receive.
    """
    is_p2p = tasks["func"] >= SEND
    sender, receiver = sender_and_receiver(layout, tasks["member"], tasks["func"], tasks["peer"])
    rounds = np.where(is_p2p, p2p_round(layout, sender, receiver), NONE)
    passes = np.where(is_p2p, cumcount(kernel, tasks["func"], tasks["peer"]), call_order)
    order = np.lexsort((tasks["func"], rounds, passes, is_p2p, kernel))
    tasks = {name: column[order] for name, column in tasks.items()}
    kernel, rounds, passes, is_p2p = kernel[order], rounds[order], passes[order], is_p2p[order]

    # Each of these compares a task with the one before it.
    same_pass = is_p2p[1:] & is_p2p[:-1] & (np.diff(kernel) == 0) & (np.diff(passes) == 0)
    same_stage = same_pass & (np.diff(p2p_stage(rounds)) == 0)
    same_round = same_pass & (np.diff(rounds) == 0)
    tasks["flags"] |= np.where(rounds == 0, TaskFlag.TO_SELF, 0)
    tasks["flags"][1:] |= np.where(same_stage, TaskFlag.SAME_STAGE, 0)
    tasks["flags"][1:] |= np.where(same_round, TaskFlag.SAME_WORK, 0)
    return tasks
