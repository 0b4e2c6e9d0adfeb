"""How every tool refuses bad input: one message, exit code 2, no traceback."""

import functools
import io
import re
import sys
from collections.abc import Callable


class UserError(Exception):
    """Something that the user can correct. The message names the cause and the remedy."""


def shortened(value: object, width: int = 80) -> str:
    """For quoting a user's value, which may have any length."""
    text = re.sub(r"[\ud800-\udc7f\udd00-\udfff]", "?", str(value))  # JSON can hold these, and no encoding can
    return text if len(text) <= width else f"{text[: width // 2]}...{text[-width // 2 :]}"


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
            print(f"error: {shortened(error, 1500)}", file=sys.stderr)
            sys.exit(2)
        except KeyboardInterrupt:
            sys.exit(130)

    return main
