"""From trace files to tables."""
