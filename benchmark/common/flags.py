"""Reads a tool's flags into a dataclass with tyro, in the ways that people type them."""

import difflib
from collections.abc import Sequence
from typing import Any, TypeVar, get_origin, get_type_hints

import tyro

from .errors import UserError, shortened

Options = TypeVar("Options")
LONGEST_WORD = 4096
HIGHEST_SEED = 2**32 - 2
BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def whole(low: int, high: int) -> Any:
    """Annotates a flag that takes a whole number in this range. 2e2 is one too."""

    def parse(words: list[str]) -> int:
        try:
            number = float(words[0])
        except ValueError:
            number = float("nan")
        if not (low <= number <= high and number.is_integer()):
            raise ValueError(f"must be a whole number from {low} to {high}")
        return int(number)

    return tyro.constructors.PrimitiveConstructorSpec(1, "N", parse, lambda _: True, lambda value: [str(value)])


def flag_name(word: str) -> str:
    return word.partition("=")[0].lstrip("-").replace("_", "-")


def comma_list(text: str) -> list[str]:
    """`a,b`, and `[a, b]` as Python and Hydra write it."""
    return text.strip("[]").replace(",", " ").split()


def unknown_flag(name: str, known: list[str], hints: dict[str, str], otherwise: str) -> UserError:
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
    remedy = hints.get(name) or (f"did you mean --{close[0]}?" if close else otherwise)
    return UserError(f"unknown option --{shortened(name)}; {remedy}")


def parse_flags(
    options: type[Options], argv: Sequence[str], hints: dict[str, str] | None = None, otherwise: str = "see --help"
) -> Options:
    """A tuple field gathers commas and repeats, and a bool field takes =false. `hints` answer other tools' flags."""
    if any(len(word) > LONGEST_WORD for word in argv):
        raise UserError(f"an argument is longer than {LONGEST_WORD:,} characters; shorten it")
    kinds = {flag_name(name): get_origin(hint) or hint for name, hint in get_type_hints(options).items()}
    kinds |= {f"no-{name}": bool for name, kind in kinds.items() if kind is bool} | {"help": None}
    words: list[str] = []
    lists: dict[str, list[str]] = {}
    rest = list(argv)
    while rest and rest[0] != "--":
        word = rest.pop(0)
        name, value = flag_name(word), word.partition("=")[2]
        completions = [known for known in kinds if known.startswith(name)]
        if word.startswith("--") and name not in kinds and name not in (hints or {}) and len(completions) == 1:
            name, word = completions[0], word.replace(word.partition("=")[0], f"--{completions[0]}", 1)  # an abbreviation
        if not word.startswith("--"):
            words.append(word)
        elif name not in kinds:
            raise unknown_flag(name, list(kinds), hints or {}, otherwise)
        elif kinds[name] is tuple:
            items = comma_list(value)
            while rest and not rest[0].startswith("--") and rest[0] != "-h":
                items += comma_list(rest.pop(0))
            if not items:
                raise UserError(f"--{name} needs at least one value")
            lists.setdefault(name, []).extend(items)
        elif kinds[name] is bool:
            if "=" not in word:
                value = rest.pop(0) if rest and rest[0].lower() in ("true", "false") else "true"
            if value.lower() not in BOOLEANS:
                raise UserError(f"--{name} must be true or false, not {shortened(value)!r}")
            switched_on = BOOLEANS[value.lower()] != name.startswith("no-")
            words.append(("--" if switched_on else "--no-") + name.removeprefix("no-"))
        else:
            words.append(word)
    for name, items in lists.items():
        words += [f"--{name}", *items]
    return tyro.cli(options, args=words + rest, config=(tyro.conf.DisallowNone,))
