"""Brings the run folders of earlier releases up to date, so that today's scripts and tools can use them.

Only config.json changes, and a copy of it is kept. It is safe to interrupt this command, and to run it again.
"""

if not __package__:
    import _checkout  # noqa: F401  # which runs this file anew, within its package

import importlib
import json
import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import filelock
from pydantic import BaseModel
from tyro.conf import Positional, arg

from .common.errors import UserError, command
from .common.files import CONFIG, read_launch_record, read_object, script_hash, validated
from .common.flags import parse_flags
from .common.runs import FREE_SETTINGS, RUN_FORMAT, Config, read_config
from .launching.folders import locked, write_atomically
from .reporting.runs import run_folders

BACKUP = "config-before-upgrade.json"
# These settings tell which script wrote a run, even if it was a renamed copy.
SIGNATURES = {
    "mtsac_mt": {"critic", "q_lr", "noise_correlation"},
    "mtppo_mt": {"norm_adv_over", "clip_vloss"},
    "te_ppo_mt50": {"latent_size", "inference_coef"},
    "rl2_transformer_ml": {"traj_encoder", "hide_rl2s"},
}
# How each script behaved before it had these settings.
COMMON = dict(reward_function_version="v2", train_goals=50, init_from=None, frozen_rounds=5)
EARLIER_MEANINGS: dict[str, dict[str, Any]] = {
    "mtsac_mt": dict(rescue=False, elite=0.0, reward_power=1.0, average_over=1, whiten=False, anchor_rounds=10) | COMMON,
    "mtppo_mt": dict(average_over=1, cool_down=[]),
    "te_ppo_mt50": dict(focus=0.0, reach_bonus=0.0, borrow=0.0, first_latent_spread=1.0, encoder_speed=1.0)
    | dict(average_over=1, cool_down=[], freeze_embeddings=False, **COMMON),
    "rl2_transformer_ml": dict(context="window", blind_trials=0.0, hindsight_weight=0.0, hindsight_span="trial")
    | dict(retry_noise=0.0, reward_range=[0, 10], protocol="trial", finetune_updates=100, anchor_rounds=10, **COMMON),
}
FORMAT_1_HASHES = "c977476510340f1e", "b3b438f3d6060661", "39d62fdbcc59e109"  # how those of the three released scripts begin
NOT_DEPARTURES = FREE_SETTINGS | {"benchmark", "tasks", "test_tasks", "seed", "goal_seed", "preset"}


class Options(BaseModel):
    __doc__ = __doc__

    runs: Annotated[Positional[list[Path]], arg(metavar="RUN ...")]  # run folders, or folders that hold runs at any depth


def departures(config: dict[str, Any], script: str) -> dict[str, Any]:
    """From today's preset of the same name."""
    tasks = ["--tasks", *config["tasks"]] if config.get("tasks") else ["--benchmark", config["benchmark"]]
    preset = importlib.import_module(f"cleanmeta.{script}").parse_args(["--preset", config["preset"], *tasks])
    usual = json.loads(json.dumps(vars(preset)))  # with lists for tuples, as in the file
    return {name: value for name, value in config.items() if name not in {"run", *NOT_DEPARTURES} and value != usual.get(name)}


def format_2_record(folder: Path, config: dict[str, Any], script: str) -> dict[str, Any]:
    """Format 1 holds the path to its script, and no hash. The path stays unless that was one of cleanmeta's own."""
    record = config["run"] | {"format": RUN_FORMAT, "environment": None, "method": {}, "parent": None}
    path = folder / record.get("script", "")
    if path.parts[-2:] == ("cleanmeta", f"{script}.py") or (path.is_file() and script_hash(path)[:16] in FORMAT_1_HASHES):
        record["script"] = f"{script}.py"
    hashes = read_launch_record(folder).get("code") or [None]
    record["code"] = [{"sha256": sha256, "environment": None, "from_step": 0} for sha256 in hashes]
    record["script_sha256"] = hashes[-1]
    record["departures"] = departures(config, script) if script and config.get("preset") in ("fast", "reference") else {}
    return record


def upgraded(folder: Path, original: dict[str, Any]) -> dict[str, Any]:
    validated(Config, original, folder / CONFIG)
    is_format_1 = original["run"].get("format") == 1
    if not is_format_1 and "repeatable" in read_config(folder).run.model_fields_set:  # no earlier release wrote this key
        return original
    script = next((name for name, signature in SIGNATURES.items() if signature <= original.keys()), "")
    config = original | {name: value for name, value in EARLIER_MEANINGS.get(script, {}).items() if name not in original}
    if script == "mtsac_mt" and config.get("critic") in ("scalar", "auto"):
        del config["critic"]
    record = format_2_record(folder, config, script) if is_format_1 else config["run"]
    return {name: value for name, value in config.items() if name != "run"} | {"run": record}


def check_format_1_lock(folder: Path) -> None:
    """Those scripts ran on Unix, and took a kind of lock that filelock does not see."""
    with suppress(FileNotFoundError, AttributeError), (folder / ".lock").open() as file:
        try:
            os.lockf(file.fileno(), os.F_TEST, 0)
        except OSError as error:
            if isinstance(error, BlockingIOError | PermissionError):  # otherwise the file system has no locks
                raise filelock.Timeout(file.name) from None


def upgrade(folder: Path) -> None:
    check_format_1_lock(folder)
    with locked(folder):
        original = read_object(folder / CONFIG)
        config = upgraded(folder, original)
        if config != original:
            if not (folder / BACKUP).exists():
                write_atomically(folder / BACKUP, (folder / CONFIG).read_bytes())
            write_atomically(folder / CONFIG, (json.dumps(config, indent=2) + "\n").encode())
    done = f"upgraded. To use the script that trained it again, copy its {BACKUP} over its {CONFIG}."
    print(f"{folder}: {'already up to date.' if config == original else done}")
    if config.get("critic") == "categorical" and (folder / BACKUP).exists():  # any script.py there lacks the added settings
        print("  It loads and scores, but only an earlier script trains its categorical critic. In a clone of cleanmeta, run:")
        print("    mkdir -p old && git show 6b67535:cleanmeta/mtsac_mt.py > old/mtsac_mt.py")
        print(f"    python old/mtsac_mt.py --run-dir {shlex.quote(str(folder.absolute()))}")


@command
def main() -> None:
    roots = [root.expanduser() for root in parse_flags(Options, sys.argv[1:]).runs]
    folders = [folder for root in roots for folder in run_folders(root) if (folder / CONFIG).exists()]
    if not folders:
        raise UserError("give one or more run folders, or folders that hold runs")
    failures = []
    for folder in folders:
        try:
            upgrade(folder)
        except filelock.Timeout:
            failures.append(f"another process is using {folder}; stop it, or wait until it ends")
        except (UserError, OSError) as error:  # the other runs are still upgraded
            failures.append(str(error))
    if failures:
        raise UserError("\n".join(failures))


if __name__ == "__main__":
    main()
