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
from typing import Annotated

import filelock
from pydantic import BaseModel
from tyro.conf import Positional, arg

from .common.errors import UserError, command
from .common.files import CONFIG, Json, read_launch_record, read_object, script_hash, validated
from .common.flags import parse_flags
from .common.runs import FREE_SETTINGS, RUN_FORMAT, Config, read_config
from .launching.folders import locked, write_atomically
from .reporting.runs import run_folders

BACKUP = "config-before-upgrade.json"
# These settings tell which script wrote a run, even if it was a renamed copy.
SIGNATURES = {
    "mtsac_mt": {"q_lr", "noise_correlation"},
    "mtsac_variants_mt": {"architecture", "pcgrad"},
    "mtppo_mt": {"norm_adv_over", "clip_vloss"},
    "te_ppo_mt50": {"latent_size", "inference_coef"},
    "rl2_transformer_ml": {"traj_encoder", "hide_rl2s"},
}
# How each script behaved before it had these settings.
COMMON_MEANINGS = {"reward_function_version": "v2", "train_goals": 50, "init_from": None, "frozen_rounds": 5}
SCALAR_SAC_MEANINGS = {"priority_power": 0.0, "next_state_weight": 0.0}  # the script for categorical critics refuses these
EARLIER_MEANINGS: dict[str, Json] = {
    "mtsac_mt": {
        "rescue": False,
        "elite": 0.0,
        "reward_power": 1.0,
        "average_over": 1,
        "whiten": False,
        "anchor_rounds": 10,
        **COMMON_MEANINGS,
    },
    "mtppo_mt": {"average_over": 1, "cool_down": []},
    "te_ppo_mt50": {
        "focus": 0.0,
        "reach_bonus": 0.0,
        "borrow": 0.0,
        "first_latent_spread": 1.0,
        "encoder_speed": 1.0,
        "average_over": 1,
        "cool_down": [],
        "freeze_embeddings": False,
        **COMMON_MEANINGS,
    },
    "rl2_transformer_ml": {
        "context": "window",
        "blind_trials": 0.0,
        "hindsight_weight": 0.0,
        "hindsight_span": "trial",
        "retry_noise": 0.0,
        "reward_range": [0, 10],
        "recall_stride": 1,
        "scale_rewards": False,
        "whiten": False,
        "protocol": "trial",
        "finetune_updates": 100,
        "anchor_rounds": 10,
        **COMMON_MEANINGS,
    },
}
FORMAT_1_HASHES = ("c977476510340f1e", "b3b438f3d6060661", "39d62fdbcc59e109")  # how those of its three scripts begin
NOT_DEPARTURES = FREE_SETTINGS | {"benchmark", "tasks", "test_tasks", "seed", "goal_seed", "preset"}


class Options(BaseModel):
    __doc__ = __doc__

    runs: Annotated[Positional[list[Path]], arg(metavar="RUN ...")]  # run folders, or folders that hold runs at any depth


def script_of(settings: Json) -> str | None:
    """None if the settings are those of no script that has changed."""
    for script, signature in SIGNATURES.items():
        if signature <= settings.keys():
            return script
    return None


def todays_settings(settings: Json, script: str | None) -> Json:
    """With those that the run's release did not yet have, and without one that it no longer needs."""
    result = dict(settings)
    meanings = EARLIER_MEANINGS.get(script or "", {})
    if script in ("mtsac_mt", "mtsac_variants_mt") and settings.get("critic") != "categorical":
        meanings = meanings | SCALAR_SAC_MEANINGS
    for name, value in meanings.items():
        result.setdefault(name, value)
    if script == "mtsac_mt" and result.get("critic") in ("scalar", "auto"):
        del result["critic"]
    return result


def departures(settings: Json, script: str | None) -> Json:
    """From today's preset of the same name."""
    if script is None or settings.get("preset") not in ("fast", "reference"):
        return {}
    if settings.get("tasks"):
        problem = ["--tasks", *settings["tasks"]]
    else:
        problem = ["--benchmark", settings["benchmark"]]
    preset = importlib.import_module(f"cleanmeta.{script}").parse_args(["--preset", settings["preset"], *problem])
    usual = preset.model_dump(mode="json")
    return {name: value for name, value in settings.items() if name not in NOT_DEPARTURES and value != usual.get(name)}


def is_released_script(path: Path, script: str | None) -> bool:
    is_in_a_checkout = path.parts[-2:] == ("cleanmeta", f"{script}.py")
    return is_in_a_checkout or (path.is_file() and script_hash(path).startswith(FORMAT_1_HASHES))


def format_2_record(record: Json, folder: Path, settings: Json, script: str | None) -> Json:
    """Format 1 holds the path to its script, and no hash. The path stays unless that was one of cleanmeta's own."""
    hashes = read_launch_record(folder).get("code") or [None]
    changes = {
        "format": RUN_FORMAT,
        "environment": None,
        "method": {},
        "parent": None,
        "code": [{"sha256": digest, "environment": None, "from_step": 0} for digest in hashes],
        "script_sha256": hashes[-1],
        "departures": departures(settings, script),
    }
    if is_released_script(folder / record.get("script", ""), script):
        changes["script"] = f"{script}.py"
    return record | changes


def upgraded(folder: Path, original: Json) -> Json:
    """The content that config.json should have."""
    validated(Config, original, folder / CONFIG)
    settings = dict(original)
    record = settings.pop("run")
    is_format_1 = record.get("format") == 1
    if not is_format_1:
        read_config(folder)  # which refuses an unknown format
        if "repeatable" in record:  # no release that needs an upgrade wrote this key
            return original
    script = script_of(settings)
    settings = todays_settings(settings, script)
    if is_format_1:
        record = format_2_record(record, folder, settings, script)
    return {**settings, "run": record}


def check_format_1_lock(folder: Path) -> None:
    """Those scripts ran on Unix, and took a kind of lock that filelock does not see."""
    with suppress(FileNotFoundError, AttributeError), (folder / ".lock").open() as file:
        try:
            os.lockf(file.fileno(), os.F_TEST, 0)
        except OSError as error:
            if isinstance(error, BlockingIOError | PermissionError):  # otherwise the file system has no locks
                raise filelock.Timeout(file.name) from None


def print_how_to_train_categorical(folder: Path) -> None:
    """A script.py in the folder may lack the settings that the upgrade added."""
    print("  It loads and scores, but only an earlier script trains its categorical critic. In a clone of cleanmeta, run:")
    print("    mkdir -p old && git show 6b67535:cleanmeta/mtsac_mt.py > old/mtsac_mt.py")
    print(f"    python old/mtsac_mt.py --run-dir {shlex.quote(str(folder.absolute()))}")


def upgrade(folder: Path) -> None:
    check_format_1_lock(folder)
    with locked(folder):
        original = read_object(folder / CONFIG)
        config = upgraded(folder, original)
        is_categorical = config.get("critic") == "categorical"
        needs_backup = is_categorical and not (folder / BACKUP).exists()  # it tells the scripts that no upgrade will help
        if config == original and not needs_backup:
            print(f"{folder}: already up to date.")
        else:
            if not (folder / BACKUP).exists():
                write_atomically(folder / BACKUP, (folder / CONFIG).read_bytes())
            write_atomically(folder / CONFIG, (json.dumps(config, indent=2) + "\n").encode())
            print(f"{folder}: upgraded. To use the script that trained it again, copy its {BACKUP} over its {CONFIG}.")
    if is_categorical:
        print_how_to_train_categorical(folder)


@command
def main() -> None:
    options = parse_flags(Options, sys.argv[1:])
    folders = []
    for root in options.runs:
        folders += [folder for folder in run_folders(root.expanduser()) if (folder / CONFIG).exists()]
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
