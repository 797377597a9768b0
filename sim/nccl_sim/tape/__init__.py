"""Reads tapes, which record every call that NCCL made into a plugin, and plays them again."""
