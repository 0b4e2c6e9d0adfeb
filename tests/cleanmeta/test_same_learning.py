"""Today's scripts learn what those of release 0.3.0 learned, bit for bit, so the scores in benchmark/results stand.

Both versions train here, since the bits differ from one machine to the next.
"""

from pathlib import Path
from typing import get_args

import pytest
import torch
from helpers import TINY_RUNS, cw, maml, pearl, pebble, read_evals, rl2, sac, variants
from released.archive import import_released

RELEASE = "3ff24a3"
SCORES = ("env_steps", "protocol", "by_task", "return_by_task")
METHODS = {
    variants: ["--architecture soft-modules", "--architecture paco", "--architecture moore", "--pcgrad"],
    cw: ["--method finetune", "--method l2", "--method ewc", "--method packnet", "--method replay"],
    rl2: ["--traj-encoder rnn", "--traj-encoder mamba", "--traj-encoder ff"],
}
# The changelog's upgrade steps for the presets that have changed since. Their runs were trained again.
EARLIER_SAC = "--gamma 0.99 --steps-per-update 40 --priority-power 0 --next-state-weight 0"
EARLIER_DEFAULTS = {
    (sac, "--preset plain"): EARLIER_SAC,
    (variants, "--preset plain"): EARLIER_SAC,
    **{(variants, flags): EARLIER_SAC for flags in METHODS[variants]},
    (maml, "--preset plain"): "--adapt-episodes 2 --outer-episodes 8 --max-kl 0.02 --damping 0.01 --total-timesteps 2e6",
    (pearl, "--preset plain"): "--reward-scale 0.01 --gamma 0.99 --kl-weight 1e-4 --prior-episodes 1 --context-size 32 "
    "--steps-per-update 40",
    (rl2, "--preset plain"): "--no-whiten --no-scale-rewards --recall-stride 1 --attention-heads 2 --bins log --gammas 0.98 "
    "--n-step 4 --batch-size 30 --steps-per-update 40 --total-timesteps 5e6",
}


def case(script, flags, *marks):
    return pytest.param(script, flags.split(), id=f"{Path(script.__file__).stem} {flags}", marks=marks)


def cases():
    for script in TINY_RUNS:
        if script is pebble:  # that release did not have it
            continue
        for preset in get_args(script.Args.model_fields["preset"].annotation):
            yield case(script, f"--preset {preset}")
        for flags in METHODS.get(script, []):
            yield case(script, flags, pytest.mark.slow)


def leaves(value, path=""):
    """The numbers and tensors in nested dicts and lists, by their paths, in a form that == compares exactly."""
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {path: value.tolist() if isinstance(value, torch.Tensor) else value}
    found = {}
    for key, item in value.items():
        found |= leaves(item, f"{path}/{key}")
    return found


def trained(script, flags, folder):
    """The policy, the optimisers, the random numbers and the scores of a tiny run."""
    script.train(script.parse_args([*flags, "--num-workers", "0", "--run-dir", str(folder)]))
    state = torch.load(folder / "checkpoint.pt")["state"]
    state.pop("replay_chunks", None)  # the names of files
    scores = [{key: line[key] for key in SCORES} for line in read_evals(folder)]
    return leaves({"policy": torch.load(folder / "policy.pt"), "state": state, "scores": scores})


@pytest.mark.parametrize(("script", "flags"), list(cases()))
def test_a_short_run_is_the_same_as_the_releases(tmp_path, monkeypatch, script, flags):
    released = import_released(RELEASE, Path(script.__file__).stem, tmp_path, monkeypatch)
    upgrade_step = EARLIER_DEFAULTS.get((script, " ".join(flags)), "").split()
    flags = [*TINY_RUNS[script], *flags]
    expected = trained(released, flags, tmp_path / "released")
    found = trained(script, [*upgrade_step, *flags], tmp_path / "today")
    assert [path for path in expected if path not in found or found[path] != expected[path]] == []
