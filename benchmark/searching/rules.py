"""The search's hand-made rules. Each can be left out, and docs/results.md has what that costs."""

from typing import Literal, get_args

Rule = Literal[
    "familiar-skills",  # first try the skills that were trained on this very scene
    "near-skills",  # prefer skills whose own object stood near this one
    "moved-scenes",  # show any other skill the scene moved to where its own object stood
    "mirrored-scenes",  # and mirrored at random
    "goal-fitting",  # aim at the goal that best explains the rewards, and not at the skill's own
    "persistence",  # stay with a skill while it raises the reward, or holds the object
    "shortening",  # once the task is solved, look for a shorter way
]
ALL_RULES: frozenset[Rule] = frozenset(get_args(Rule))
