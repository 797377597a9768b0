"""Reads other tools' logs into the same tables as a trace. See docs/reference/other-logs.md.

`logs.py` finds the files, and passes each to one of the importers that `registry.py` lists.
"""
