"""How every tool refuses bad input: one message, exit code 2, no traceback."""

import functools
import sys
from collections.abc import Callable


class UserError(Exception):
    """Something that the user can correct. The message names the cause and the remedy."""


def command(tool: Callable[[], int | None]) -> Callable[[], None]:
    """Makes a tool's `main` exit with the code that it returns."""

    @functools.wraps(tool)
    def main() -> None:
        try:
            sys.exit(tool())
        except (UserError, OSError) as error:
            print(f"error: {error}", file=sys.stderr)
            sys.exit(2)
        except KeyboardInterrupt:
            sys.exit(130)

    return main
