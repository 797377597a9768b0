"""Follows jobs that are still running: one for `top`, or all of a cluster's for `monitor`."""
