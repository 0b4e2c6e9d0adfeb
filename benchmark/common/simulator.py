"""The template's simulator, which plays any script's `make_env`. No other tool module imports the template."""

from cleanmeta.template import (
    SUITES,
    Args,
    Refusal,
    Simulator,
    VectorEnv,
    build_env,
    check_env,
    draw_goals,
    evaluate,
    lean_env,
    make_env,
)

__all__ = ["SUITES", "Args", "Refusal", "Simulator", "VectorEnv"]
__all__ += ["build_env", "check_env", "draw_goals", "evaluate", "lean_env", "make_env"]
