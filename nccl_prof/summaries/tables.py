"""Gives the summaries below a folder to SQL, as the tables `summaries` and `summary_findings`."""

from pathlib import Path

from nccl_prof.sql.database import Session, parquet_scan
from nccl_prof.summaries.history import find_jobs, summary_files

_FINDING_COLUMNS = (
    "run TEXT, job_id TEXT, kind TEXT, cause TEXT, ranks INT[], hosts TEXT[], gpu_uuids TEXT[], "
    "action TEXT, summary TEXT, cost_ns BIGINT, since_unix_ns BIGINT, seen_unix_ns BIGINT"
)


def add_tables(session: Session, folder: Path) -> list[str]:
    """Add the tables if there are summaries, and return why any files were left out."""
    problems: list[str] = []
    if jobs := find_jobs(summary_files(folder), problems):
        files = [file for job in jobs for file in job.files]
        session.execute(f"CREATE VIEW summaries AS FROM {parquet_scan(files)}")
        findings = [
            each | {"run": job.headers[-1].run, "job_id": job.headers[-1].job_id}
            for job in jobs
            for each in job.findings
        ]
        session.create("summary_findings", findings, _FINDING_COLUMNS)
    return problems
