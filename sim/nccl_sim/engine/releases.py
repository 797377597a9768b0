"""The releases of NCCL that the simulator can imitate. Their rules are in csrc/sim/release.h."""

import re
from dataclasses import dataclass

from nccl_base.errors import Error
from nccl_sim.config import shown

# By minor version: the patch number that is meant when a release is named without one.
_LATEST_PATCH = {23: 4, 24: 3, 25: 1, 26: 6, 27: 7, 28: 9, 29: 7, 30: 7, 31: 2, 32: 7}
# The minor and patch numbers of the first release with each version of the profiler ABI, from v1.
_FIRST_WITH_ABI = ((23, 0), (24, 0), (26, 0), (27, 0), (28, 0), (29, 0), (31, 0), (32, 6))
# NCCL's tags look like v2.30.7-1.
_NAME = re.compile(r"v?2\.([0-9]{2})(?:\.([0-9]{1,2}))?(?:-[0-9]+)?")


@dataclass(frozen=True)
class Release:
    minor: int
    patch: int

    def __str__(self) -> str:
        return f"2.{self.minor}.{self.patch}"

    @property
    def version(self) -> int:
        """The number that ncclGetVersion gives."""
        return 20_000 + 100 * self.minor + self.patch

    @property
    def abi(self) -> int:
        """The newest version of the profiler ABI that this release knows."""
        return sum(first <= (self.minor, self.patch) for first in _FIRST_WITH_ABI)


def parse_release(name: str) -> Release:
    match = _NAME.fullmatch(name.strip()) if isinstance(name, str) else None
    if match is None or int(match[1]) not in _LATEST_PATCH:
        raise Error(
            f"the simulator does not know the NCCL release {shown(name)}. It knows "
            f'2.{min(_LATEST_PATCH)} to 2.{max(_LATEST_PATCH)}. Give one as text, such as "2.30.7".'
        )
    minor = int(match[1])
    return Release(minor, int(match[2] or _LATEST_PATCH[minor]))
