"""Plays episodes a batch at a time, until each task has its share."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator

from ..common.runs import GOALS_PER_TASK
from ..common.simulator import Goals, Start
from ..evaluating.recording import Episode

BATCH_SIZE = 50  # episodes that are played at once, and so are in memory


class Shares:
    """Each task walks through its goals. One that fails on all of them in a row is given up, and the others take its share."""

    def __init__(self, goals: Goals, total: int, successes_only: bool) -> None:
        self.goals = goals
        self.total = total  # for the tasks that are still going
        self.successes_only = successes_only
        self.going = list(goals)
        self.played: Counter[str] = Counter()
        self.kept: Counter[str] = Counter()
        self.failures: Counter[str] = Counter()  # in a row

    def missing(self) -> Counter[str]:
        """The first tasks get one more, if the total does not divide."""
        shares = {task: len(range(place, self.total, len(self.going))) for place, task in enumerate(self.going)}
        return Counter(shares) - self.kept

    def next_starts(self, missing: Counter[str]) -> list[Start]:
        starts = []
        for task in missing:
            tries = min(max(missing[task], self.failures[task]), BATCH_SIZE)  # more, after failures
            for number in range(self.played[task], self.played[task] + tries):
                starts.append(Start(task, self.goals[task][number % GOALS_PER_TASK], seed=number))
        return starts[:BATCH_SIZE]

    def keeps(self, episode: Episode) -> bool:
        """Counts the episode, and says whether it belongs in the dataset."""
        task = episode.start.task
        self.played[task] += 1
        if episode.solved_at is not None or not self.successes_only:
            self.failures[task] = 0
            self.kept[task] += 1
            return True
        self.failures[task] += 1
        if self.failures[task] == GOALS_PER_TASK:
            print(f"warning: gave up on {task}, which failed on {GOALS_PER_TASK} goals in a row", file=sys.stderr)
            self.going.remove(task)
            self.total -= self.kept[task]
        return False

    def fill(self, play: Callable[[list[Start]], list[Episode]]) -> Iterator[Episode]:
        while missing := self.missing():
            for episode in play(self.next_starts(missing)):
                task = episode.start.task
                if missing[task] and task in self.going and self.keeps(episode):
                    missing[task] -= 1
                    yield episode
