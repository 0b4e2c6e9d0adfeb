"""How much of this machine a tool may use."""

import os

import joblib


def usable_cores() -> int:
    """Some clusters grant a Slurm job a few cores without binding it to them, so that it sees them all."""
    visible = joblib.cpu_count()
    granted = os.environ.get("SLURM_CPUS_PER_TASK", "")
    if granted.isdecimal() and int(granted) > 0:
        return min(visible, int(granted))
    return visible
