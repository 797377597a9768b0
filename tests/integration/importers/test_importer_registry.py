"""Importers are found, and described, through their registry."""

import sys
from types import SimpleNamespace

import pytest

import nccl_prof
from nccl_prof.diagnosis.registry import KINDS
from nccl_prof.importers import registry
from nccl_prof.importers.logged import LoggedProcess, Member, OpSignature
from nccl_prof.importers.registry import Capabilities, Importer, capabilities_of
from programs import execute, rows


@pytest.mark.parametrize(
    ("source", "has_channels", "kinds"),
    [
        ("inspector", True, {"hang", "slow_link"}),
        ("inspector", False, {"hang", "slow_channel", "slow_link"}),
        ("kineto", False, {"hang", "mismatch", "slow_channel", "slow_link"}),
        ("flight-recorder", False, set(KINDS) - {"hang", "mismatch", "data_quality"}),
    ],
)
def test_a_source_declares_what_it_cannot_show(source, has_channels, kinds):
    unchecked = capabilities_of(source, has_channels).unchecked
    assert {kind for each in unchecked for kind in each.kinds} == kinds


def test_our_own_traces_load_no_importer():
    program = """
import sys
from nccl_prof.importers.registry import capabilities_of
print(capabilities_of("simulation", True), "numpy" in sys.modules)
"""
    assert execute([sys.executable, "-c", program]).stdout == "None False\n"


def test_a_new_importer_needs_only_its_module_and_an_entry(tmp_path, monkeypatch):
    def read(log):
        member = Member("world", None, rank=0, n_ranks=2)
        for seq, size in enumerate("".join(log.stream.texts()).split()[1:]):
            member.add(OpSignature("AllReduce"), seq=seq, size=int(size), duration_ns=1000)
        return [LoggedProcess("sizes", {}, [member])]

    capabilities = Capabilities("From a list of sizes.", "It has only sizes.", ())
    importer = Importer(lambda stream: stream.head.startswith(b"SIZES"), read, capabilities)
    monkeypatch.setitem(sys.modules, "sizes_importer", SimpleNamespace(IMPORTER=importer))
    monkeypatch.setitem(registry._MODULES, "sizes", "sizes_importer")
    (tmp_path / "job.txt").write_text("SIZES 8 64")
    assert rows(nccl_prof.open(tmp_path), "SELECT bytes FROM ops ORDER BY seq") == [(8,), (64,)]
    assert capabilities_of("sizes", has_channels=False) == capabilities
