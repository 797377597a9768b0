"""Lets a real Prometheus server scrape the monitor, with the shipped alerts and dashboard."""

import json
import re
import shutil
import socket
import subprocess
import time
import urllib.parse
import urllib.request
from contextlib import ExitStack, suppress

import pytest

import nccl_prof
from monitored import Growing
from programs import NCCL_PROF, ROOT, execute
from simulated import workload

SHIPPED = ROOT / "examples" / "prometheus"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("prometheus"), reason="Prometheus is not installed"),
]


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        url, timeout=10
    ) as reply:
        return reply.read().decode()


def start(cleanup, command, **options):
    process = cleanup.enter_context(subprocess.Popen(command, text=True, **options))
    cleanup.callback(process.kill)
    return process


def start_prometheus(cleanup, folder, target):
    # The alerts are the shipped ones, but none waits for minutes before it fires.
    rules = re.sub(r"for: \w+", "for: 1s", (SHIPPED / "alerts.yml").read_text())
    (folder / "alerts.yml").write_text(rules)
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["alerts.yml"],
        "scrape_configs": [{"job_name": "nccl-prof", "static_configs": [{"targets": [target]}]}],
    }
    (folder / "config.yml").write_text(json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    options = [f"--config.file={folder}/config.yml", f"--storage.tsdb.path={folder}/data"]
    start(cleanup, ["prometheus", *options, f"--web.listen-address={address}", "--log.level=error"])
    return f"http://{address}/api/v1"


def dashboard_queries():
    panels = json.loads((SHIPPED / "dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    return [re.sub(r"\$trace|\$comm", ".*", q).replace("$__rate_interval", "1m") for q in queries]


def test_alerts_name_the_hosts_and_every_query_of_the_dashboard_has_data(tmp_path):
    faults = ["straggler,node=2,factor=1.5"]
    nccl_prof.simulate(workload(nodes=4, steps=6000), tmp_path / "whole", faults=faults)
    nccl_prof.simulate(workload(nodes=4), tmp_path / "all" / "hung", faults=["hang,rank=3"])
    (slow := Growing(tmp_path / "whole", tmp_path / "all" / "slow")).grow(0.2)
    expected = {
        ("NcclSlowHost", "node2 slows job slow (straggler)"),
        ("NcclHostHangsJob", "node1 has hung or crashed job hung"),
    }
    firing, empty = set(), dashboard_queries()
    with ExitStack() as cleanup:
        options = "--listen", "0", "--interval", "1s", "--hang-timeout", "20s"
        command = [*NCCL_PROF, "monitor", tmp_path / "all", *options]
        url = start(cleanup, command, stderr=subprocess.PIPE).stderr.readline().split()[-1]
        assert url.startswith("http://127.0.0.1:")
        api = start_prometheus(cleanup, tmp_path, urllib.parse.urlparse(url).netloc)
        for second in range(150):
            slow.grow(0.2 + second / 200)
            time.sleep(1)
            with suppress(OSError):  # The server is still starting.
                alerts = json.loads(get(f"{api}/alerts"))["data"]["alerts"]
                firing = {
                    (each["labels"]["alertname"], each["annotations"]["summary"])
                    for each in alerts
                    if each["state"] == "firing" and "host" in each["labels"]
                }
                for query in list(empty):
                    reply = json.loads(get(f"{api}/query?query={urllib.parse.quote(query)}"))
                    if any(each["value"][1] != "NaN" for each in reply["data"]["result"]):
                        empty.remove(query)
            if firing == expected and not empty:
                break
        checked = execute(["promtool", "check", "metrics"], input=get(url))
    assert (firing, empty) == (expected, [])
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")
