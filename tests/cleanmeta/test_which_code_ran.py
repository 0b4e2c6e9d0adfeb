"""A run records its code, and no other code passes for it."""

import hashlib
import shutil
from pathlib import Path

import pytest
from helpers import TINY, TINY_RUNS, contents, edited_copy, every_script, maml, read_config, train

from cleanmeta import mtsac_mt as sac

COMMENT = "import copy\n", "import copy  # mine\n"


def run_copy(copy, flags, folder, *more):
    return copy.train(copy.parse_args([*flags, "--run-dir", str(folder), *map(str, more)]))


def test_a_run_holds_its_script_and_loads_without_a_word(finished, capsys):
    source = Path(sac.__file__).read_bytes()
    assert (finished / "script.py").read_bytes() == source
    assert read_config(finished)["run"]["script_sha256"] == hashlib.sha256(source).hexdigest()
    sac.load_agent(finished)
    assert capsys.readouterr() == ("", "")


@every_script
def test_weights_that_other_code_trained_are_refused(script, tmp_path):
    other_activation = (
        "\n__all__ =",
        "\nnn = SimpleNamespace(**vars(nn) | {'ReLU': lambda *_, **__: torch.nn.Tanh()})\n__all__ =",
    )
    edit = ('"layers.1").tanh()', '"layers.1").relu()') if script is maml else other_activation
    copy = edited_copy(script, tmp_path / "tanh.py", edit)
    run_copy(copy, TINY_RUNS[script], tmp_path / "run", "--total-timesteps", 80)
    with pytest.raises(script.Refusal, match=f"actions differ.*--script {tmp_path / 'run/script.py'}"):
        script.load_agent(tmp_path / "run")
    assert copy.load_agent(tmp_path / "run")


@pytest.mark.parametrize(
    "edit",
    [
        ("15 * (item - hand)", "16 * (item - hand)"),
        ("100 * (hand - previous", "90 * (hand - previous"),
        ("self.steps % self.args.action_repeat == 0", "self.steps % 2 == 0"),
        ("args.actor_width, 2 * ACTION_DIM", "2 * args.actor_width, 2 * ACTION_DIM"),
    ],
    ids=["feature", "movement", "action repeat", "width"],
)
def test_any_change_to_acting_is_noticed(finished, tmp_path, edit):
    copy = edited_copy(sac, tmp_path / "mine.py", edit)
    with pytest.raises(copy.Refusal, match="--script .*script.py"):
        copy.load_agent(finished)


def test_resuming_with_a_changed_script_says_so_and_records_both(finished, tmp_path, capsys):
    run, copy = shutil.copytree(finished, tmp_path / "run"), edited_copy(sac, tmp_path / "mine.py", COMMENT)
    before = contents(run)
    run_copy(copy, TINY, run)
    assert contents(run) == before
    for budget in (880, 960):
        run_copy(copy, TINY, run, "--total-timesteps", budget)
    assert capsys.readouterr().err.count("differs from what trained") == 1
    code = [(part["sha256"], part["from_step"]) for part in read_config(run)["run"]["code"]]
    assert code == [(hashlib.sha256(sac.SOURCE).hexdigest(), 0), (hashlib.sha256(copy.SOURCE).hexdigest(), 800)]
    assert {path.read_bytes() for path in run.glob("script*.py")} == {sac.SOURCE, copy.SOURCE}


def test_a_checkpoint_that_does_not_fit_the_code_is_refused(finished, tmp_path, monkeypatch):
    run, mlp = shutil.copytree(finished, tmp_path / "run"), sac.mlp
    before = contents(run)
    monkeypatch.setattr(sac, "mlp", lambda inputs, width, *rest: mlp(inputs, 2 * width, *rest))
    with pytest.raises(sac.Refusal, match="does not fit this script"):
        train(run, "--total-timesteps", 880)
    assert contents(run) == before
