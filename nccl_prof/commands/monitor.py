"""The commands `monitor` and `hosts`."""

import contextlib
import io
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import nccl_prof
from nccl_base.units import parse_ns
from nccl_prof.commands.options import Format, FormatOption, LimitOption, prepare_to_read, show

if TYPE_CHECKING:
    from nccl_prof.monitor.collector import JobCollector
    from nccl_prof.monitor.service import News

_MIN_INTERVAL_NS = 100_000_000
_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[^]]+)]:|(?P<name>[^:]*):)?(?P<port>\d{1,5})")
_MAX_PORT = 65535

FolderArgument = Annotated[
    Path, Argument(metavar="FOLDER", help="The folder that holds the jobs' traces.")
]


def _serve(listen: str, collector: "JobCollector") -> str:
    """Serve the metrics on another thread, and return their address."""
    from prometheus_client import CollectorRegistry, start_http_server

    if not (found := _ADDRESS.fullmatch(listen)) or int(found["port"]) > _MAX_PORT:
        raise nccl_prof.Error(f"--listen takes PORT or ADDRESS:PORT, and not {listen!r}.")
    address, registry = found["ipv6"] or found["name"] or "127.0.0.1", CollectorRegistry()
    registry.register(collector)
    try:
        server, _ = start_http_server(int(found["port"]), address, registry)
    except OSError as error:
        raise nccl_prof.Error(
            f"cannot listen on {listen}: {error.strerror}. Give --listen another address or port."
        ) from None
    return f"http://{f'[{address}]' if found['ipv6'] else address}:{server.server_port}/metrics"


def _log(text: str) -> None:
    from nccl_prof.reporters.terminal import harmless

    with contextlib.suppress(OSError):  # The log may be on the disk that is full.
        print(f"nccl-prof: {harmless(text)}", file=sys.stderr, flush=True)


def _run_hook(command: str, news: "News") -> None:
    """Run the --on-finding command, and give it a job's new findings as JSON on stdin."""
    from nccl_prof.launch.hooks import run_hook
    from nccl_prof.reporters.as_json import write_object

    text, about = io.StringIO(), news.labels._asdict() | {"folder": news.folder}
    write_object(vars(news.diagnosis) | about | {"findings": news.findings}, text)
    if problem := run_hook(command, text.getvalue()):
        _log(f"warning: the --on-finding command {problem}.")


def monitor(
    folder: FolderArgument,
    listen: Annotated[
        str | None,
        Option(metavar="ADDRESS:PORT", help="Serve /metrics. The default address is 127.0.0.1."),
    ] = None,
    keep: Annotated[
        str | None,
        Option(metavar="TIME", help="Delete a job's trace this long after its end, such as 7d."),
    ] = None,
    hang_timeout: Annotated[
        str, Option(metavar="TIME", help="Treat a wait this long as a hang.")
    ] = "2min",
    on_finding: Annotated[
        str | None,
        Option(
            metavar="COMMAND",
            help="Run this shell command for new findings, with them as JSON on stdin.",
        ),
    ] = None,
    interval: Annotated[
        str, Option(metavar="TIME", help="The time between two checks of the jobs.")
    ] = "5s",
    once: Annotated[
        bool, Option("--once", help="Read what every job has written so far, and exit.")
    ] = False,
) -> None:
    """Follow every job below a folder, keep summaries of them, and serve metrics."""
    from nccl_prof.monitor.service import Monitor

    interval_s = max(parse_ns(interval), _MIN_INTERVAL_NS) / 1e9
    keep_ns = None if keep is None else parse_ns(keep)
    if once and not folder.exists():
        raise nccl_prof.Error(f"{folder} does not exist.")
    prepare_to_read(None, None)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # A scraper may hang up at any time.
    # The commands run one after another, and never hold up the monitor.
    with ThreadPoolExecutor(1) as hooks:

        def tell(news: "News") -> None:
            for finding in news.findings:
                _log(f"{news.folder}: {finding.summary}")
            if on_finding is not None:
                hooks.submit(_run_hook, on_finding, news)

        watcher = Monitor(
            folder, parse_ns(hang_timeout), keep_ns, lambda text: _log(f"warning: {text}"), tell
        )
        if listen is not None:
            _log(f"serving {_serve(listen, watcher.collector)}")
        while True:
            began = time.monotonic()
            watcher.look(is_only_look=once)
            if once:
                return
            time.sleep(max(began + interval_s - time.monotonic(), 0))


def hosts(
    folder: FolderArgument, limit: LimitOption = 20, format: FormatOption = Format.TABLE
) -> None:
    """Rank hosts and GPUs by the time that they cost, over all jobs' summaries."""
    from nccl_prof.reporters.hosts import show_hosts
    from nccl_prof.summaries.hosts import rank_hosts

    prepare_to_read(None, None)
    ranking = rank_hosts(folder)
    show(ranking, format, lambda terminal: show_hosts(terminal, ranking, limit))
