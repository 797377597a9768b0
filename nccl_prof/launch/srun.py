"""Makes srun pass our variables to its tasks. It passes all variables unless it is told not to."""

import re
from collections.abc import Callable, Iterator

from nccl_prof.launch.command_line import Launch, Scan, Syntax, scan_options

# The options of Slurm 20.02 to 26.05. The last lines of each of the first two lists are those of
# pyxis, the plugin that most GPU clusters use for containers.
SYNTAX = Syntax(
    no_value="""
        -E -H -O -Q -V -X -Z -h -l -s -u -v
        --async --consolidate-segments --contiguous --debugger-test --disable-status --exact --help
        --hold --interactive --label --multi-prog --no-allocate --overcommit --oversubscribe
        --parsable --preserve-env --quiet --quit-on-interrupt --reboot --spread-job
        --spread-segments --stepmgr --test-only --unbuffered --usage --use-min-nodes --verbose
        --version --wait-for-children --whole
        --container-entrypoint --container-entrypoint-log --container-mount-home
        --container-readonly --container-remap-root --container-writable --no-container-entrypoint
        --no-container-mount-home --no-container-remap-root
    """,
    required_value="""
        -A -B -C -D -F -G -J -L -M -N -S -T -W -b -c -d -e -i -m -n -o -p -q -r -t -w -x
        --accel-bind --account --acctg-freq --autocomplete --bb --bbf --bcast-exclude --begin
        --chdir --cluster --cluster-constraint --clusters --comment --constraint --container
        --container-id --container-type --context --core-spec --cores-per-socket --cpu-bind
        --cpu-freq --cpu_bind --cpus-per-gpu --cpus-per-task --deadline --delay-boot --dependency
        --distribution --epilog --error --exclude --export --extra --extra-node-info --gid
        --gpu-bind --gpu-freq --gpus --gpus-per-node --gpus-per-socket --gpus-per-task --gres
        --gres-flags --het-group --hint --ignore-signals --input --job-name --jobid --licenses
        --mail-type --mail-user --mcs-label --mem --mem-bind --mem-per-cpu --mem-per-gpu
        --mem-update --mincpus --mpi --msg-timeout --network --nodefile --nodelist --nodes --ntasks
        --ntasks-per-core --ntasks-per-gpu --ntasks-per-node --ntasks-per-socket --ntasks-per-tres
        --open-mode --output --pack-group --partition --power --prefer --priority --profile
        --prolog --qos --relative --reservation --resources --runtime --segment --signal
        --slurmd-debug --sockets-per-node --switches --task-epilog --task-prolog --tasks-per-node
        --thread-spec --threads --threads-per-core --time --time-min --tmp --treewidth --tres-bind
        --tres-per-task --uid --wait --wait-all-nodes --wckey
        --container-env --container-image --container-mounts --container-name --container-save
        --container-workdir
    """,
    optional_value="""
        -I -K -k
        --bcast --compress --exclusive --external-launcher --immediate --kill-on-bad-exit --nice
        --no-kill --oom-kill-step --overlap --propagate --pty --resv-ports --send-libs --x11
    """,
)
# These give the default for --export. The second outranks the first.
_EXPORT_VARIABLES = ("SLURM_EXPORT_ENV", "SRUN_EXPORT_ENV")
_EXPORT_VARIABLE = re.compile(rf"({'|'.join(_EXPORT_VARIABLES)})(_(HET|PACK)_GROUP_\d+)?")
# Commas separate the entries of an export list, except inside quotes.
_ENTRY = re.compile(r"""(?:"[^"]*"|'[^']*'|[^,])+""")


def _extended(export_list: str, names: list[str]) -> str:
    """Add the names to a value of --export, unless it passes them on already."""
    entries = []
    for entry in _ENTRY.findall(export_list):
        if entry.upper() == "ALL":
            return export_list
        if entry.upper() == "NONE":
            break  # srun ignores the rest of the list.
        if entry.upper() != "NIL":
            entries.append(entry)
    listed = {entry.partition("=")[0] for entry in entries}
    return ",".join(entries + [name for name in names if name not in listed])


def _components(arguments: list[str]) -> Iterator[tuple[int, Scan]]:
    """Yield the start and the options of each component of srun's command line.

    A heterogeneous job has several components, which are separated by ":".
    """
    start = 0
    while True:
        scan = scan_options(arguments, start, SYNTAX)
        yield start, scan
        if ":" not in arguments[scan.end :]:
            return
        start = arguments.index(":", scan.end) + 1


def _assigned_default(launch: Launch) -> str | None:
    """Return the default for --export if it comes from `env` in the job's command."""
    for variable in reversed(_EXPORT_VARIABLES):
        if variable in launch.environment:
            return launch.environment[variable] if variable in launch.assigned else None
    return None


def forward(
    launch: Launch, environment: dict[str, str], names: list[str], warn: Callable[[str], None]
) -> list[str]:
    """Return srun's arguments with the names in every export list, and update `environment`."""
    for variable in filter(_EXPORT_VARIABLE.fullmatch, environment):
        environment[variable] = _extended(environment[variable], names)
    default = _assigned_default(launch)
    arguments = list(launch.arguments)
    # From the last to the first, so that an insertion moves no word that is still to be changed.
    for start, scan in reversed(list(_components(launch.arguments))):
        exports = [option for option in scan.options if option.name == "--export"]
        for option in exports:
            if option.value is not None:
                prefix = arguments[option.index].removesuffix(option.value)
                arguments[option.index] = prefix + _extended(option.value, names)
        if not exports and default is not None and _extended(default, names) != default:
            arguments.insert(start, f"--export={_extended(default, names)}")
        unread = [] if scan.is_complete else launch.arguments[scan.end :]
        if any(word.partition("=")[0] == "--export" for word in unread):
            unknown = launch.arguments[scan.end - 1]
            warn(f"srun's option {unknown} is unknown, so an --export after it was left as it is")
    return arguments
