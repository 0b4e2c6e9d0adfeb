"""The notes that stand beside a score: how the policy was trained and scored, where that is not what a reader expects."""

from ..common.errors import UserError
from ..common.simulator import TRAIN_TASKS, Goals
from .problem import Problem


def scoring_notes(problem: Problem) -> list[str]:
    """These hold for every agent that plays the problem."""
    notes = [f"scored in {problem.environment}"] if problem.environment else []
    return notes + [f"scored with {name}={value}" for name, value in problem.overrides.items()]


def reference_notes(problem: Problem) -> list[str]:
    reward_notes = [note for note in problem.config.conditions() if note.endswith("rewards")]
    return reward_notes + scoring_notes(problem)


def policy_notes(problem: Problem, goals: Goals, count: int, split: str, goal_seed: int, are_tasks_chosen: bool) -> list[str]:
    """Also says what the run or an ancestor trained on, among tasks and goals that a reader would take to be unseen."""
    config = problem.config
    record = config.run
    notes = config.conditions()
    if record.outside is not None:  # nothing is known of its training
        return notes
    notes.append(f"preset {config.preset_summary()}")

    seen_tasks = record.trained_tasks() & goals.keys()
    are_tasks_meant_to_be_new = split == "test" and record.test_tasks != record.train_tasks
    if problem.is_meta_rl and (are_tasks_chosen or (are_tasks_meant_to_be_new and seen_tasks)):
        notes.append(f"trained on {len(seen_tasks)} of these {len(goals)} tasks")

    is_own_seed = goal_seed == config.goal_seed
    are_goals_meant_to_be_new = split == "test" or not is_own_seed
    seen_goals = problem.trained_on(goals, count) if are_goals_meant_to_be_new else 0
    if seen_goals:
        is_suites_own_test = is_own_seed and config.benchmark in TRAIN_TASKS
        if split == "test" and not is_suites_own_test:
            raise UserError(f"the run or an ancestor trained on {seen_goals} of these test goals; give a distant --goal-seed")
        notes.append(f"trained on {seen_goals} of these goals")
    return notes + scoring_notes(problem)
