"""Says where ranks are in their programs, and finds a hang in the making of a communicator."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from nccl_base.units import named_ranks
from nccl_prof.diagnosis.findings import Action, Finding
from nccl_prof.reader.call_sites import call_site

if TYPE_CHECKING:
    from nccl_prof.reader.process_records import Stack

# These functions of NCCL and of PyTorch return only when all ranks have called them.
_MAKES_COMMUNICATOR = re.compile(
    r"p?ncclComm(Init|Split|Shrink|Grow)|bootstrap(Init|Split)"
    r"|ProcessGroupNCCL::(initNCCLComm|getNCCLComm|broadcastUniqueNCCLID|eagerConnect)"
    r"|^(init_process_group|new_group|split_group|init_device_mesh)$"
)


def place_of(stack: "Stack | None") -> str | None:
    """Return the main thread's line of code, or its innermost function if it has no Python."""
    if stack is None or not stack.threads or not stack.threads[0]:
        return None
    return call_site(stack.threads[0]) or stack.threads[0][0].function


def is_making_communicator(stack: "Stack") -> bool:
    frames = (frame for thread in stack.threads for frame in thread)
    return any(_MAKES_COMMUNICATOR.search(frame.function) for frame in frames)


def is_in_set_up(finding: Finding) -> bool:
    """Tell whether a finding came from `hang_in_set_up`."""
    return "making_communicator" in finding.evidence


def hang_in_set_up(stacks: Mapping[int, "Stack"], all_ranks: set[int]) -> Finding | None:
    """Return a finding if some ranks' stacks show them stuck in making a communicator.

    This is for a job that has stopped with no call pending. The keys of `stacks` are world ranks.
    """
    seen = {rank: stack for rank, stack in sorted(stacks.items()) if stack.threads}
    waiting = [rank for rank, stack in seen.items() if is_making_communicator(stack)]
    if not waiting:
        return None
    elsewhere = sorted(seen.keys() - set(waiting))
    waiting_text = (
        f"{named_ranks(waiting)} {'is' if len(waiting) == 1 else 'are'} making a communicator"
    )
    waiting_text += f" at {place_of(seen[waiting[0]])}"
    # A communicator of a few ranks does not need the others, so only a minority is blamed.
    is_majority = 2 * len(waiting) > len(all_ranks) or len(all_ranks) == 2
    culprits = elsewhere if is_majority else []
    if culprits:
        summary = f"{named_ranks(culprits)} never joined, while {waiting_text}"
        advice = f"Rank {culprits[0]} is at {place_of(seen[culprits[0]])}."
    elif unseen := all_ranks - seen.keys():
        summary, advice = waiting_text, f"There is no stack of {named_ranks(unseen)}."
        advice += f" Of the others, look at {named_ranks(elsewhere)}." if elsewhere else ""
    elif elsewhere:
        summary, advice = (
            waiting_text,
            "The other ranks are elsewhere. Check which of them should join.",
        )
    else:
        summary, advice = (
            waiting_text,
            "Check that all make the same one, and can reach each other.",
        )
    evidence: dict[str, object] = dict.fromkeys(("comm", "func", "seq", "waited_ns"))
    evidence |= {"oldest_unfinished": [], "making_communicator": waiting}
    return Finding(
        "hang",
        culprits,
        "absent" if culprits else "unknown",
        f"The job is hung: {summary}.",
        advice,
        evidence | {"place": place_of(seen[culprits[0]]) if culprits else None},
        waiting,
        action=Action.INVESTIGATE,
    )
