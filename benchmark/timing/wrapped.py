"""A program: MT-SAC with a wrapper that does nothing."""

import gymnasium

from cleanmeta import mtsac_mt as script

bare_env = script.make_env


def wrapped_env(task: str, args: script.Args) -> gymnasium.Env:
    return gymnasium.Wrapper(bare_env(task, args))


script.make_env = wrapped_env  # as a user's file does it; on import, so that spawned workers have it too

if __name__ == "__main__":
    script.main()
