"""Adapts a multi-task policy to hidden goals and unseen tasks by a search over its skills, and scores that search.

python benchmark/skill_search.py benchmark/results/mtsac_mt/ml10-train/seed1

It follows Meta-World's official meta-RL protocol, and leaves its scores in RUN/scores for report.py. Any evaluator can play
the agent that load_agent(RUN) gives. Documentation: docs/skill_search.md.
"""

if not __package__:  # run as a file, or loaded by its path as an agent
    import sys
    from pathlib import Path

    folder = Path(__file__).resolve().parent
    is_installed = (folder.parent / "mtsac_mt.py").exists()
    __package__ = "cleanmeta.benchmark" if is_installed else "benchmark"
    __spec__ = None  # type: ignore[assignment]  # it would disagree with that package
    sys.path.insert(0, str(folder.parents[is_installed]))

import sys
from pathlib import Path

from .common.errors import UserError, command
from .common.flags import parse_flags
from .searching.agent import SkillSearchAgent
from .searching.command import SearchOptions, score_run
from .searching.problems import open_trained

__all__ = ["load_agent", "main"]


class Options(SearchOptions):
    __doc__ = __doc__


def load_agent(run_dir: str | Path | None, script: str | None = None) -> SkillSearchAgent:
    """The search around the policy of a multi-task run. `script` is as the flag --script."""
    if run_dir is None:
        raise UserError("skill search needs a policy; give the folder of a multi-task run")
    trained = open_trained(Path(run_dir).expanduser(), script)
    agent = SkillSearchAgent(trained.policy, trained.examples)
    agent.trained_tasks = trained.problem.config.run.trained_tasks()
    return agent


@command
def main() -> None:
    score_run(parse_flags(Options, sys.argv[1:]))


if __name__ == "__main__":
    main()
