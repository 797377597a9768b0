"""Reads JSON one value at a time.

In this way a large file takes little memory, and a truncated file can be read up to its end.
"""

import json
import re
from collections.abc import Iterator, Set
from itertools import chain
from typing import Any

from nccl_prof.importers.problems import DamagedError, RefusedError
from nccl_prof.importers.unpacking import Stream

MAX_DEPTH = 64  # A log cannot be trusted, and deep nesting could exhaust Python's stack.
MAX_VALUE_CHARACTERS = 16 << 20  # The limit for one line, event or entry.
TOO_DEEP = f"it nests over {MAX_DEPTH} deep, which is the limit"
_TOO_LONG = f"one line or entry is over {MAX_VALUE_CHARACTERS >> 20} MiB long, which is the limit"
_NOT_SPACE = re.compile(r"\S")
_PIECE_OF_AN_OBJECT = re.compile(r'[{}]|":')
# A broken record fails once for each object that it leaves open. Each failure may scan the line.
_MAX_FAILURES_IN_A_LINE = 64
_MAX_TOKEN_LENGTH = 64  # No number, escape sequence or keyword is longer.
# Kineto writes tabs and line ends into names as they are.
_DECODER = json.JSONDecoder(strict=False)


def _containers_in(value: object) -> list[object]:
    inside = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [each for each in inside if isinstance(each, dict | list)]


def _decode(text: str, start: int) -> tuple[Any, int]:
    """Decode the value at `start`, and check its depth. Return it and the position after it."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise RefusedError(TOO_DEEP) from None
    # Counting brackets is quick. Only a value with many of them has to be walked.
    if text.count("[", start, end) + text.count("{", start, end) > MAX_DEPTH:
        level = [value]
        for _ in range(MAX_DEPTH):
            level = [each for outer in level for each in _containers_in(outer)]
        if level:
            raise RefusedError(TOO_DEEP)
    return value, end


def _records_in(line: str, keys: Set[str]) -> Iterator[dict[str, Any] | None]:
    """Yield each whole record in a line, wherever it starts.

    None is yielded for the remains of a broken record, and for a line with no record. Other text
    between the records is skipped.
    """
    last_end = position = n_failures = 0
    while (start := line.find("{", position)) >= 0 and n_failures < _MAX_FAILURES_IN_A_LINE:
        try:
            decoded, position = _decode(line, start)
        except ValueError:
            position, n_failures = start + 1, n_failures + 1
            continue
        if not keys.isdisjoint(decoded):
            if _PIECE_OF_AN_OBJECT.search(line, last_end, start):
                yield None
            yield decoded
            last_end = position
    if last_end == 0 or _PIECE_OF_AN_OBJECT.search(line, last_end):
        yield None


def records_by_line(stream: Stream, keys: Set[str]) -> Iterator[dict[str, Any] | None]:
    """Read JSON lines, in which a record is an object that has one of these keys.

    A line may hold several records, and text such as a launcher's tag. None stands for a broken
    record, or for a line with no record.
    """
    rest = ""
    for text in chain(stream.texts(), "\n"):
        *lines, rest = (rest + text).split("\n")
        if len(rest) > MAX_VALUE_CHARACTERS:
            raise RefusedError(_TOO_LONG)
        for line in filter(str.strip, lines):
            yield from _records_in(line, keys)


class Document:
    """Steps through one large JSON value, and holds only a part of its text in memory.

    Its methods raise DamagedError where the text ends early or stops being JSON.
    """

    def __init__(self, stream: Stream) -> None:
        self._texts, self._text, self._position = stream.texts(), "", 0

    def _read_more(self) -> bool:
        """Read more text, and return whether there was any.

        The unparsed text is at least doubled, so that a long value is parsed only a few times.
        """
        parts = [self._text[self._position :]]
        if len(parts[0]) > MAX_VALUE_CHARACTERS:
            raise RefusedError(_TOO_LONG)
        for text in self._texts:
            parts.append(text)
            if sum(map(len, parts)) > 2 * len(parts[0]):
                break
        self._text, self._position = "".join(parts), 0
        return len(parts) > 1

    def peek(self) -> str:
        """Skip white space, and return the next character without consuming it."""
        while not (found := _NOT_SPACE.search(self._text, self._position)):
            self._position = len(self._text)
            if not self._read_more():
                raise DamagedError("it is cut off")
        self._position = found.start()
        return found[0]

    def _skip(self, character: str) -> bool:
        """Consume the next character if it is this one, and return whether it was."""
        is_there = self.peek() == character
        if is_there:
            self._position += 1
        return is_there

    def _expect(self, character: str) -> None:
        if not self._skip(character):
            raise DamagedError(f"its JSON has {self.peek()!r} where {character!r} should be")

    def value(self) -> Any:
        """Read the next value whole."""
        self.peek()
        # A number must not be cut where a chunk ends.
        while len(self._text) - self._position < _MAX_TOKEN_LENGTH and self._read_more():
            pass
        while True:
            try:
                value, self._position = _decode(self._text, self._position)
                return value
            except ValueError as error:
                # An error near the end, or in an open string, may only mean that more must be read.
                n_left = len(self._text) - getattr(error, "pos", 0)
                is_syntax_error = n_left > _MAX_TOKEN_LENGTH and "Unterminated" not in str(error)
                if is_syntax_error or not self._read_more():
                    raise DamagedError("its JSON is cut off or broken") from None

    def _elements(self, opening: str, closing: str) -> Iterator[None]:
        """Yield once for each element of an array or object. The caller must then read it."""
        self._expect(opening)
        while not self._skip(closing):
            yield
            self._skip(",")

    def keys(self) -> Iterator[str]:
        """Yield the keys of the next object. The caller must read each key's value in turn."""
        for _ in self._elements("{", "}"):
            key = self.value()
            self._expect(":")
            yield key if isinstance(key, str) else ""

    def items(self) -> Iterator[Any]:
        """Yield the items of the next array."""
        return (self.value() for _ in self._elements("[", "]"))
