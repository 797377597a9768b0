"""Records where a setting was written, so that an error can name its file, line and key."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from nccl_base.errors import Error

# The keys and list indexes that lead to a value, such as ("step", 2, "bytes").
KeyPath = tuple[str | int, ...]

_HEADING = re.compile(r"\s*\[(?P<is_list>\[?)(?P<name>[^\]]*)\]")
_KEY = re.compile(r"""\s*["']?(?P<name>[\w-]+)["']?\s*=""")


@dataclass(frozen=True)
class Place:
    """A place identifies one table, in a file or in a Python object."""

    source: str  # A file's name, or words such as "the options".
    path: KeyPath = ()
    lines: Mapping[KeyPath, int] = field(default_factory=dict, repr=False)  # From `find_lines`.

    def below(self, *path: str | int) -> "Place":
        """Return the place of a table inside this one."""
        return Place(self.source, (*self.path, *path), self.lines)

    def error(self, problem: str, key: str | None = None) -> Error:
        """Make an error such as "job.toml, line 7, step 2, bytes: <problem>"."""
        path = self.path if key is None else (*self.path, key)
        where = self.source
        if line := self._line_of(path):
            where += f", line {line}"
        for part in path:
            where += f" {part + 1}" if isinstance(part, int) else f", {part}"
        return Error(f"{where}: {problem}")

    @contextmanager
    def checking(self, key: str) -> Iterator[None]:
        """Add this place and `key` to any Error that the block raises."""
        try:
            yield
        except Error as error:
            raise self.error(str(error), key) from None

    def _line_of(self, path: KeyPath) -> int | None:
        """Return the line of `path`, or else that of the nearest table around it."""
        for length in range(len(path), 0, -1):
            if line := self.lines.get(_line_key(path[:length])):
                return line
        return None


def _line_key(path: KeyPath) -> KeyPath:
    """Return the key under which the line of `path` is stored.

    Each index 0 is dropped, so that a single [step] is found like the first [[step]] of a list.
    """
    return tuple(part for part in path if part != 0)


def find_lines(source: str, max_nesting: int) -> dict[KeyPath, int]:
    """Find the line of each heading in TOML text, and of each key that starts a line.

    The TOML parser keeps no line numbers, so this scans the text a second time.
    """
    lines: dict[KeyPath, int] = {}
    last_index: dict[KeyPath, int] = {}  # For each list of tables.
    table: KeyPath = ()
    for number, line in enumerate(source.split("\n"), 1):
        heading = _HEADING.match(line)
        if heading and heading["name"].count(".") < max_nesting:
            *parents, name = (part.strip(" \"'").lower() for part in heading["name"].split("."))
            table = ()
            for parent in parents:
                table = (*table, parent)
                if table in last_index:
                    table = (*table, last_index[table])
            table = (*table, name)
            if heading["is_list"]:
                last_index[table] = last_index.get(table, -1) + 1
                table = (*table, last_index[table])
            lines.setdefault(_line_key(table), number)
        elif key := _KEY.match(line):
            for spelling in (key["name"], key["name"].lower().replace("-", "_")):
                lines.setdefault(_line_key((*table, spelling)), number)
    return lines
