"""Reads a pickle of plain data. No unpickler is used, so nothing can be imported or run."""

import pickletools
from typing import Any

from nccl_prof.importers.json_stream import MAX_DEPTH, TOO_DEEP
from nccl_prof.importers.problems import DamagedError, RefusedError
from nccl_prof.importers.unpacking import Stream

MAX_BYTES = 64 << 20  # A pickle is decoded in memory all at once, so its size is limited.

# These opcodes push their argument.
_LITERALS = {
    "BININT",
    "BININT1",
    "BININT2",
    "INT",
    "LONG",
    "LONG1",
    "BINFLOAT",
    "FLOAT",
    "BINUNICODE",
    "SHORT_BINUNICODE",
    "BINUNICODE8",
    "UNICODE",
    "BINBYTES",
    "SHORT_BINBYTES",
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
# How many items these opcodes take from the stack. Other builders take all since the last mark.
_N_ITEMS = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}
# For each opcode: the type of container that it fills, and whether it creates that container.
# Tuples become lists, as in JSON.
_BUILDERS: dict[str, tuple[type, bool]] = {
    **dict.fromkeys(("EMPTY_TUPLE", "TUPLE1", "TUPLE2", "TUPLE3", "TUPLE", "LIST"), (list, True)),
    **dict.fromkeys(("APPEND", "APPENDS"), (list, False)),
    **dict.fromkeys(("SETITEM", "SETITEMS"), (dict, False)),
    "DICT": (dict, True),
}


class _Interpreter:
    """Runs the opcodes of pickle's stack machine that build plain data, and refuses all others."""

    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._depths: dict[int, int] = {}  # By a container's id.

    def _build(self, opcode: str) -> None:
        """Move items from the stack into a list or a dict, and check how deeply it now nests."""
        kind, is_new = _BUILDERS[opcode]
        first = len(self.stack) - _N_ITEMS[opcode] if opcode in _N_ITEMS else self._marks.pop()
        items = self.stack[first:]
        del self.stack[first:]
        if is_new:
            self.stack.append(kind())
        container = self.stack[-1]
        if kind is list:
            list.extend(container, items)
        elif all(isinstance(key, str | int) for key in items[::2]):
            dict.update(container, zip(map(str, items[::2]), items[1::2], strict=True))
        inner = [self._depths.get(id(item), 1) for item in items if isinstance(item, list | dict)]
        depth = max(1 + max(inner, default=0), 1 if is_new else self._depths.get(id(container), 1))
        if depth > MAX_DEPTH:
            raise RefusedError(TOO_DEEP)
        self._depths[id(container)] = depth

    def run(self, opcode: str, argument: Any) -> None:
        if opcode in _LITERALS or opcode in _CONSTANTS:
            self.stack.append(_CONSTANTS.get(opcode, argument))
        elif opcode in ("BINGET", "LONG_BINGET", "GET"):
            self.stack.append(self._memo[argument])
        elif opcode in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
            self._memo[len(self._memo) if argument is None else argument] = self.stack[-1]
        elif opcode == "MARK":
            self._marks.append(len(self.stack))
            if len(self._marks) > MAX_DEPTH:
                raise RefusedError(TOO_DEEP)
        elif opcode in ("EMPTY_LIST", "EMPTY_DICT"):
            self.stack.append([] if opcode == "EMPTY_LIST" else {})
        elif opcode in _BUILDERS:
            self._build(opcode)
        elif opcode not in ("PROTO", "FRAME", "STOP"):
            raise RefusedError(
                f"it is a pickle with {opcode} in it, which could import or run code. "
                "Only pickles of plain data are read"
            )


def read_pickle(stream: Stream) -> Any:
    """Decode a pickle of plain data.

    Parts of the result may be shared, or contain themselves, so never walk all of it.
    """
    data = bytearray()
    for chunk in stream.chunks():
        data += chunk
        if len(data) > MAX_BYTES:
            raise RefusedError(f"it is a pickle of over {MAX_BYTES >> 20} MiB, which is the limit")
    interpreter = _Interpreter()
    try:
        for opcode, argument, _ in pickletools.genops(bytes(data)):
            interpreter.run(opcode.name, argument)
        return interpreter.stack.pop()
    except (ValueError, LookupError, TypeError, OverflowError):
        raise DamagedError("its pickle is cut off or broken") from None
