"""Writes results as JSON."""

import dataclasses
import json
import math
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, TextIO

SCHEMA_VERSION = 1


def _plain(value: Any) -> Any:
    """Convert a value that the `json` module cannot encode by itself."""
    if dataclasses.is_dataclass(value):
        return vars(value)
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    return value.hex() if isinstance(value, bytes) else str(value)


def _finite(value: Any) -> Any:
    """Make a query's value valid JSON, which has no NaN or infinity, and only text for keys."""
    if isinstance(value, dict):
        return {str(key): _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_object(result: object, file: TextIO) -> None:
    """Write a dataclass or a dict as one line of JSON, with the schema's version added."""
    fields = result if isinstance(result, dict) else vars(result)
    print(json.dumps({"schema_version": SCHEMA_VERSION, **fields}, default=_plain), file=file)


def write_rows(batches: Iterator[list[dict[str, Any]]], file: TextIO) -> None:
    """Write all the batches as one JSON list, each as soon as it arrives."""
    items = (json.dumps(_finite(batch), default=_plain)[1:-1] for batch in batches)
    file.write("[" + next(items, ""))
    file.writelines(", " + each for each in items)
    file.write("]\n")
