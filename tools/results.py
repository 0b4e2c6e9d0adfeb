"""Rebuilds the tables and figures of the README and the docs from benchmark/results/: `make results`.

A table, or a phrase within a sentence, lives between `<!-- begin NAME -->` and `<!-- end NAME -->`.
"""

import re
from pathlib import Path

from benchmark.common.tables import Table
from benchmark.reporting.continual import metrics

from .committed_runs import ROOT, load, minutes_cell
from .control_tables import control_tables
from .figures import save_figures
from .meta_rl_tables import meta_rl_tables
from .multi_task_tables import multi_task_tables, plain_score
from .preference_tables import preference_tables
from .skill_search_tables import headline_rows, skill_search_tables
from .speed_tables import speed_phrases, speed_tables

MARKED = re.compile(r"<!-- begin (?P<name>[\w-]+) -->.*?<!-- end (?P=name) -->", re.DOTALL)
PAGES = [ROOT / "README.md", ROOT / "docs/results.md", ROOT / "docs/simulator.md"]
CONTINUAL_RUNS = {
    "cw10/finetune": "Fine-tuning",
    "cw10/l2": "L2",
    "cw10/ewc": "EWC",
    "cw10/packnet": "PackNet",
    "cw10/clonex": "ClonEx-SAC",
    "cw10/replay": "Perfect memory",
    "cw20/clonex": "ClonEx-SAC on CW20",
}


def continual_world_table() -> Table:
    """Without forward transfer, which these runs cannot show: they all explore with old heads."""
    groups = [load(f"sac_cw/{folder}", method) for folder, method in CONTINUAL_RUNS.items()]
    table = Table(["Method", "Seeds", "Average performance (%)", "Forgetting (points)", "Minutes"], [])
    for group in groups:
        scores = metrics([run.result for run in group.runs])
        table.rows.append([group.label, len(group.runs), scores.average_performance, scores.forgetting, minutes_cell(group)])
    return table


def tables() -> dict[str, Table]:
    continual = {"continual-world": continual_world_table()}
    current = multi_task_tables() | meta_rl_tables() | skill_search_tables() | preference_tables()
    current["headline"].rows += headline_rows()
    return current | continual | control_tables() | speed_tables()


def generated_texts(current: dict[str, Table]) -> dict[str, str]:
    """What belongs between each pair of marks."""
    table_texts = {name: "\n" + table.markdown() for name, table in current.items()}
    return table_texts | speed_phrases() | {"plain-score": plain_score()}


def filled_in(text: str, generated: dict[str, str]) -> str:
    def rebuilt(mark: re.Match[str]) -> str:
        name = mark["name"]
        return f"<!-- begin {name} -->{generated[name]}<!-- end {name} -->"

    return MARKED.sub(rebuilt, text)


def stale_pages(generated: dict[str, str]) -> dict[Path, str]:
    """The pages that differ from the generated texts, each with its corrected text."""
    stale = {}
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        corrected = filled_in(text, generated)
        if corrected != text:
            stale[page] = corrected
    return stale


def main() -> None:
    for page, corrected in stale_pages(generated_texts(tables())).items():
        page.write_text(corrected, encoding="utf-8")
        print(f"Updated {page.relative_to(ROOT)}")
    save_figures(ROOT / "docs" / "figures")


if __name__ == "__main__":
    main()
