"""The template learns, and the changes that docs/modifying.md makes to it take effect."""

import re

import numpy as np
import pytest
import torch
from helpers import ROOT, TINY_ON_POLICY, edited_copy, learned, read_config, train_with

from cleanmeta import template


def documented_edits(title):
    page = (ROOT / "docs/modifying.md").read_text(encoding="utf-8")
    diff = re.search(rf"### {title}\n.*?```diff\n(.*?)```", page, re.DOTALL)[1]
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        yield tuple("".join(line[1:] for line in lines if line[0] != other_side) for other_side in "+-")


@pytest.fixture
def changed(tmp_path):
    def train_copy(title, *flags):
        copy = edited_copy(template, tmp_path / "mine.py", *documented_edits(title))
        return copy, copy.train(copy.parse_args([*TINY_ON_POLICY, "--run-dir", str(tmp_path / "run"), *flags]))

    return train_copy


def test_advantages_match_numbers_worked_by_hand():
    reward = torch.tensor([[4.0, 0, 0, 0], [0, 4, 7, 7]])  # returns 4, 2 and 0, 4 in one task; a tie in the other
    args = template.Args(gamma=0.5, action_repeat=1, envs_per_task=2)
    assert template.advantages(reward, args).tolist() == [[1, -1, 0, 0], [-1, 1, 0, 0]]


def test_it_improves_on_reach(tmp_path):
    flags = "--final-eval-goals 10 --eval-episode-length 100 --eval-every 0 --device cpu --run-dir".split()
    before, after = (
        template.train(template.parse_args([*flags, str(tmp_path), "--total-timesteps", steps])) for steps in ("1", "4e4")
    )
    assert before["success"] <= 0.2 and after["success"] >= 0.5 and after["return"] > 1.5 * before["return"]


def test_a_reward_wrapper(changed, tmp_path):
    copy, result = changed("A reward wrapper")
    assert "ActionPenalty" in read_config(tmp_path / "run")["run"]["environment"]
    agent, returns = copy.load_agent(tmp_path / "run"), []
    (task,), (goals,) = template.make_tasks(["reach-v3"], 42, True, False)  # without the wrapper
    for goal in goals[:2]:
        episode, total = task.reset(goal), 0
        agent.reset(np.ones(1, bool))
        for _ in range(12):
            action = agent.eval_action(np.append(episode.obs, [1, 0])[None])[0]
            total += task.step(episode, action)[0] - np.square(action).sum()
        returns.append(total)
    assert result["return_by_task"]["reach-v3"] == pytest.approx(np.mean(returns), abs=0.01)


def test_a_new_loss_term(changed, tmp_path):
    copy, _ = changed("A new loss term", "--calm", "100", "--learning-rate", "5e-3")
    train_with(template, tmp_path / "original", "--learning-rate", "5e-3")
    obs = np.append(np.zeros(39), [1, 0])[None]
    calm, original = copy.load_agent(tmp_path / "run"), template.load_agent(tmp_path / "original")
    assert np.square(calm.eval_action(obs)).sum() < 0.8 * np.square(original.eval_action(obs)).sum()
    assert read_config(tmp_path / "run")["run"]["departures"]["calm"] == 100


def test_another_network(changed, tmp_path):
    changed("Another network")
    train_with(template, tmp_path / "original")
    assert learned(tmp_path / "run")["policy"] != learned(tmp_path / "original")["policy"]
    with pytest.raises(template.Refusal, match="--script"):
        template.load_agent(tmp_path / "run")
