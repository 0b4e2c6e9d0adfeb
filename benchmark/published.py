"""Published success rates with v2 rewards, for reference lines. docs/mtsac.md gives the sources."""

from typing import NamedTuple


class Published(NamedTuple):
    method: str
    success: float
    steps: str


PUBLISHED = {
    "mt10": [Published("TOPPO", 0.972, "20M"), Published("MT-PPO", 0.852, "20M"), Published("MT-SAC", 0.683, "up to 500M")],
    "mt50": [Published("TOPPO", 0.909, "100M"), Published("MT-PPO", 0.785, "100M"), Published("MT-SAC", 0.385, "up to 500M")],
}
