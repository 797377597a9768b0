"""Finds the launcher in a command, looking through wrappers such as `env` and `timeout`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath

from nccl_prof.launch import srun
from nccl_prof.launch.command_line import Launch, Option, Syntax, scan_options


@dataclass(frozen=True)
class _Wrapper:
    """A program that runs the rest of its command line as a command."""

    syntax: Syntax
    n_operands: int = 0  # Words between the options and the command, such as timeout's duration.


# Options that change the meaning of the remaining words, such as `env -S`, are left out on purpose.
_WRAPPERS = {
    "chrt": _Wrapper(Syntax("-b -f -i -o -r --batch --fifo --idle --other --rr"), n_operands=1),
    "env": _Wrapper(
        Syntax(
            "-i -v --debug --ignore-environment",
            "-C -u --chdir --unset",
            "--block-signal --default-signal --ignore-signal",
        )
    ),
    "ionice": _Wrapper(Syntax("-t --ignore", "-c -n --class --classdata")),
    "nice": _Wrapper(Syntax("-0 -1 -2 -3 -4 -5 -6 -7 -8 -9", "-n --adjustment")),
    "nohup": _Wrapper(Syntax()),
    "numactl": _Wrapper(
        Syntax(
            "-a -b -l --all --balancing --localalloc",
            "-C -N -P -c -i -m -p --cpubind --cpunodebind --interleave --membind --physcpubind "
            "--preferred --preferred-many",
        )
    ),
    "salloc": _Wrapper(srun.SYNTAX),  # Slurm's commands share one table of options.
    "setsid": _Wrapper(Syntax("-c -f -w --ctty --fork --wait")),
    "stdbuf": _Wrapper(Syntax("", "-e -i -o --error --input --output")),
    "taskset": _Wrapper(Syntax("-a -c --all-tasks --cpu-list"), n_operands=1),
    "time": _Wrapper(
        Syntax("-a -p -q -v --append --portability --quiet --verbose", "-f -o --format --output")
    ),
    "timeout": _Wrapper(
        Syntax("-f -p -v --foreground --preserve-status --verbose", "-k -s --kill-after --signal"),
        n_operands=1,
    ),
}


class _Conditions:
    """The environment and the working directory, as each `env` in a command changes them."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.environment = dict(environment)
        self.assigned: set[str] = set()
        self.directory = Path()

    def apply_option(self, option: Option) -> None:
        if option.name in ("-i", "--ignore-environment"):
            self.environment.clear()
        elif option.name in ("-u", "--unset"):
            self.environment.pop(option.value or "", None)
        elif option.name in ("-C", "--chdir"):
            self.directory /= option.value or ""

    def assign(self, word: str) -> None:
        name, _, value = word.partition("=")
        self.environment[name] = value
        self.assigned.add(name)


def _skip_wrappers(command: list[str], index: int, conditions: _Conditions) -> int:
    """Return the position of the first program, from `index` on, that is not a known wrapper.

    A wrapper with an unknown option counts as such a program. What each `env` on the way does is
    applied to `conditions`.
    """
    while index < len(command) and (name := PurePath(command[index]).name) in _WRAPPERS:
        scan = scan_options(command, index + 1, _WRAPPERS[name].syntax)
        if any(option.name is None for option in scan.options):
            break
        index = scan.end + _WRAPPERS[name].n_operands
        if name == "env":
            for option in scan.options:
                conditions.apply_option(option)
            while index < len(command) and "=" in command[index]:
                conditions.assign(command[index])
                index += 1
    return index


def find_launch(
    command: list[str], environment: Mapping[str, str], is_launcher: Callable[[str], bool]
) -> Launch | None:
    """Find the first word whose file name is a launcher's.

    The result is certain only if nothing but known wrappers stands in front of that word.
    """
    start = 0
    while start < len(command):
        conditions = _Conditions(environment)
        index = _skip_wrappers(command, start, conditions)
        if index < len(command) and is_launcher(PurePath(command[index]).name):
            return Launch(
                command[index],
                command[index + 1 :],
                conditions.environment,
                frozenset(conditions.assigned),
                conditions.directory,
                is_certain=start == 0,
            )
        start = index + 1
    return None
