"""Makes Open MPI's mpirun pass our variables to ranks on other hosts.

The usual way is the option -x. Up to version 4, Open MPI aborts a job that uses -x together with
the parameter `mca_base_env_list`, so if the job has such a list, we add to the list instead.
Where the words after `mpirun` may belong to another program, we only set environment variables.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from nccl_prof.launch.command_line import Launch

# A suffix may name a build, as in mpirun.openmpi.
LAUNCHER_NAME = re.compile(r"(mpirun|mpiexec|orterun|prterun)([.-].*)?")

_PREFIX = "OMPI_MCA_"
_LIST = "mca_base_env_list"
_DELIMITER = "mca_base_env_list_delimiter"
# Version 4 collects the -x lines of parameter files here. It can be combined with the option -x.
_X_LIST = "mca_base_env_list_internal"
# Version 5 passes on the variables that match these patterns.
_PATTERNS_VARIABLE = "PMIX_MCA_pmdl_ompi_include_envars"
_DEFAULT_PATTERNS = "OMPI_*,OPAL_*"

# Version 4 accepts every name after one dash or two, with no abbreviations or joined values.
_PARAMETER_OPTIONS = ("mca", "gmca")  # These take two values.
_FILE_OPTIONS = {"am": "mca_base_param_file_prefix", "tune": "mca_base_envar_file_prefix"}
_OPTION_WITH_VALUE = re.compile(
    r"""H|N|c|h|n|x|am|app|bind-to|cartofile|cf|cpu-list|cpu-set|cpus-per-proc|cpus-per-rank
    |debugger|default-hostfile|help|hnp|host|hostfile|launch-agent|machinefile|map-by|max-restarts
    |max-vm-size|np|npernode|npersocket|ompi-server|output-filename|path|personality|ppr|prefix
    |preload-files|rank-by|rankfile|report-events|report-pid|report-uri|rf|stdin|timeout|tune|wd
    |wdir|xml-file|xterm""",
    re.VERBOSE,
)
_SHORT_OPTIONS = re.compile(r"[HNVcdhnqsvx]+")  # These may share a word, as in -qn 2.
# `mpirun --version` and ompi_info take milliseconds, unless they are on a slow network file system.
_QUERY_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class _Parameter:
    """The value of an MCA parameter, which is Open MPI's name for a setting."""

    value: str
    is_final: bool  # The site's override file sets it, so users may not change it.


def _output_of(command: list[str], environment: Mapping[str, str], directory: Path) -> str:
    """Run a command, and return its output and errors together, or "" if it could not finish."""
    try:
        answer = subprocess.run(
            command,
            env=environment,
            cwd=directory,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_QUERY_TIMEOUT_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return os.fsdecode(answer.stdout + answer.stderr)


def _find_program(name: str, launch: Launch) -> Path | None:
    relative_to_job = str((launch.directory / name).absolute()) if "/" in name else name
    found = shutil.which(relative_to_job, path=launch.environment.get("PATH", os.defpath))
    return Path(found).absolute() if found else None


def _is_script(program: Path) -> bool:
    try:
        with program.open("rb") as file:
            return file.read(4) != b"\x7fELF"
    except OSError:
        return False  # A script that cannot be read cannot be run either.


def _own_options(arguments: list[str]) -> Iterator[tuple[str, int]]:
    """Yield the name of each option before the first program, and the position after its values."""
    index = 0
    while index < len(arguments) and arguments[index].startswith("-") and arguments[index] != "--":
        given = arguments[index].lstrip("-")
        index += 1
        for name in list(given) if _SHORT_OPTIONS.fullmatch(given) else [given]:
            if name in _PARAMETER_OPTIONS:
                index += 2
            elif _OPTION_WITH_VALUE.fullmatch(name):
                index += 1
            if index <= len(arguments):
                yield name, index


def _looks_like_a_launch(launch: Launch) -> bool:
    """Tell `mpirun ./app` and `mpirun -n 8 ./app` from `--launcher mpirun --mode test`.

    A program must follow, either directly or after one of mpirun's options. If we mistook an
    argument for a launch, our setting could conflict with a list that the job gives mpirun later.
    """
    has_own_option = False
    for index, word in enumerate(launch.arguments):
        if word.startswith("-"):
            name = word.lstrip("-")
            has_own_option |= name in _PARAMETER_OPTIONS or bool(_OPTION_WITH_VALUE.fullmatch(name))
        elif (index == 0 or has_own_option) and _find_program(word, launch):
            return True
    return False


def _command_line_parameters(arguments: list[str]) -> dict[str, str]:
    """Return the parameters that version 4 takes from its command line, as variables.

    It looks for them up to the first colon, even among the program's arguments.
    """
    variables = {}
    for word, first, second in zip(arguments, arguments[1:], arguments[2:], strict=False):
        if word.startswith(":"):
            break
        name = word.lstrip("-") if word.startswith("-") else ""
        if name in _PARAMETER_OPTIONS and first.isidentifier():
            variables[_PREFIX + first] = second
        elif name in _FILE_OPTIONS:
            variables[_PREFIX + _FILE_OPTIONS[name]] = first
    return variables


def _read_parameters(
    mpirun: Path, launch: Launch, variables: Mapping[str, str]
) -> dict[str, _Parameter]:
    """Return the MCA parameters that list variables to pass on, or {} if they cannot be read.

    They come from ompi_info, which finds the parameter files, and decides which one wins, with the
    same code as mpirun.
    """
    beside_mpirun = [str(program.with_name("ompi_info")) for program in (mpirun.resolve(), mpirun)]
    found = (_find_program(name, launch) for name in [*beside_mpirun, "ompi_info"])
    ompi_info = next(filter(None, found), None)
    if ompi_info is None:
        return {}
    output = _output_of(
        [str(ompi_info), "--param", "mca", "base", "--level", "9", "--internal", "--parsable"],
        # The answer needs no components, and loading them can take seconds.
        {**variables, f"{_PREFIX}mca_base_component_path": os.devnull},
        launch.directory,
    )
    parameters = {}
    for name in (_LIST, _DELIMITER, _X_LIST):
        fields = dict(re.findall(rf"^mca:mca:base:param:{name}:(\w+):(.*)$", output, re.MULTILINE))
        if "value" not in fields:
            return {}
        # ompi_info puts quotes around a value that contains a colon.
        value = fields["value"][1:-1] if ":" in fields["value"] else fields["value"]
        is_final = "openmpi-mca-params-override.conf:" in fields.get("source", "")
        parameters[name] = _Parameter(variables.get(_PREFIX + name, value), is_final)
    return parameters


def _with_x_options(arguments: list[str], names: list[str]) -> list[str]:
    """Add -x before each program's options. A colon separates programs wherever it stands."""
    # Version 5 lets our value win over one that the job sets itself, so leave out such names.
    set_by_job = {
        entry.partition("=")[0]
        for option, value in pairwise(arguments)
        if option in ("-x", _LIST)
        for entry in value.split(";")
        if "=" in entry
    }
    options = [word for name in names if name not in set_by_job for word in ("-x", name)]
    extended = []
    for previous, word in zip([":", *arguments], arguments, strict=False):
        if previous == ":" and word != ":":
            extended += options
        extended.append(word)
    return extended


class _Version4:
    """Passes variables on under Open MPI 4 or older, without a conflict with the job's own."""

    def __init__(self, launch: Launch, names: list[str], warn: Callable[[str], None]) -> None:
        self._launch, self._names, self._warn = launch, names, warn
        self._from_command = _command_line_parameters(launch.arguments)

    def forward(self, mpirun: Path, environment: dict[str, str]) -> list[str]:
        """Return mpirun's new arguments. This may set a parameter in `environment` instead."""
        launch = self._launch
        variables = {**launch.environment, **self._from_command}
        parameters = _read_parameters(mpirun, launch, variables)
        if not parameters:
            self._warn(f"ompi_info is missing or failed, so it is unknown whether {_LIST} is set")
            return launch.arguments
        # An empty variable conflicts with -x too, but an empty value in a file does not.
        if parameters[_LIST].value or _PREFIX + _LIST in variables:
            return self._extend_list(parameters[_LIST], parameters[_DELIMITER].value, environment)
        # With an application file, mpirun ignores -x on its command line.
        if launch.is_certain and "app" not in dict(_own_options(launch.arguments)):
            return _with_x_options(launch.arguments, self._names)
        self._set(_X_LIST, self._extended(parameters[_X_LIST].value, ";"), environment)
        return launch.arguments

    def _extend_list(
        self, current: _Parameter, delimiter: str, environment: dict[str, str]
    ) -> list[str]:
        """Add our names to the job's `mca_base_env_list`, and return mpirun's arguments."""
        arguments = list(self._launch.arguments)
        positions = [
            end - 1
            for name, end in _own_options(arguments)
            if name in _PARAMETER_OPTIONS and arguments[end - 2] == _LIST
        ]
        if current.is_final:
            self._warn(f"Open MPI's override file sets {_LIST}, so nothing can be added to it")
        elif len(delimiter) != 1:
            self._warn(f"{_DELIMITER} is not one character, so Open MPI ignores {_LIST}")
        elif self._launch.is_certain and positions:
            for index in positions:
                unquoted = re.sub(r'\A"(.*)"\Z', r"\1", arguments[index], flags=re.DOTALL)
                arguments[index] = self._extended(unquoted, delimiter)
        elif self._launch.is_certain and _PREFIX + _LIST not in self._from_command:
            arguments[:0] = ["--mca", _LIST, self._extended(current.value, delimiter)]
        else:
            self._set(_LIST, self._extended(current.value, delimiter), environment)
        return arguments

    def _set(self, parameter: str, value: str, environment: dict[str, str]) -> None:
        """Set a parameter in the environment, or warn if the command would override it."""
        variable = _PREFIX + parameter
        if variable in self._from_command or variable in self._launch.assigned:
            self._warn(f"{parameter} is set in words that may be another program's arguments")
        else:
            environment[variable] = value

    def _extended(self, job_list: str, delimiter: str) -> str:
        """Return the list with our entries first, since Open MPI stops at a name that is unset."""
        entries = []
        for name in self._names:
            value = self._launch.environment[name]
            # Open MPI garbles a value that contains "=" if the list gives only its name.
            entry = f"{name}={value}" if "=" in value else name
            if delimiter in entry:
                self._warn(f"{name} cannot be put in a list that is separated by {delimiter!r}")
            else:
                entries.append(entry)
        return delimiter.join(filter(None, [*entries, job_list]))


def forward(
    launch: Launch, environment: dict[str, str], names: list[str], warn: Callable[[str], None]
) -> list[str]:
    """Return mpirun's arguments so that it passes the names on, and update `environment`.

    Other launchers of the same name, such as MPICH's, pass on all variables and need no change.
    """
    mpirun = _find_program(launch.program, launch)
    if mpirun is None:
        return launch.arguments
    has_suffix = "." in mpirun.name or "-" in mpirun.name
    if _is_script(mpirun) and (has_suffix or not launch.is_certain):
        # A script such as mpirun.sh might start a job if we asked for its version. Its arguments
        # are its own, and the mpirun that it calls is most likely the one on the PATH.
        launch = replace(launch, is_certain=False)
        mpirun = _find_program("mpirun", launch)
        if mpirun is None or _is_script(mpirun):
            return launch.arguments
    if not launch.is_certain and not _looks_like_a_launch(launch):
        return launch.arguments
    version = _output_of([str(mpirun), "--version"], launch.environment, launch.directory)
    if re.search(r"OpenRTE|Spectrum MPI|Open MPI\) [1-4]\.", version):
        return _Version4(launch, names, warn).forward(mpirun, environment)
    # What remains is either another MPI, or Open MPI 5 or later.
    if not re.search(r"Open MPI|PRRTE", version):
        return launch.arguments
    if launch.is_certain:
        return _with_x_options(launch.arguments, names)
    patterns = environment.get(_PATTERNS_VARIABLE, _DEFAULT_PATTERNS)
    environment[_PATTERNS_VARIABLE] = ",".join([patterns, *names])
    return launch.arguments
