"""Reads another program's command line, to find where its own options end."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Launch:
    """A launcher that was found in the job's command, and the conditions in which it starts."""

    program: str
    arguments: list[str]
    environment: Mapping[str, str]  # Includes the changes that `env` makes in front of it.
    assigned: frozenset[str]  # Variables that `env` sets, which overrides any value of ours.
    directory: Path
    # False if an unknown program comes earlier in the command. What looks like a launcher may then
    # be only an argument of that program.
    is_certain: bool


@dataclass(frozen=True)
class Syntax:
    """The options of a program that uses getopt_long and stops at its first operand.

    Each field lists options with their dashes, separated by white space.
    """

    no_value: str = ""
    required_value: str = ""
    optional_value: str = ""  # Such a value is always in the same word as its option.

    def names(self) -> list[str]:
        return f"{self.no_value} {self.required_value} {self.optional_value}".split()


@dataclass(frozen=True)
class Option:
    """One option that was found on a command line."""

    name: str | None  # The full name with its dashes, or None if the option is unknown.
    value: str | None
    index: int  # The position of the word that holds the value, or else of the option's word.


@dataclass(frozen=True)
class Scan:
    """The options that were found at the start of a command line."""

    options: list[Option]
    end: int  # The position of the first word that is not known to belong to the options.
    is_complete: bool  # False if the word at `end` may be the value of an unknown option.


def _long_option(word: str, index: int, syntax: Syntax) -> Option:
    given, equals, value = word.partition("=")
    names = syntax.names()
    matches = [given] if given in names else [name for name in names if name.startswith(given)]
    return Option(matches[0] if len(matches) == 1 else None, value if equals else None, index)


def _short_options(word: str, index: int, syntax: Syntax) -> Iterator[Option]:
    """Yield the options in a word such as -abc. One that takes a value gets the word's rest."""
    for position in range(1, len(word)):
        name = f"-{word[position]}"
        if name not in syntax.no_value.split():
            yield Option(
                name if name in syntax.names() else None, word[position + 1 :] or None, index
            )
            return
        yield Option(name, None, index)


def scan_options(words: Sequence[str], start: int, syntax: Syntax) -> Scan:
    """Read the options that begin at `words[start]`, by the rules of getopt_long.

    Long names may be abbreviated, short options may share a word, and a value may be joined to its
    option. Reading continues after an unknown option only where it is clear that no operand
    follows, so an operand is never mistaken for a value.
    """
    options: list[Option] = []
    index = start
    while index < len(words) and words[index].startswith("-") and words[index] != "-":
        word = words[index]
        if word == "--":
            return Scan(options, index + 1, is_complete=True)
        if word.startswith("--"):
            options.append(_long_option(word, index, syntax))
        else:
            options.extend(_short_options(word, index, syntax))
        index += 1
        last = options[-1]
        if last.value is not None or index == len(words):
            continue
        if last.name in syntax.required_value.split():
            options[-1] = Option(last.name, words[index], index)
            index += 1
        elif last.name is None and not words[index].startswith("-"):
            return Scan(options, index, is_complete=False)
    return Scan(options, index, is_complete=True)
