"""Writes a trace as an HTML page, or as files for other tools. See docs/reference/exports.md."""
