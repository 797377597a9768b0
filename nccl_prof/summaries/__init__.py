"""Keeps summaries of a job that outlive its trace, and answers questions from them.

A *summary* is a Parquet file that `nccl-prof monitor` writes beside a trace. It has sums for each
minute, rank and communicator, and the findings that the monitor made at the time.
"""
