"""Finds and parses the TOML files of workloads and machines."""

import logging
import re
from pathlib import Path
from typing import Any

from nccl_base.errors import Error
from nccl_base.text_files import REPLACEMENT, WINDOWS_1252, read_text
from nccl_sim.config.place import Place, find_lines
from nccl_sim.config.values import plain, shown, whole

MAX_FILE_BYTES = 4 << 20
# This limits brackets within brackets, and the parts of a dotted key.
MAX_NESTING = 16
# A file may name a base, which may name another. The limit also ends a cycle of bases.
MAX_BASES = 8
# `format` is the version of a file's layout. Any plausible one is parsed, so that a newer file gets
# the advice to upgrade.
_MAX_FORMAT = 10**6

_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\\n]|\\.)*"|\'[^\'\n]*\'|#.*')
_BRACKET_OR_DEEP_KEY = re.compile(rf"[\[\]{{}}]|(?:\.[\w\s-]*){{{MAX_NESTING}}}")
_CURLY_QUOTE = re.compile("[\u201c\u201d\u2018\u2019]")
_UNQUOTED_VALUE = re.compile(r"""\s*(?P<key>[\w-]+)\s*=\s*(?P<value>[^\s"'\[{#][^#]*)""")
_PARSER_MESSAGE = re.compile(r"(?P<problem>.*) \(at line (?P<line>\d+), column \d+\)", re.DOTALL)


def find_file(name: str, shipped_folder: Path, what: str, relative_to: Path) -> Path:
    """Return the user's file of this name, or else the one that comes with nccl-prof.

    `what` names the kind of file for an error, such as "a workload".
    """
    path = relative_to / Path(name).expanduser()
    shipped = {plain(file.stem): file for file in sorted(shipped_folder.glob("*.toml"))}
    is_shipped = plain(name) in shipped
    try:
        # A folder, such as the output of an earlier run, does not hide a shipped file.
        if path.exists() and not (is_shipped and path.is_dir()):
            return path
    except OSError as error:
        raise Error(f"cannot read {shown(name)}: {error.strerror}.") from None
    if not is_shipped:
        names = ", ".join(file.stem for file in shipped.values())
        raise Error(f"{path} does not exist, and is not {what} that comes with nccl-prof: {names}.")
    return shipped[plain(name)]


def read_toml(path: Path, what: str, newest_format: int) -> tuple[dict[str, Any], Place]:
    """Parse a file and check its `format`. Return its other values unchecked, and their place.

    `what` names the kind of file, such as "a workload".
    """
    file = read_text(path, MAX_FILE_BYTES, what)
    _check_nesting(file.text, path)
    values = _parse(file.text, path)
    is_guessed = file.encoding == WINDOWS_1252 or REPLACEMENT in file.text
    if is_guessed and not repr(values).isascii():
        logging.getLogger(__name__).warning(
            "warning: %s is not valid UTF-8, so its encoding was guessed. If a name from it "
            "looks wrong, save the file as UTF-8.",
            path,
        )
    place = Place(str(path), lines=find_lines(file.text, MAX_NESTING))
    # This comes before validation, since a later format may have keys that we do not know.
    with place.checking("format"):
        if whole(1, _MAX_FORMAT)(values.pop("format", 1)) > newest_format:
            raise Error("a later nccl-prof wrote this. Upgrade to read it.")
    return values, place


def _check_nesting(source: str, path: Path) -> None:
    """Refuse deep nesting before the parser spends time and stack on it."""
    depth = 0
    for number, line in enumerate(source.split("\n"), 1):
        for token in _BRACKET_OR_DEEP_KEY.findall(_STRING_OR_COMMENT.sub("", line)):
            if token in ("[", "{"):
                depth += 1
            elif token in ("]", "}"):
                depth -= 1
            if depth > MAX_NESTING or token.startswith("."):
                raise Error(f"{path}, line {number}: nested more than {MAX_NESTING} deep.")


def _parse(source: str, path: Path) -> dict[str, Any]:
    import tomli

    try:
        return tomli.loads(source)
    except ValueError as error:
        message = _PARSER_MESSAGE.fullmatch(str(error))
        if message is None:
            raise Error(f"{path}: this is not TOML ({str(error)[:100]}).") from None
        problem, number = message["problem"], int(message["line"])
        advice = _syntax_advice(problem, source.split("\n")[number - 1])
        raise Error(f"{path}, line {number}: this is not TOML ({problem}). {advice}") from None


def _syntax_advice(problem: str, line: str) -> str:
    """Guess how to fix a line that the parser refused."""
    if problem.startswith("Cannot"):  # As in "Cannot overwrite a value".
        return "Give a key once, and start each step with [[step]]."
    if _CURLY_QUOTE.search(line):
        return 'Use plain quotes, ".'
    if match := _UNQUOTED_VALUE.match(line):
        return f'Text needs quotes, as in {match["key"]} = "{match["value"].strip()[:40]}".'
    return "Each line is a key = value, or a heading such as [[step]]."
