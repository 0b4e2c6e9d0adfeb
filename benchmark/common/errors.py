"""How every tool refuses bad input: one message, exit code 2, no traceback."""

import difflib
import functools
import io
import re
import signal
import sys
from collections.abc import Callable, Iterable

REFUSED = 2  # the exit code
LONGEST_MESSAGE = 1500
UNPRINTABLE_SURROGATES = r"[\ud800-\udc7f\udd00-\udfff]"  # JSON can hold these, and no encoding can


class UserError(Exception):
    """Something that the user can correct. The message names the cause and the remedy."""


def shortened(value: object, width: int = 80) -> str:
    """For quoting a user's value, which may have any length."""
    text = re.sub(UNPRINTABLE_SURROGATES, "?", str(value))
    if len(text) <= width:
        return text
    return f"{text[: width // 2]}...{text[-width // 2 :]}"


def nearest(word: str, choices: Iterable[str]) -> str:
    """The clause of a refusal that suggests the choice which `word` resembles. Empty if it resembles none."""
    matches = difflib.get_close_matches(word, list(choices), n=1)
    return f"; did you mean {matches[0]}?" if matches else ""


def command(tool: Callable[[], int | None]) -> Callable[[], None]:
    """Makes a tool's `main` exit with the code that it returns."""

    @functools.wraps(tool)
    def main() -> None:
        for stream in (sys.stdout, sys.stderr):  # under LC_ALL=C, or in a pipe on Windows, they cannot print every name
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors="surrogateescape")
        try:
            sys.exit(tool())
        except (UserError, OSError) as error:
            print(f"error: {shortened(error, LONGEST_MESSAGE)}", file=sys.stderr)
            sys.exit(REFUSED)
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)

    return main
