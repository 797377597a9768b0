"""Starts a real Slurm with one node, from Debian's packages.

The daemons run in their own namespaces. Their network has only a loopback interface, and they all
die with the first process of their PID namespace, however the test ends.
"""

import contextlib
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from programs import ROOT, execute

# .ci/run unpacks the packages here, because installing them would start their services.
UNPACKED = ROOT / ".venv" / "slurm"
START_SECONDS = 60

CONFIG = """
ClusterName=test
SlurmctldHost=node1(127.0.0.1)
SlurmUser=root
PluginDir={plugins}
PlugStackConfig={folder}/plugstack.conf
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
TaskProlog={task_prolog}
NodeName=node1 NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=node1 Default=YES State=UP
"""

# Without a second address, glibc takes the host to have no IPv4, and Slurm resolves no name.
DAEMONS = """
hostname node1
ip link set lo up
ip address add 127.0.0.2/8 dev lo
munged --foreground --force --key-file munge.key --socket "$PWD/munge.socket" \\
    --pid-file munge.pid --seed-file munge.seed &
while [ ! -S munge.socket ]; do sleep 0.1; done
slurmctld-wlm -D &
slurmd-wlm -D -d "$(command -v slurmstepd-wlm)" &
touch started
read -r until_the_test_closes_this_pipe
"""


def _installation():
    """Return Slurm's folder of plugins, and the variables that find its programs and libraries."""
    for root in (UNPACKED, Path("/")):
        plugins = next(root.glob("usr/lib/*/slurm-wlm"), None)
        daemons = [root / "usr/sbin" / name for name in ("slurmctld-wlm", "slurmd-wlm", "munged")]
        if plugins and all(daemon.exists() for daemon in daemons):
            return plugins, {
                "PATH": f"{root / 'usr/sbin'}:{root / 'usr/bin'}:{os.environ['PATH']}",
                "LD_LIBRARY_PATH": f"{plugins}:{plugins.parent}",
            }
    pytest.skip("needs Debian's slurm-wlm and munge, which .ci/run unpacks")


@contextlib.contextmanager
def one_node_slurm(folder, task_prolog):
    """Yield a function that runs a command, such as srun, on the cluster's node."""
    plugins, variables = _installation()
    unshare = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
    if os.geteuid() != 0 or not shutil.which("ip") or execute([*unshare, "true"]).returncode:
        pytest.skip("needs iproute2, and root with the right to make namespaces")
    config = folder / "slurm.conf"
    config.write_text(CONFIG.format(folder=folder, plugins=plugins, task_prolog=task_prolog))
    variables["SLURM_CONF"] = str(config)
    (folder / "munge.key").touch(mode=0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    log = folder / "daemons.log"

    with (
        log.open("w") as output,
        subprocess.Popen(
            [*unshare, "sh", "-ec", DAEMONS],
            cwd=folder,
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
        ) as daemons,
    ):

        def on_node(*command, env=None):
            nsenter = ["nsenter", "--target", daemons.pid, "--net", "--uts"]
            return execute([*nsenter, *command], env=variables | (env or {}), cwd=folder)

        def is_ready():
            has_started = (folder / "started").exists()
            return has_started and on_node("sinfo", "-h", "-o", "%t").stdout.strip() == "idle"

        try:
            deadline = time.monotonic() + START_SECONDS
            while not is_ready():
                assert daemons.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            yield on_node
        finally:
            daemons.kill()
