"""Draws results. Nothing here computes one."""
