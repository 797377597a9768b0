"""Reads tapes. A tape holds every call that NCCL made into a plugin, one JSON object per line."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nccl_base.errors import Error
from nccl_base.text_files import GZIP_MAGIC, JSON_SAMPLE_BYTES, open_text

Call = dict[str, Any]

# Real lines are under 500 characters, and gzip shrinks a real tape about tenfold. A file far beyond
# these is refused.
MAX_LINE_CHARACTERS = 16_384
MAX_EXPANSION = 200
# A call is a flat object, and deep nesting would overflow the JSON parser's stack.
MAX_NESTING = 8
# A blank line takes about as long to read as a call does, so it counts as this many characters.
_MIN_LINE_COST = 40
# This leaves room in 64 bits to add an offset to a time.
_MAX_TIME_NS = 2**62

_CALL_NAMES = ("init", "start", "state", "stop", "finalize")


def process_files(tape: Path) -> list[Path]:
    """List a tape's files. A tape is a folder with one file for each process, or a single file."""
    if not tape.exists():
        raise Error(f"{tape} does not exist.")
    if not tape.is_dir():
        return [tape]
    by_process = {
        path.name.lower().removesuffix(".gz"): path
        for path in sorted(tape.iterdir())
        if path.name.lower().endswith((".jsonl", ".jsonl.gz")) and not path.name.startswith(".")
    }
    if not by_process:
        raise Error(f"{tape} is not a tape: it holds no process-PID.jsonl.gz files.")
    return list(by_process.values())


class TapeFile:
    """Reads one process's calls. If the file ends in mid-line, it sets `cut_short` and stops."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.cut_short = False

    def error(self, line: int, problem: str) -> Error:
        return Error(f"{self.path}, line {line}: {problem}.")

    def calls(self) -> Iterator[tuple[int, Call]]:
        """Yield each call with its line number, after checking the keys that every call has."""
        for number, line in self._lines():
            if line.count("[") + line.count("{") > MAX_NESTING:
                raise self.error(number, "a call is a flat JSON object, and this is nested")
            try:
                call = json.loads(line)
            except ValueError as error:
                is_whole_line = line.endswith(("\n", "\r"))
                self.cut_short = not is_whole_line and line.startswith("{") and number > 1
                if self.cut_short:
                    return
                raise self.error(number, f"not JSON ({error.args[0].split(':')[0]})") from None
            if not isinstance(call, dict) or call.get("call") not in _CALL_NAMES:
                raise self.error(number, f'"call" must be one of {", ".join(_CALL_NAMES)}')
            if not isinstance(call.get("t"), int) or not 0 <= call["t"] < _MAX_TIME_NS:
                raise self.error(number, '"t" must be a time in whole nanoseconds')
            yield number, call

    def _lines(self) -> Iterator[tuple[int, str]]:
        """Yield each line that is not blank, with its number. Refuse a decompression bomb."""
        number = 0
        try:
            budget = MAX_EXPANSION * self.path.stat().st_size + MAX_LINE_CHARACTERS
            with self._open() as text:
                while line := text.readline(MAX_LINE_CHARACTERS + 1):
                    number += 1
                    budget -= max(len(line), _MIN_LINE_COST)
                    if len(line) > MAX_LINE_CHARACTERS:
                        raise self.error(number, f"longer than {MAX_LINE_CHARACTERS:,} characters")
                    if budget < 0:
                        raise self.error(number, f"expands more than {MAX_EXPANSION}-fold")
                    if line.strip():
                        yield number, line
        except EOFError:
            self.cut_short = True
        except (zlib.error, gzip.BadGzipFile) as error:
            raise self.error(number + 1, f"the compressed data is damaged ({error})") from None
        except UnicodeError:
            raise self.error(number + 1, "not text, so this is not a tape") from None
        except OSError as error:
            raise Error(f"cannot read {self.path}: {error.strerror}.") from None

    def _open(self) -> io.TextIOWrapper:
        with self.path.open("rb") as file:
            opener: Any = gzip.open if file.read(len(GZIP_MAGIC)) == GZIP_MAGIC else open
        with opener(self.path, "rb") as file:
            sample = file.read1(JSON_SAMPLE_BYTES)
        return open_text(opener(self.path, "rb"), sample, errors="strict")
