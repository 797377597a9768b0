"""Gathers the classes of all results, for use in annotations and `isinstance`.

Their names and fields are public. Their constructors are not, since a release may add fields.
"""

from nccl_prof.analysis.comparison import Change, Comparison, Unmatched
from nccl_prof.analysis.family_latency import FamilyLatency
from nccl_prof.analysis.gpu_use import Stalls
from nccl_prof.analysis.job_shape import Family, JobShape
from nccl_prof.analysis.latency import (
    ChannelLatency,
    ChannelReport,
    OperationLatency,
    Report,
    Summary,
)
from nccl_prof.analysis.live_summary import LateRank, Rate, Snapshot
from nccl_prof.analysis.overview import Note, Overview
from nccl_prof.analysis.step_comparison import StepChange
from nccl_prof.analysis.steps.summary import FamilyTime, Steps
from nccl_prof.diagnosis.findings import Coverage, Diagnosis, Finding, RankGroup
from nccl_prof.exports.output import Exported, Written
from nccl_prof.launch.bench import BenchCheck, BenchResult
from nccl_prof.launch.doctor import Check, Checkup
from nccl_prof.launch.run import RunResult
from nccl_prof.sql.query import Rows
from nccl_prof.whatif.calibrate import CalibrationResult
from nccl_prof.whatif.replay import Replayed
from nccl_prof.whatif.sweep import SweepRow, Swept
from nccl_sim.check.verdicts import PluginChecked, Verdict
from nccl_sim.engine.bottleneck import Bottleneck
from nccl_sim.engine.simulate import Live, Simulated
from nccl_sim.model.calibrate import FitError
from nccl_sim.model.predict import Predicted, PredictedRow

__all__ = [
    "BenchCheck",
    "BenchResult",
    "Bottleneck",
    "CalibrationResult",
    "Change",
    "ChannelLatency",
    "ChannelReport",
    "Check",
    "Checkup",
    "Comparison",
    "Coverage",
    "Diagnosis",
    "Exported",
    "Family",
    "FamilyLatency",
    "FamilyTime",
    "Finding",
    "FitError",
    "JobShape",
    "LateRank",
    "Live",
    "Note",
    "OperationLatency",
    "Overview",
    "PluginChecked",
    "Predicted",
    "PredictedRow",
    "RankGroup",
    "Rate",
    "Replayed",
    "Report",
    "Rows",
    "RunResult",
    "Simulated",
    "Snapshot",
    "Stalls",
    "StepChange",
    "Steps",
    "Summary",
    "SweepRow",
    "Swept",
    "Unmatched",
    "Verdict",
    "Written",
]
