"""The success rates of papers, with v2 rewards. docs/results.md gives the sources."""

from typing import NamedTuple


class Published(NamedTuple):
    """One paper's score on one benchmark."""

    method: str
    success: float
    statistic: str
    steps: str = ""  # empty if the paper does not say


BEST = "best over training"
ADAPTED = f"test split after 10 episodes, {BEST}"
PUBLISHED = {
    "mt10": [
        Published("TOPPO", 0.972, "mean", "20M"),
        Published("Multi-head SAC, 35M parameters", 0.937, "interquartile mean", "20M"),
        Published("MT-PPO without LayerNorm or PopArt", 0.852, "mean", "20M"),
        Published("MT-SAC", 0.683, BEST, "up to 500M"),
        Published("TE-PPO", 0.209, BEST, "up to 200M"),
    ],
    "mt50": [
        Published("TOPPO", 0.909, "mean", "100M"),
        Published("Multi-head SAC, 35M parameters", 0.825, "interquartile mean", "100M"),
        Published("MT-PPO without LayerNorm or PopArt", 0.785, "mean", "100M"),
        Published("MT-SAC", 0.385, BEST, "up to 500M"),
        Published("TE-PPO", 0.118, BEST, "up to 500M"),
    ],
    "ml10": [
        Published("RL², scored with rewards", 0.358, ADAPTED),
        Published("MAML", 0.316, ADAPTED),
        Published("PEARL", 0.13, ADAPTED),
    ],
    "ml45": [
        Published("MAML", 0.399, ADAPTED),
        Published("RL², scored with rewards", 0.333, ADAPTED, "400M"),
        Published("PEARL", 0.22, ADAPTED),
    ],
}
