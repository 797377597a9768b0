"""Starts what records a trace: a job, a sweep, a tape or a self-test."""
