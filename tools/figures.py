"""The figures of docs/results.md, drawn by the same code as the reports' own."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmark.reporting.drawing import STYLE, Looks, captioned
from benchmark.reporting.figures import draw_curves, final_task_figure, overall_figure, per_task_figure, skill_search_figure
from benchmark.reporting.groups import Group, by_split

from .committed_runs import load
from .meta_rl_tables import RL2, RL2_VARIANTS
from .multi_task_tables import FAST, PLAIN, variant_pairs
from .preference_tables import PUBLISHED, runs
from .skill_search_tables import POLICIES

PANELS_ACROSS = 3


def experiments(methods: dict[str, str], preset: str) -> list[Group]:
    """`methods` has the name of each folder's method."""
    return [load(folder, f"{method}, {preset}") for folder, method in methods.items()]


def learning_curves(groups: list[Group]) -> Figure:
    """The tables have the published scores, and minutes on shared machines do not compare."""
    return overall_figure(by_split(groups), published=False, minutes=False)


def variant_curves() -> Figure:
    """A panel for each variant of plain SAC and its control, since seven bands would hide each other."""
    pairs = variant_pairs()
    looks = Looks([pairs[0].control, *(pair.variant for pair in pairs)])
    figure = Figure(figsize=(9, 4.8))
    grid = figure.subplots(len(pairs) // PANELS_ACROSS, PANELS_ACROSS, sharex=True, sharey=True)
    for axes, pair in zip(grid.flat, pairs, strict=True):
        draw_curves(axes, [pair.control, pair.variant], looks, "env_steps")
        axes.set(title=pair.variant.label, xlabel="Environment steps", ylabel="Success on MT10 (%)")
        axes.label_outer()
    return captioned(figure, "Last point", [pair.variant.protocol for pair in pairs])


def figures() -> dict[str, Figure]:
    plain_sac_and_ppo = {"mtsac_mt/plain-mt10": "MT-SAC", "mtppo_mt/plain-mt10": "MT-PPO"}
    mt10 = experiments(FAST["mt10"], "fast") + experiments(plain_sac_and_ppo, "plain")
    mt50 = experiments(FAST["mt50"], "fast") + experiments(PLAIN["mt50"], "plain")
    rl2 = [load(f"{RL2}/{variant.folder}", f"RL², {variant.name}") for variant in RL2_VARIANTS if variant.benchmark == "ML10"]
    continual = [load("sac_cw/cw10/clonex", "ClonEx-SAC"), load("sac_cw/cw10/finetune", "Fine-tuning")]
    return {
        "mt10": learning_curves(mt10),
        "mt10-variants": variant_curves(),
        "mt10-plain-tasks": final_task_figure(experiments(PLAIN["mt10"], "plain")),
        "mt50": learning_curves(mt50),
        "ml10-rl2": learning_curves(rl2),
        "skill-search": skill_search_figure([load(POLICIES[name], f"{name}'s skills") for name in ("ML10", "ML45")]),
        "pebble": learning_curves([runs(task, "rune", task) for task in PUBLISHED]),
        "cw10-tasks": per_task_figure(continual),
    }


@rc_context(STYLE)
def save_figures(folder: Path) -> None:
    for name, figure in figures().items():
        figure.savefig(folder / f"{name}.png")
