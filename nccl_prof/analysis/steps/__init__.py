"""Finds a job's steps, and splits each rank's step into own time, waiting and transfer."""
