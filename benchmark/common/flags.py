"""Reads a tool's flags with tyro, into a pydantic model or a dataclass."""

from collections.abc import Sequence
from typing import Any, TypeVar, get_origin, get_type_hints

import tyro

from .errors import UserError, shortened

Options = TypeVar("Options")
LONGEST_WORD = 4096
HIGHEST_SEED = 2**32 - 2


def whole(low: int, high: int) -> Any:
    """Annotates a flag that takes a whole number in this range. 2e2 is one too."""

    def parse(words: list[str]) -> int:
        number = float(words[0])
        if not (low <= number <= high and number.is_integer()):
            raise ValueError(f"must be a whole number from {low} to {high}")
        return int(number)

    return tyro.constructors.PrimitiveConstructorSpec(1, "N", parse, lambda _: True, lambda value: [str(value)])


def flag_name(word: str) -> str:
    return word.partition("=")[0].lstrip("-").replace("_", "-")


def parse_flags(options: type[Options], argv: Sequence[str], otherwise: str = "see --help") -> Options:
    """A tuple field gathers `a b`, `a,b` and repeats, and a bool field takes =false. `otherwise` answers an unknown flag."""
    if any(len(word) > LONGEST_WORD for word in argv):
        raise UserError(f"an argument is longer than {LONGEST_WORD:,} characters; shorten it")
    kinds = {flag_name(name): get_origin(hint) or hint for name, hint in get_type_hints(options).items()}
    words: list[str] = []
    lists: dict[str, list[str]] = {}
    name = ""  # of the latest flag
    for word in argv:
        value = word
        if word.startswith("--") or word == "-h":
            name = flag_name(word)
            value = word.partition("=")[2]
        if name.removeprefix("no-") not in [*kinds, "", "h", "help"]:
            raise UserError(f"unknown option --{shortened(name)}; {otherwise}")
        if kinds.get(name) is tuple:
            lists.setdefault(name, []).extend(filter(None, (item.strip("[] ") for item in value.split(","))))
        elif kinds.get(name) is bool and value.lower() in ("true", "false"):
            words.append(f"--{name}" if value.lower() == "true" else f"--no-{name}")
        else:
            words.append(word)
    for name, items in lists.items():
        if not items:
            raise UserError(f"--{name} needs at least one value")
        words += [f"--{name}", *items]
    return tyro.cli(options, args=words, config=(tyro.conf.DisallowNone,))
