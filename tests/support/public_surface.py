"""Lists the names that users' programs may rely on, one on each line.

Run this file to add new names to pinned/surface.txt. It never removes a line, because a name that
has been released must keep working.
"""

import dataclasses
import inspect
import sys
import typing

import typer.main

import nccl_prof
import nccl_prof.gpu
import nccl_prof.results
import nccl_sim
import nccl_sim.devices
from nccl_prof.commands.app import app
from programs import ROOT

PINNED = ROOT / "tests" / "pinned" / "surface.txt"
MODULES = (nccl_prof, nccl_prof.gpu, nccl_sim, nccl_sim.devices)
PUBLIC_TABLES = """
    SELECT table_name, column_name, data_type FROM information_schema.columns
    WHERE NOT starts_with(table_name, 'raw_')"""


def names_visible_from(thing):
    """Return the names that its annotations may use, including those imported only for mypy."""
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("nccl_")]
    modules.append(inspect.getmodule(thing))
    return {name: value for module in modules for name, value in vars(module).items()}


def result_fields(path, annotation):
    """List a result's fields by the path along which a program reaches them."""
    if dataclasses.is_dataclass(annotation):
        hints = typing.get_type_hints(annotation, names_visible_from(annotation))
        for name, inner in hints.items():
            if not name.startswith("_"):
                yield f"result {path}.{name}"
                yield from result_fields(f"{path}.{name}", inner)
    for inner in typing.get_args(annotation):
        yield from result_fields(path, inner)


def function_names(path, function):
    signature = inspect.signature(function)
    parameters = [each for each in signature.parameters.values() if each.name != "self"]
    for position, parameter in enumerate(parameters):
        is_positional = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        yield f"argument {path} {parameter.name}" + (f" at {position}" if is_positional else "")
    returned = signature.return_annotation
    if isinstance(returned, str):
        returned = names_visible_from(function).get(returned)
    yield from result_fields(f"{path}()", returned)


def class_names(path, cls):
    if dataclasses.is_dataclass(cls):
        yield from function_names(path, cls)
    for name, member in inspect.getmembers(cls):
        if not name.startswith("_") and not hasattr(Exception, name):
            yield f"name {path}.{name}"
            if inspect.isfunction(member):
                yield from function_names(f"{path}.{name}", member)


def python_names():
    # The fields of these classes are listed with the functions that return them.
    yield from (f"name nccl_prof.results.{name}" for name in nccl_prof.results.__all__)
    for module in MODULES:
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            yield f"name {path}"
            if inspect.isclass(value):
                yield from class_names(path, value)
            elif inspect.isfunction(value):
                yield from function_names(path, value)


def command_names():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"command {name}"
        for parameter in command.params:
            yield from (f"option {name} {flag}" for flag in parameter.opts if flag.startswith("-"))


def column_names():
    with nccl_prof.open(ROOT / "tests" / "samples" / "format-1", cache=False) as trace:
        for row in trace.query(PUBLIC_TABLES):
            yield "column {table_name}.{column_name} {data_type}".format(**row)


def current_names():
    return {*python_names(), *command_names(), *column_names()}


def pinned_names():
    return set(PINNED.read_text().splitlines())


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned_names() | current_names())))
