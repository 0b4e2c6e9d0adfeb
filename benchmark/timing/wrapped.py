"""A program: MT-SAC with a wrapper that does nothing. It replaces `make_env` on import, so that spawned workers do too."""

import gymnasium

from cleanmeta import mtsac_mt as script

bare_env = script.make_env
script.make_env = lambda task, args: gymnasium.Wrapper(bare_env(task, args))

if __name__ == "__main__":
    script.main()
