"""Finds the line of a stack that a user would look at: the innermost one in their own code."""

import re
from collections.abc import Iterable
from typing import NamedTuple

_INSTALLED = re.compile(r"(site|dist)-packages/|/lib/python3\.\d+/")
_PYTORCH = re.compile(r"(^|/)(torch/|distributed_c10d\.py$|c10d_logger\.py$)")


class Frame(NamedTuple):
    function: str
    file: str
    line: int

    @property
    def is_python(self) -> bool:
        return self.file.endswith(".py") or self.file in ("<string>", "<stdin>")

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


def call_site(frames: Iterable[Frame]) -> str | None:
    """Describe the innermost Python frame in the user's own code. With no Python frame, give None.

    `frames` has the innermost first. If all frames are in installed packages, as when the program
    itself is one, this takes the innermost that is outside PyTorch.
    """
    best = min(
        (frame for frame in frames if frame.is_python),
        key=lambda frame: (bool(_PYTORCH.search(frame.file)), bool(_INSTALLED.search(frame.file))),
        default=None,
    )
    return None if best is None else str(best)
