"""The package builds and works with the oldest versions that pyproject.toml allows."""

import os
import sys

import pytest
import tomli

from programs import ROOT, execute

pytestmark = pytest.mark.slow

# Together, the quick tests of these files use every required dependency.
TEST_FILES = [
    "test_calibration.py",  # SciPy's least squares
    "test_commands.py",  # Typer
    "test_diff_and_top.py",  # Rich
    "test_encodings.py",  # chardet
    "test_export_tables.py",  # DuckDB
    "test_flight_recorder.py",  # SciPy's graphs
    "test_latency.py",  # NumPy
    "test_models.py",  # Tomli-W
    "test_page.py",  # Jinja and Plotly
    "test_prometheus.py",  # prometheus_client
    "test_pytest_plugin.py",  # pytest
    "test_workloads.py",  # Tomli and pydantic
]


def declared_minimums():
    config = tomli.loads((ROOT / "pyproject.toml").read_text())
    project = config["project"]
    runner = [each for each in project["optional-dependencies"]["test"] if "pytest>" in each]
    requirements = [*config["build-system"]["requires"], *project["dependencies"], *runner]
    assert [each for each in requirements if ">=" not in each] == []
    return [each.replace(">=", "==") for each in requirements]


@pytest.mark.skipif(
    sys.version_info >= (3, 13), reason="the oldest NumPy and SciPy do not support this Python"
)
def test_the_package_works_with_its_declared_minimums(tmp_path):
    programs = tmp_path / "env/bin"

    def check(*command):
        # It runs outside the checkout, so that Python imports the installed package.
        env = {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
        done = execute(command, env=env, cwd=tmp_path, timeout=900)
        assert done.returncode == 0, done.stdout + done.stderr

    check(sys.executable, "-m", "venv", tmp_path / "env")
    install = [programs / "pip", "install", "--quiet"]
    check(*install, "--only-binary=:all:", *declared_minimums(), "cmake", "ninja")
    check(*install, "--no-build-isolation", "--no-deps", ROOT)
    files = [next((ROOT / "tests").rglob(name)) for name in TEST_FILES]
    check(programs / "pytest", "-p", "no:cacheprovider", "--basetemp", tmp_path / "inner", *files)
