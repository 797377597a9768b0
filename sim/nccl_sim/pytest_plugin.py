"""Provides the `simulate_nccl` fixture.

pytest loads this module in every project, so the simulator is imported only inside the fixture.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from nccl_sim.engine.simulate import Simulated
    from nccl_sim.workload.layers import WorkloadLike


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("nccl-prof").addoption(
        "--nccl-plugin",
        metavar="LIBRARY",
        help="the NCCL profiler plugin that simulate_nccl loads, in place of nccl-prof's",
    )


@pytest.fixture
def simulate_nccl(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Callable[..., Simulated]:
    """Return a function that runs a workload with no GPU, with `nccl_prof.simulate`'s keywords."""
    from nccl_sim.engine.simulate import simulate_workload

    library = request.config.getoption("--nccl-plugin")
    default_plugin = request.config.invocation_params.dir / library if library else None

    def simulate(workload: WorkloadLike, **options: Any) -> Simulated:
        options.setdefault("plugin", default_plugin)
        return simulate_workload(workload, tmp_path_factory.mktemp("trace"), **options)

    return simulate
