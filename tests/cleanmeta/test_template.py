"""The template learns."""

import torch

from cleanmeta import template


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
