"""Published success rates with v2 rewards, for reference lines. docs/published.md gives the sources."""

from typing import NamedTuple


class Published(NamedTuple):
    method: str
    success: float
    steps: str = ""
    seeds: int | None = None
    cost: str = ""


# In meta-RL these are on the test split, after 10 episodes of adaptation.
PUBLISHED = {
    "mt10": [
        Published("TOPPO", 0.972, "20M", 10),
        Published("Multi-head SAC (35M parameters)", 0.937, "20M"),
        Published("MT-PPO", 0.852, "20M"),
        Published("MT-SAC", 0.683, "up to 500M"),
        Published("TE-PPO", 0.209, "up to 200M"),
    ],
    "mt50": [
        Published("TOPPO", 0.909, "100M", 10, "19.8 hours on a GPU and 16 cores"),
        Published("Multi-head SAC (35M parameters)", 0.825, "100M"),
        Published("MT-PPO", 0.785, "100M", None, "8.7 hours on a GPU and 16 cores"),
        Published("MT-SAC", 0.385, "up to 500M"),
        Published("TE-PPO", 0.118, "up to 500M"),
    ],
    "ml10": [Published("RL²", 0.358), Published("MAML", 0.316), Published("PEARL", 0.13)],
    "ml45": [Published("MAML", 0.399), Published("RL²", 0.333, "400M"), Published("PEARL", 0.22)],
}
PUBLISHED_ON_TRAINING_TASKS = {"ml10": [Published("RL²", 0.869)], "ml45": [Published("RL²", 0.7, "400M")]}
