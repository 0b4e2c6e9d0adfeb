"""Names each experiment by what sets it apart from the others in the report."""

import json
from collections import Counter

from ..common.errors import shortened
from ..common.files import Json
from ..common.tables import readable
from .runs import Run

DERIVED = ("protocol", "goals", "environment", "training_environment", "scored_tasks")  # named if no setting explains them
LONGEST_TITLE = 300


def method_words(method: Json) -> list[str]:
    if method.get("true_rewards"):  # PEBBLE's other choices then do nothing
        return ["true_rewards"]
    words = []
    for name, value in method.items():
        if value is True:
            words.append(name)
        elif value and isinstance(value, int):
            words.append(f"{name}={value}")
        elif value:
            words.append(str(value))
    return words


def title(run: Run) -> str:
    """The part of a name that does not depend on the other experiments."""
    config = run.config
    subject = config.tasks[0] if len(config.tasks) == 1 else config.benchmark
    text = shortened(" ".join([config.exp_name, subject, *method_words(config.run.method)]), LONGEST_TITLE)
    if run.saved_at is not None:
        text += f" at step {run.saved_at:,}"
    if config.conditions():
        text += f" ({', '.join(config.conditions())})"
    return text


class Namesakes:
    """The settings of the experiments that share a title. What differs among them is worked out once, for all."""

    def __init__(self, members: list[Json]) -> None:
        names = dict.fromkeys(name for settings in members for name in settings)
        self.differing = [name for name in names if len({values(settings, [name]) for settings in members}) > 1]
        self.explicit = [
            name for name in self.differing if name not in DERIVED and all(name in settings for settings in members)
        ]
        self.by_preset = Counter(values(settings, ["preset"]) for settings in members)
        self.by_explicit = Counter(values(settings, self.explicit) for settings in members)

    def telling_settings(self, settings: Json, departures: Json) -> list[str]:
        """The shortest of three lists that tells this member from the others."""
        if self.by_preset[values(settings, ["preset"])] == 1:  # it stands for all the flags that it sets
            return [name for name in self.differing if name in ("preset", "code", "mujoco", *departures)]
        if self.by_explicit[values(settings, self.explicit)] == 1:
            return self.explicit
        return self.differing


def values(settings: Json, names: list[str]) -> str:
    """As text, since a setting may be a list, and a set cannot hold one."""
    return json.dumps([settings.get(name) for name in names], sort_keys=True)


def experiment_names(runs: list[Run], identities: list[Json]) -> list[str]:
    """Given one run of each experiment, and the settings that its seeds share."""
    titles = [title(run) for run in runs]
    members: dict[str, list[Json]] = {}
    for text, settings in zip(titles, identities, strict=True):
        members.setdefault(text, []).append(settings)
    namesakes = {text: Namesakes(settings) for text, settings in members.items()}

    names = []
    for run, text, settings in zip(runs, titles, identities, strict=True):
        telling = namesakes[text].telling_settings(settings, run.config.run.departures)
        details = [f"{name}={shortened(settings.get(name))}" for name in telling]
        names.append(readable(" ".join([text, *details])))
    return names
