"""Reads a tool's flags with tyro, into a pydantic model or a dataclass."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar, get_origin, get_type_hints

import tyro
from tyro.constructors import PrimitiveConstructorSpec

from .errors import UserError, nearest, shortened

LONGEST_WORD = 4096
HIGHEST_SEED = 2**32 - 2
TRUTH_VALUES = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}

Options = TypeVar("Options")


class TypedFlag(NamedTuple):
    """A flag as it was typed, and the words between it and the next flag."""

    word: str
    following: list[str]


def whole(low: int, high: int) -> PrimitiveConstructorSpec[int]:
    """Annotates a flag that takes a whole number in this range. 2e2 is one too."""

    def parse(words: list[str]) -> int:
        number = float(words[0])
        if not (low <= number <= high and number.is_integer()):
            raise ValueError(f"must be a whole number from {low} to {high}")
        return int(number)

    return PrimitiveConstructorSpec(
        nargs=1,
        metavar="N",
        instance_from_str=parse,
        is_instance=lambda _: True,
        str_from_instance=lambda value: [str(value)],
    )


def flag_name(word: str) -> str:
    return word.partition("=")[0].lstrip("-").replace("_", "-")


def switch(name: str, is_on: bool) -> str:
    """The flag that gives a boolean this value. The name may itself be negated, as in `no-track`."""
    if is_on:
        return f"--{name}"
    if name.startswith("no-"):
        return f"--{name.removeprefix('no-')}"
    return f"--no-{name}"


def split_at_dashes(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """A tool's own words, and those after `--`, which are for a script."""
    words = list(argv)
    if "--" not in words:
        return words, []
    position = words.index("--")
    return words[:position], words[position + 1 :]


def typed_flags(argv: Sequence[str]) -> list[TypedFlag]:
    """The first has no word of its own, and holds what comes before any flag."""
    flags = [TypedFlag("", [])]
    for word in argv:
        if word.startswith("--") or word == "-h":
            flags.append(TypedFlag(word, []))
        else:
            flags[-1].following.append(word)
    return flags


def list_items(flag: TypedFlag) -> list[str]:
    """Those of `--flag a b`, `--flag=a,b` or `--flag [a, b]`."""
    joined = ",".join([flag.word.partition("=")[2], *flag.following])
    items = [item.strip("[] ") for item in joined.split(",")]
    return [item for item in items if item]


def boolean_words(flag: TypedFlag) -> list[str]:
    """Respells `--flag=false` and `--flag false` as `--no-flag`, and `--no-flag=false` as `--flag`."""
    name = flag_name(flag.word)
    if "=" in flag.word:
        value = flag.word.partition("=")[2]
        if value.lower() not in TRUTH_VALUES:
            raise UserError(f"--{name} takes true or false, not {shortened(value)!r}")
        return [switch(name, TRUTH_VALUES[value.lower()]), *flag.following]
    next_word = flag.following[0].lower() if flag.following else ""
    if next_word in TRUTH_VALUES and not next_word.isdigit():  # a folder may well be named 1
        return [switch(name, TRUTH_VALUES[next_word]), *flag.following[1:]]
    return [flag.word, *flag.following]


def parse_flags(options: type[Options], argv: Sequence[str], otherwise: str = "see --help") -> Options:
    """A tuple field gathers `a b`, `a,b` and repeats, and a bool field takes =false. `otherwise` answers an unknown flag."""
    if any(len(word) > LONGEST_WORD for word in argv):
        raise UserError(f"an argument is longer than {LONGEST_WORD:,} characters; shorten it")
    kinds = {flag_name(name): get_origin(hint) or hint for name, hint in get_type_hints(options).items()}
    kinds |= {f"no-{name}": bool for name, kind in kinds.items() if kind is bool}

    start, *flags = typed_flags(argv)
    words = start.following
    lists: dict[str, list[str]] = {}
    for flag in flags:
        name = flag_name(flag.word)
        if name not in [*kinds, "", "h", "help"]:
            hint = nearest(f"--{name}", [f"--{known}" for known in kinds])
            separator = " If not," if hint else ";"
            raise UserError(f"unknown option --{shortened(name)}{hint}{separator} {otherwise}")
        if kinds.get(name) is tuple:
            lists.setdefault(name, []).extend(list_items(flag))
        elif kinds.get(name) is bool:
            words += boolean_words(flag)
        else:
            words += [flag.word, *flag.following]
    for name, items in lists.items():
        if not items:
            raise UserError(f"--{name} needs at least one value")
        words += [f"--{name}", *items]
    return tyro.cli(options, args=words, config=(tyro.conf.DisallowNone,))
