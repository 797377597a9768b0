"""Lets `report` and `diagnose` answer from the summaries, if a folder's trace is gone.

*Summaries* are the small records of a job that `monitor` writes, and that outlive its trace.
"""

from pathlib import Path
from typing import TYPE_CHECKING

import nccl_prof
from nccl_prof.commands.options import Format, show

if TYPE_CHECKING:
    from nccl_prof.diagnosis.findings import Diagnosis


def show_from_summaries(
    folder: str, run: int | None, has_filters: bool, limit: int, format: Format, is_report: bool
) -> "Diagnosis":
    """Print and return the diagnosis that a folder's summaries give.

    With `is_report`, the JSON has the diagnosis under a key, as the JSON of `report` does.
    """
    from nccl_prof.reporters.past import show_past
    from nccl_prof.summaries.diagnosis import diagnosis_of, past_of_folder

    if has_filters:
        raise nccl_prof.Error(
            f"{folder} has only summaries, which cannot be filtered or drawn. Leave those options "
            f"out, or use: nccl-prof query {folder} 'SELECT * FROM summaries'"
        )
    past = past_of_folder(Path(folder), run)
    diagnosis = diagnosis_of(past)
    result = {"source": "summaries", "diagnosis": diagnosis} if is_report else diagnosis
    show(result, format, lambda terminal: show_past(terminal, past.history, diagnosis, limit))
    return diagnosis
