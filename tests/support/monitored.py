"""Lets finished traces grow as if their jobs were running, and runs a monitor on them."""

import os
import time

import duckdb

from nccl_prof.monitor.service import Monitor


class Growing:
    """Copies a finished trace to another folder, a share at a time."""

    def __init__(self, whole, folder):
        self.folder = folder
        self._files = {file.name: file.read_bytes() for file in sorted(whole.glob("*.ncclprof"))}

    def grow(self, share):
        self.folder.mkdir(parents=True, exist_ok=True)
        for lag, (name, data) in enumerate(self._files.items()):
            end = int(len(data) * share) - 37 * (lag % 4) * (share < 1)
            with (self.folder / name).open("ab") as file:
                file.write(data[file.tell() : max(end, 0)])


class Watcher(Monitor):
    """Is a monitor that keeps its warnings and its news."""

    def __init__(self, root, hang_timeout_s=20, keep_s=None):
        self.warnings, self.news = [], []
        keep_ns = None if keep_s is None else keep_s * 10**9
        super().__init__(
            root, hang_timeout_s * 10**9, keep_ns, self.warnings.append, self.news.append
        )

    def samples(self, name):
        families = self.collector.collect()
        return [s for family in families for s in family.samples if s.name == f"nccl_prof_{name}"]

    def total(self, name):
        return sum(sample.value for sample in self.samples(name))


def summarise(root, **options):
    watcher = Watcher(root, **options)
    watcher.look(is_only_look=True)
    watcher.close()
    return watcher


def stored(root, columns, rest=""):
    """Read the summaries with DuckDB alone."""
    files = f"read_parquet('{root}/**/*.summary.parquet')"
    return duckdb.connect().execute(f"SELECT {columns} FROM {files} {rest}").fetchall()


def make_old(folder, seconds):
    for file in folder.rglob("*.ncclprof"):
        os.utime(file, (time.time() - seconds,) * 2, follow_symlinks=False)


def split_by_node(whole, root):
    """Move each node's files to a folder of its own, and return those folders."""
    for file in whole.glob("*.ncclprof"):
        (folder := root / file.name.partition("-")[0]).mkdir(parents=True, exist_ok=True)
        file.rename(folder / file.name)
    return sorted(root.iterdir())
