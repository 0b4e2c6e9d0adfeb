"""The template's public names: a simulator that plays any script's `make_env`. No other tool module imports the template."""

import metaworld

from cleanmeta.template import *  # noqa: F403

SUITES = {name.lower(): list(getattr(metaworld.env_dict, f"{name}_V3")) for name in ("MT10", "MT25", "MT50")}
