"""Transfers share the machine's NVLinks, NICs and uplinks."""

import random

import pytest

import nccl_prof
from nccl_sim import Comm, Step, Workload
from programs import cli

NIC_GB_PER_S = 50.01  # That of h100.
GIB = 1 << 30


def at_once(n, op="AllReduce", size="1GiB", ranks="0-1", **job):
    """Make a job in which n communicators of the same ranks run one operation each, at once."""
    return Workload(
        **{"nodes": 2, "gpus_per_node": 1, "jitter": 0} | job,
        comm=[Comm(name=f"c{index}", ranks=ranks) for index in range(n)],
        step=[Step(op=op, bytes=size, comm=f"c{index}", stream=f"s{index}") for index in range(n)],
    )


def across_nodes(n_gpus, nodes=2, op="AllReduce"):
    """Make a job in which each GPU of a node runs one operation with the same GPU of the others."""
    rails = Comm(name="rail", stride="gpus_per_node")
    step = Step(op=op, bytes="1GiB", comm="rail")
    return Workload(nodes=nodes, gpus_per_node=n_gpus, jitter=0, comm=[rails], step=[step])


def duration_ns(job, **options):
    return nccl_prof.simulate(job, **options).duration_ns


@pytest.mark.parametrize("n", [2, 4, 8])
@pytest.mark.parametrize("op", ["AllReduce", "AllGather", "Broadcast"])
def test_equal_collectives_on_one_nic_take_that_many_times_as_long(op, n):
    assert duration_ns(at_once(n, op)) == pytest.approx(n * duration_ns(at_once(1, op)), rel=0.05)


@pytest.mark.parametrize("n", [2, 4, 8])
def test_gpus_slow_each_other_only_if_they_share_a_nic(n):
    alone_ns = duration_ns(across_nodes(1))
    assert duration_ns(across_nodes(n)) == alone_ns
    shared_ns = duration_ns(across_nodes(n), settings={"nics_per_node": 1})
    assert shared_ns == pytest.approx(n * alone_ns, rel=0.05)
    # Between two ranks, an AllReduce sends its whole size each way.
    assert shared_ns == pytest.approx(n * GIB / NIC_GB_PER_S, rel=0.02)


def test_collectives_within_a_node_share_nvlink():
    one, four = (at_once(n, "AllGather", ranks="0-7", nodes=1, gpus_per_node=8) for n in (1, 4))
    result = nccl_prof.simulate(four)
    assert result.duration_ns == pytest.approx(4 * duration_ns(one), rel=0.05)
    assert result.bottleneck.resource == "nvlink"


@pytest.mark.parametrize("seed", range(30))
def test_a_lone_operation_takes_the_time_that_the_model_predicts(tmp_path, seed):
    draw = random.Random(seed)
    op = draw.choice(["AllReduce", "AllGather", "ReduceScatter", "Reduce", "AllToAll", "SendRecv"])
    nodes, gpus = draw.choice([(1, 8), (2, 1), (3, 3), (4, 8), (20, 8), (7, 2)])
    size = nodes * gpus * 4 ** draw.randint(1, 12)
    machine = tmp_path / "machine.toml"
    nics = draw.choice([gpus, 1]) if op != "SendRecv" else gpus
    machine.write_text(f'base = "h100"\n[network]\nnics_per_node = {nics}')
    job = Workload(nodes=nodes, gpus_per_node=gpus, jitter=0, step=[Step(op=op, bytes=size)])
    result = nccl_prof.simulate(job, machine=machine)
    (predicted,) = nccl_prof.predict(
        machine, op=op, nodes=nodes, gpus_per_node=gpus, bytes=size
    ).rows
    # Switches make the scheduler follow every flow, which it otherwise knows to be needless.
    followed = nccl_prof.simulate(job, machine=machine, settings={"nodes_per_leaf": 32})
    assert followed.duration_ns == result.duration_ns
    launch_ns = 30_000
    assert result.duration_ns == pytest.approx(launch_ns + predicted.duration_ns, abs=2)
    assert result.bottleneck.delay_share == 0


@pytest.mark.parametrize("name", ["ddp", "fsdp", "3d", "1f1b", "moe"])
def test_switches_that_are_never_the_limit_change_nothing(name):
    with_switches = duration_ns(name, steps=3, settings={"nodes_per_leaf": 2})
    assert with_switches == duration_ns(name, steps=3)


def test_sends_of_one_group_share_their_nic():
    def job(n_peers):
        sends = [Step(op="SendRecv", bytes="1GiB", shift=1 + each) for each in range(n_peers)]
        return Workload(nodes=8, gpus_per_node=1, jitter=0, step=[Step(group=sends)])

    assert duration_ns(job(6)) == pytest.approx(6 * GIB / NIC_GB_PER_S, rel=0.01)


def test_the_result_names_the_link_that_was_the_limit():
    bottleneck = nccl_prof.simulate(at_once(8)).bottleneck
    assert bottleneck.resource == "nic"
    assert bottleneck.delay_share == pytest.approx(7 / 8, abs=0.01)
    assert bottleneck.worst_link in ("NIC 0 of node0", "NIC 0 of node1")
    assert nccl_prof.simulate(at_once(1, size=8)).bottleneck.resource == "latency"


def pairs(stride):
    """Make a job in which each of 8 nodes reduces with the one that is `stride` nodes away."""
    step = Step(op="AllReduce", bytes="1GiB", comm="pair")
    comm = Comm(name="pair", size=2, stride=stride)
    return Workload(nodes=8, gpus_per_node=1, jitter=0, comm=[comm], step=[step])


@pytest.mark.parametrize("ratio", [1, 2, 4])
def test_oversubscription_slows_only_what_leaves_a_leaf(ratio):
    network = {"nodes_per_leaf": 4, "oversubscription": f"{ratio}:1"}
    alone_ns = duration_ns(pairs(1))
    assert duration_ns(pairs(1), settings=network) == alone_ns
    between_leaves = nccl_prof.simulate(pairs(4), settings=network)
    assert between_leaves.duration_ns == pytest.approx(ratio * alone_ns, rel=0.02)
    assert between_leaves.bottleneck.resource == ("nic" if ratio == 1 else "uplink")


def test_traffic_between_rails_crosses_the_uplinks():
    network = {"nodes_per_leaf": 2, "rails": 2, "oversubscription": 8}
    on_one_rail, between_rails = (at_once(1, ranks=r, gpus_per_node=2) for r in ("0,2", "0,3"))
    alone_ns = duration_ns(on_one_rail)
    assert duration_ns(on_one_rail, settings=network) == alone_ns
    # Each leaf has two NICs, so its uplink has a quarter of one NIC's speed.
    assert duration_ns(between_rails, settings=network) == pytest.approx(4 * alone_ns, rel=0.02)


@pytest.mark.parametrize("fault", ["slow_nic,node=1,nic=2,factor=3", "slow_nic,rank=6,factor=3"])
def test_a_slow_nic_slows_what_crosses_it_and_nothing_else(tmp_path, fault):
    result = nccl_prof.simulate(across_nodes(4), tmp_path, faults=[fault])
    assert result.bottleneck.worst_link == "NIC 2 of node1"
    sql = "SELECT world_rank, duration_ns FROM ops JOIN workers USING (worker) ORDER BY 1"
    slowdowns = [
        row["duration_ns"] * NIC_GB_PER_S / GIB for row in nccl_prof.open(tmp_path).query(sql)
    ]
    assert slowdowns == pytest.approx([1, 1, 3, 1, 1, 1, 3, 1], rel=0.02)


def test_a_slow_switch_lasts_only_for_its_steps():
    def lost_ns(schedule):
        options = {"steps": 4, "settings": {"nodes_per_leaf": 4}}
        fault = f"slow_switch,leaf=1,factor=2{schedule}"
        return duration_ns(pairs(1), faults=[fault], **options) - duration_ns(pairs(1), **options)

    assert lost_ns("") == pytest.approx(4 * GIB / NIC_GB_PER_S, rel=0.001)
    assert lost_ns(",from_step=1,until_step=2") == pytest.approx(GIB / NIC_GB_PER_S, rel=0.001)


def test_a_trace_on_a_machine_shares_its_links_too(tmp_path):
    alone_ns = nccl_prof.simulate(across_nodes(4), tmp_path).duration_ns
    shared_ns = duration_ns(tmp_path, machine="h100", settings={"nics_per_node": 2})
    assert shared_ns == pytest.approx(2 * alone_ns, rel=0.02)
    slowed_ns = duration_ns(tmp_path, machine="h100", faults=["slow_nic,node=1,factor=3"])
    assert slowed_ns == pytest.approx(3 * alone_ns, rel=0.02)
    with pytest.raises(nccl_prof.Error, match="Add --machine"):
        duration_ns(tmp_path, faults=["slow_nic,node=1"])


@pytest.mark.parametrize(
    ("workload", "nodes", "network", "leaf", "slow_nodes"),
    [
        ("ddp", 8, {"nodes_per_leaf": 2}, 1, [2, 3]),
        ("ddp", 8, {"nodes_per_leaf": 4}, 1, [4, 5, 6, 7]),
        ("3d", 16, {"nodes_per_leaf": 4}, 1, [4, 5, 6, 7]),
        ("1f1b", 16, {"nodes_per_leaf": 4}, 2, [8, 9, 10, 11]),
        ("moe", 8, {"nodes_per_leaf": 2}, 1, [2, 3]),
        ("fsdp", 8, {"nodes_per_leaf": 2, "rails": 8}, 11, [2, 3]),
    ],
)
@pytest.mark.quick(1)
def test_a_congested_switch_is_one_finding_with_its_hosts(
    tmp_path, workload, nodes, network, leaf, slow_nodes
):
    fault = f"slow_switch,leaf={leaf},factor=4"
    options = {"nodes": nodes, "steps": 12, "settings": network, "events": "net"}
    nccl_prof.simulate(workload, tmp_path, faults=[fault], **options)
    (finding,) = nccl_prof.open(tmp_path).diagnose().findings
    assert finding.kind == "slow_link"
    assert finding.hosts == [f"node{node}" for node in slow_nodes]
    assert finding.action == "investigate"


@pytest.mark.slow
def test_two_slow_hosts_that_are_not_neighbours_are_two_findings(tmp_path):
    faults = [f"slow_nic,node={node},factor=4" for node in (1, 5)]
    nccl_prof.simulate("ddp", tmp_path, nodes=12, steps=12, faults=faults, events="net")
    findings = nccl_prof.open(tmp_path).diagnose().findings
    assert sorted(each.hosts for each in findings) == [["node1"], ["node5"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"settings": {"oversubscription": 4}}, "oversubscription: it needs nodes_per_leaf"),
        ({"settings": {"nodes_per_leaf": 1, "rails": 3}}, "rails = 8 would fit"),
        ({"settings": {"nodes_per_leaf": 1, "oversubscription": 0.5}}, "not a number from 1 to"),
        ({"faults": ["slow_switch,leaf=0"]}, "describes no leaf switches"),
        ({"faults": ["slow_switch,leaf=2"], "settings": {"nodes_per_leaf": 1}}, "no leaf 2"),
        ({"faults": ["slow_nic,node=0,nic=8"]}, "no NIC 8. The node has 8"),
        ({"faults": ["slow_nic,rank=0,nic=1"]}, "it needs node"),
        ({"faults": ["slow_nic,node=0"], "nodes": 1}, "no operation goes from node to node"),
    ],
)
def test_a_mistake_in_the_network_is_named(options, message):
    with pytest.raises(nccl_prof.Error, match=message):
        nccl_prof.simulate("ddp", **options)


def test_a_mistake_in_a_machine_file_has_its_line(tmp_path):
    (tmp_path / "m.toml").write_text('base = "h100"\n\n[network]\nrails = 8\n')
    error = cli("simulate", "ddp", "--machine", tmp_path / "m.toml").stderr
    assert "line 4, network, rails: it needs nodes_per_leaf" in error


def test_the_output_has_only_the_simplifications_that_the_run_depends_on():
    def said(job, **options):
        return " ".join(nccl_prof.simulate(job, steps=1, **options).not_modelled)

    assert said("3d") == ""
    assert "overlap slow each other" in said("ddp")
    assert "does not describe them" in said("3d", nodes=64)
    assert "Hash collisions" in said("3d", settings={"nodes_per_leaf": 2})
    assert "Queueing delay" in said(at_once(2))
