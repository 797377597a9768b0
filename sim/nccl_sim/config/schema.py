"""Validates tables of settings against dataclasses, with pydantic.

A dataclass declares each key once: its name, its type, and in `Annotated` how to parse it.

    @dataclass
    class Job:
        name: Annotated[str, ParsedBy(text)] = field(metadata={"example": '"train"'})
        step: Annotated[Sequence[Step], TableList()] | None = None

A field with no default is required, and has an example for the error that says so. pydantic walks
the nested tables and lists, builds the dataclasses, and reports the path to the first mistake.

pydantic is slow to import, and most users of the dataclasses never validate one. So it is imported
only inside functions, and the markers here stand in for its `PlainValidator` and `WrapValidator`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Annotated, Any, TypeVar, cast, get_args

from nccl_base.errors import Error
from nccl_sim.config.place import Place
from nccl_sim.config.values import MAX_SHOWN_CHARS, closest_name, plain, shown, suggestion

if TYPE_CHECKING:
    from pydantic import GetCoreSchemaHandler, TypeAdapter, ValidationInfo
    from pydantic_core import CoreSchema

_T = TypeVar("_T")
_Validator = Callable[[Any], Any]


class _InvalidError(ValueError):
    """This carries our message through pydantic, which adds the path to any ValueError."""

    def __init__(self, problem: str, key: str | None = None) -> None:
        super().__init__(problem, key)
        self.problem = problem
        self.key = key  # Only if the mistake is in a table's key, and not in a value.


class _UnknownKeyError(_InvalidError):
    def __init__(self, key: str, names: Collection[str]) -> None:
        super().__init__(f"there is no such key. {suggestion(key, names)}", key[:MAX_SHOWN_CHARS])
        self.is_misspelling = closest_name(key, names) is not None


@dataclass
class _Progress:
    """Counts the tables in lists during one validation, by dataclass, for `check_limits`."""

    n_open: Counter[type] = field(default_factory=Counter)  # The current depth of nesting.
    n_seen: Counter[type] = field(default_factory=Counter)  # All tables so far.


@dataclass(frozen=True)
class ParsedBy:
    """Marks a field whose value is replaced by `parse(value)`, which may raise an Error."""

    parse: Callable[[Any], Any]

    def __get_pydantic_core_schema__(self, source: Any, _: GetCoreSchemaHandler) -> CoreSchema:
        from pydantic_core import core_schema

        return core_schema.no_info_plain_validator_function(partial(_call, self.parse))


# Marks a field whose valid values depend on other fields, such as a rank on the size of the job.
# It passes through unchanged, and the code that reads it must check it.
CHECKED_LATER = ParsedBy(lambda value: value)


@dataclass(frozen=True)
class KeysOf:
    """Marks a table whose keys are the fields of `table_class`, ignoring case and separators."""

    table_class: type

    def __get_pydantic_core_schema__(self, source: Any, inner: GetCoreSchemaHandler) -> CoreSchema:
        from pydantic_core import core_schema

        return core_schema.no_info_wrap_validator_function(
            partial(_validate_table, self.table_class), inner(source)
        )


@dataclass(frozen=True)
class TableList:
    """Marks a `Sequence` of dataclasses. A single table counts as a list of one."""

    # If given, this is called before each table is read, and raises an Error to stop there. It gets
    # the number of such tables around this one, and the number so far.
    check_limits: Callable[[int, int], None] | None = None

    def __get_pydantic_core_schema__(self, source: Any, inner: GetCoreSchemaHandler) -> CoreSchema:
        from pydantic_core import core_schema

        (table_class,) = get_args(source)
        table = core_schema.with_info_wrap_validator_function(
            partial(self._validate_item, table_class), inner.generate_schema(table_class)
        )
        tables = core_schema.list_schema(table, strict=True, fail_fast=True)
        return core_schema.no_info_before_validator_function(_as_list, tables)

    def _validate_item(
        self, table_class: type, table: Any, validate_fields: _Validator, info: ValidationInfo
    ) -> Any:
        """Count one table of the list, check the limits, and then validate the table."""
        progress = info.context
        assert isinstance(progress, _Progress)
        progress.n_seen[table_class] += 1
        if self.check_limits:
            _call(self.check_limits, progress.n_open[table_class], progress.n_seen[table_class])
        progress.n_open[table_class] += 1
        try:
            return _validate_table(table_class, table, validate_fields)
        finally:
            progress.n_open[table_class] -= 1


def _call(check: Callable[..., _T], *arguments: Any) -> _T:
    """Call one of our checks, and turn its Error into an exception that pydantic passes on."""
    try:
        return check(*arguments)
    except Error as error:
        raise _InvalidError(str(error)) from None


def _is_table(value: Any) -> bool:
    return isinstance(value, Mapping) or (is_dataclass(value) and not isinstance(value, type))


def _as_list(value: Any) -> Any:
    if _is_table(value):
        return [value]
    return list(value) if isinstance(value, tuple) else value


@cache
def _field_names(table_class: type) -> dict[str, str]:
    """Map each field's name, without its case and separators, to the name itself."""
    return {plain(each.name): each.name for each in fields(table_class)}


def _by_field_name(table: Any, table_class: type) -> dict[str, Any]:
    """Spell a table's keys as the fields are spelled, and drop the values that are None."""
    if not _is_table(table):
        raise _InvalidError(f"{shown(table)} is not a table of keys and values.")
    names = _field_names(table_class)
    values = {}
    for key, value in (table if isinstance(table, Mapping) else vars(table)).items():
        name = names.get(plain(key))
        if name is None:
            raise _UnknownKeyError(key, names.values())
        if name in values:
            raise _InvalidError(f"{name} is given twice. Keep one.", key)
        if value is not None:
            values[name] = value
    return values


def _validate_table(table_class: type, table: Any, validate_fields: _Validator) -> Any:
    """Match a table's keys, let pydantic validate it, and give an example for a missing key."""
    from pydantic import ValidationError

    try:
        return validate_fields(_by_field_name(table, table_class))
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"] != "missing":
            raise
        (missing,) = (each for each in fields(table_class) if (each.name,) == first["loc"])
        example = f"{missing.name} = {missing.metadata['example']}"
        raise _InvalidError(f"{missing.name} is missing. Add it, as in {example}.") from None


def _error_at(place: Place, invalid: _InvalidError) -> Error:
    """Turn a failed check into an Error for the user, which names its place."""
    problem = invalid.problem
    # In TOML, every key below a heading belongs to that heading's table.
    if isinstance(invalid, _UnknownKeyError) and not invalid.is_misspelling and place.path:
        problem += " A key of the whole file goes above the first heading."
    return place.error(problem, invalid.key)


@cache
def _adapter(table_class: type) -> TypeAdapter[Any]:
    from pydantic import TypeAdapter

    annotated: Any = Annotated[table_class, KeysOf(table_class)]
    return TypeAdapter(annotated)


def validate(table_class: type[_T], table: Any, place: Place) -> _T:
    """Build a `table_class` with parsed values, from a mapping or from an unchecked dataclass.

    Raises an Error for the first mistake. `place` says where the table was written.
    """
    from pydantic import ValidationError

    adapter = _adapter(cast(type, table_class))
    try:
        validated: _T = adapter.validate_python(table, context=_Progress())
    except ValidationError as error:
        first = error.errors()[0]
        place = place.below(*first["loc"])
        if first["type"] == "list_type":
            heading = f"[[{first['loc'][-1]}]]"
            raise place.error(f"this is a list of tables, each under {heading}.") from None
        raise _error_at(place, first["ctx"]["error"]) from None
    return validated


def match_keys(table_class: type, table: Any, place: Place) -> dict[str, Any]:
    """Check only a table's keys. Return its unchecked values by the names of their fields."""
    try:
        return _by_field_name(table, table_class)
    except _InvalidError as invalid:
        raise _error_at(place, invalid) from None


def given_keys(table: Any) -> list[str]:
    """List the fields of a dataclass that are not None."""
    return [key for key, value in vars(table).items() if value is not None]


def allow_only(keys: Collection[str], table: Any, place: Place, what: str) -> None:
    """Refuse any other key in a dataclass. `what` names its kind, such as "a step of compute"."""
    for key in given_keys(table):
        if key not in keys:
            raise place.error(f"{what} takes no {key}. It takes {', '.join(keys)}.", key)
