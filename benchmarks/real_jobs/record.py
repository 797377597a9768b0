"""Records real NCCL jobs with known faults on one GPU, to test the diagnosis against.

    python benchmarks/real_jobs/record.py OUTPUT 'threads-*' 'torch-*' --nccl libnccl.so.2

Each job gets a folder OUTPUT/JOB with its trace and a truth.json. The truth comes from the injected
fault and from the job's own step times, which are kept in OUTPUT/JOB.steps.json. A fault's cost is
measured against the same workload's healthy job, which is recorded first unless OUTPUT has it.

Thread jobs need CuPy and NCCL 2.30 or later. The others need PyTorch, and use its own NCCL.
Jobs run one at a time, and nothing else should use the GPU.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from fnmatch import fnmatch
from pathlib import Path

from faults import HEALTHY
from jobs import JOBS, Job

# A smaller difference between two runs is too noisy to be a truth.
MIN_COST_SHARE = 0.08
# PyTorch's first steps load kernels and open connections, which takes a different time in each run.
TORCH_WARM_UP_STEPS = 2
SETTINGS = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",
    "OMP_NUM_THREADS": "1",
}
# Ranks in one process deadlock unless all their kernels can be on the GPU at once.
THREAD_SETTINGS = {
    "NCCL_MULTI_RANK_GPU_ENABLE": "1",
    "NCCL_MAX_CTAS": "4",
    "NCCL_RUNTIME_CONNECT": "0",
    "CUDA_DEVICE_MAX_CONNECTIONS": "32",
    "CUDA_MODULE_LOADING": "EAGER",
}


def measure_cost_ns(job: Job, steps_ns: list[int], healthy_steps_ns: list[int]) -> int:
    """Return how much longer the job's steps took than they would have without the fault.

    Two launches of one workload can differ in speed: by 2% with threads, and by 90% with processes
    that take turns at the GPU. The healthy times are therefore scaled to match this launch, on the
    steps that the fault does not affect. If it affects every step, they are used as they are.
    """
    steps = range(0 if job.workload.uses_threads else TORCH_WARM_UP_STEPS, len(steps_ns))
    ratios = [
        steps_ns[step] / healthy_steps_ns[step]
        for step in steps
        if not any(job.fault.affects(rank, step) for rank in range(job.workload.n_ranks))
    ]
    scale = statistics.median(ratios) if ratios else 1
    return round(sum(steps_ns[step] - scale * healthy_steps_ns[step] for step in steps))


def make_truth(job: Job, steps_ns: list[int], healthy_steps_ns: list[int]) -> dict:
    """Return the contents of truth.json."""
    truth = job.fault.truth()
    if job.workload.has_steps:
        truth |= {"n_steps": len(steps_ns), "step_p50_ns": round(statistics.median(steps_ns))}
    if job.fault is not HEALTHY:
        truth["all_clear"] = False
        cost_ns = measure_cost_ns(job, steps_ns, healthy_steps_ns)
        if cost_ns > MIN_COST_SHARE * sum(steps_ns):
            truth["cost_ns"] = cost_ns
    elif job.workload.uses_threads:
        truth["all_clear"] = True
    return truth


def steps_file(output: Path, name: str) -> Path:
    return output / f"{name}.steps.json"


def run_all(command: list, environments: list[dict[str, str]], timeout_s: int) -> bool:
    """Run the command once in each environment, and return whether all succeeded in time."""
    deadline = time.monotonic() + timeout_s
    processes = [subprocess.Popen(command, env=environment) for environment in environments]
    try:
        return all(process.wait(deadline - time.monotonic()) == 0 for process in processes)
    except subprocess.TimeoutExpired:
        return False
    finally:
        for process in processes:
            process.kill()
            process.wait()


def run_job(name: str, options: argparse.Namespace) -> bool:
    """Run a job under the plugin, and return whether it ended normally and in time."""
    workload = JOBS[name].workload
    script = Path(__file__).with_name("thread_job.py" if workload.uses_threads else "torch_job.py")
    n_steps = options.steps or workload.n_steps
    command = [sys.executable, script, name, str(n_steps), steps_file(options.output, name)]
    environment = os.environ | SETTINGS
    environment["NCCL_PROFILER_PLUGIN"] = str(options.plugin.absolute())
    environment["NCCL_PROF_DIR"] = str((options.output / name).absolute())
    if workload.uses_threads:
        return run_all([*command, options.nccl], [environment | THREAD_SETTINGS], options.timeout)
    # NCCL lets processes share a GPU only if it takes them for different hosts.
    environments = [
        environment | {"NCCL_HOSTID": f"rank{rank}", "RANK": str(rank), "LOCAL_RANK": "0"}
        for rank in range(workload.n_ranks)
    ]
    with tempfile.TemporaryDirectory() as scratch:
        return run_all([*command, Path(scratch) / "rendezvous"], environments, options.timeout)


def record(name: str, options: argparse.Namespace) -> bool:
    """Record a job and write its truth, replacing any earlier recording of it."""
    job, output, started = JOBS[name], options.output, time.monotonic()
    healthy_file = steps_file(output, job.workload.healthy_job)
    if job.fault is not HEALTHY and not healthy_file.exists():
        print(f"{name}: skipped, since its healthy job failed", flush=True)
        return False
    shutil.rmtree(output / name, ignore_errors=True)
    (output / name).mkdir(parents=True)
    if not run_job(name, options):
        steps_file(output, name).unlink(missing_ok=True)
        print(f"{name}: failed, or ran for over {options.timeout} s", flush=True)
        return False
    steps_ns = json.loads(steps_file(output, name).read_text())
    truth = make_truth(job, steps_ns, json.loads(healthy_file.read_text()))
    (output / name / "truth.json").write_text(json.dumps(truth, indent=1) + "\n")
    print(f"{name}: recorded in {time.monotonic() - started:.0f} s", flush=True)
    return True


def select_jobs(patterns: list[str], output: Path) -> list[str]:
    """Return the jobs that match, and the healthy jobs that they need, in the order to run."""
    chosen = {name for name in JOBS if any(fnmatch(name, pattern) for pattern in patterns)}
    healthy = {JOBS[name].workload.healthy_job for name in chosen}
    chosen |= {name for name in healthy if not steps_file(output, name).exists()}
    return [name for name in JOBS if name in chosen]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path, help="the folder for the recordings")
    parser.add_argument("jobs", nargs="+", help="names from jobs.py, or patterns such as 'torch-*'")
    parser.add_argument("--nccl", default="libnccl.so.2", help="the library for thread jobs")
    parser.add_argument("--plugin", type=Path, help="the plugin; by default, nccl-prof's own")
    parser.add_argument("--timeout", type=int, default=240, help="seconds allowed for each job")
    parser.add_argument("--steps", type=int, help="run only this many steps, as a smoke test")
    options = parser.parse_args()
    names = select_jobs(options.jobs, options.output)
    if not names:
        parser.error(f"No job matches. The jobs are {', '.join(JOBS)}.")
    if options.plugin is None:
        import nccl_prof  # With --plugin, the package need not be installed.

        options.plugin = Path(nccl_prof.plugin_path())
    failed = [name for name in names if not record(name, options)]
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
