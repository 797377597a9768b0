"""Looks for a hang, and says whether the trace could have shown one."""

from nccl_base.units import format_ns
from nccl_prof.diagnosis.detector import Detector, DetectorResult, Record
from nccl_prof.diagnosis.findings import Coverage
from nccl_prof.diagnosis.hang.hangs import examine

HANGS_CHECKED = Coverage(["hang"], True, "hangs")
# A job that has not exited has stopped if it makes no call for this long, and for this many times
# its longest step.
_MIN_IDLE_NS = 2 * 10**9
_IDLE_STEPS = 3


class Hangs(Detector):
    """Reports hangs as part of a diagnosis. The search itself is in `hangs.examine`."""

    kinds = ("hang",)

    def result(self, record: Record) -> DetectorResult:
        """Return the findings, what could not be checked, and any reason to doubt the job."""
        facts, activity = record.facts, record.facts.activity
        hung = examine(facts, self.question.hang_timeout_ns, is_final=not self.question.is_live)
        has_progress = len(activity.unfinished) or (activity.latest["done_number"] >= 0).any()
        blind_spot, doubts = hung.blind_spot, list(filter(None, [hung.doubt]))
        if not (hung.findings or has_progress or facts.index.is_dump):
            blind_spot = "NCCL reported no operation's progress."
        longest_step_ns = int(record.account.all_times.duration_ns.max(initial=0))
        has_stopped = facts.idle_ns > max(_MIN_IDLE_NS, _IDLE_STEPS * longest_step_ns)
        if has_stopped and not facts.metadata.has_exited and facts.log is None:
            doubts = [f"its calls stopped {format_ns(facts.idle_ns)} before the trace ends"]
        elif hung.blind_spot:
            doubts.append("it may be hung")
        coverage = [
            Coverage(["hang"], False, f"Hangs: {blind_spot}") if blind_spot else HANGS_CHECKED
        ]
        coverage += [Coverage([], False, f"Stacks and exits: {each}") for each in hung.problems]
        return DetectorResult(hung.findings, coverage, doubts, last_calls=hung.last_calls)
