"""Flags, a config file, a resumed run and `Args` in Python give the same run for the same choices."""

import json
import random
import shutil

import pytest
from helpers import ROOT, UNSCORED, call, cw, every_script, read_config, rl2, sac, train_with

from benchmark import upgrade

BENCHMARKS = {"mt": ["mt10", "mt25", "mt50", "push-v3"], "ml": ["ml10", "ml45", "push-v3"], "cw": ["cw10", "cw20", "push-v3"]}
LEFT_ALONE = {"benchmark", "tasks", "test_tasks", "config", "run_dir", "init_from", "device", "total_timesteps"}


def draw_choices(script, rng):
    """A benchmark, a preset, a method, and a few other settings. Some of those equal the defaults in `Args`."""
    schemas = script.Args.model_json_schema()["properties"]
    defaults = dict(script.Args())
    choices = {"benchmark": rng.choice(BENCHMARKS[next(iter(script.SUITES))[:2]])}
    others = rng.sample(sorted(defaults.keys() - LEFT_ALONE), 6)
    for name in ["preset", *script.METHOD_SETTINGS, *others]:
        default = defaults[name]
        if "enum" in schemas[name]:
            choices[name] = rng.choice(schemas[name]["enum"])
        elif script is cw and name == "method":
            choices[name] = rng.choice(sorted(cw.METHODS))
        elif isinstance(default, bool):
            choices[name] = rng.random() < 0.5
        elif isinstance(default, int):
            choices[name] = rng.choice([default, (default + 1) // 2])
        elif isinstance(default, float):
            choices[name] = rng.choice([default, 0.9 * default])
    return choices


def as_flags(choices):
    return [f"--{name.replace('_', '-')}={value}" for name, value in choices.items()]


def learning_settings(args):
    return args.model_dump(exclude={"config", "run_dir"})


def write_run(folder, args):
    """The config.json of a run that has not reached a checkpoint."""
    folder.mkdir()
    about = {"format": 2, "training_environment": None, "departures": {}}
    config = {**args.model_dump(mode="json"), "config": None, "run_dir": None, "run": about}
    (folder / "config.json").write_text(json.dumps(config))


@every_script
@pytest.mark.parametrize("seed", range(4))
def test_the_four_ways_agree(script, seed, tmp_path):
    choices = draw_choices(script, random.Random(seed))
    from_flags = script.parse_args(as_flags(choices))
    assert dict(from_flags).items() >= {name: choices[name] for name in choices if name != "benchmark"}.items()

    (tmp_path / "choices.json").write_text(json.dumps(choices))
    write_run(tmp_path / "run", from_flags)
    assigned = script.Args()
    for name, value in choices.items():
        setattr(assigned, name, value)
    ways = {
        "Args": script.Args(**choices),
        "Args, by assignment": assigned,
        "Args, copied": script.Args().model_copy(update=choices),
        "Args, already settled": from_flags,
        "a config file": script.Args(config=str(tmp_path / "choices.json")),
        "a run's config file": script.Args(config=str(tmp_path / "run/config.json")),
        "a resumed run": script.Args(run_dir=str(tmp_path / "run")),
    }
    for way, args in ways.items():
        assert learning_settings(script.settle(args)) == learning_settings(from_flags), way


@every_script
def test_a_benchmark_named_in_python_gets_its_own_defaults(script):
    for benchmark in script.SUITES:
        assert dict(script.settle(script.Args(benchmark=benchmark))) == dict(script.parse_args(["--benchmark", benchmark]))
    assert sac.settle(sac.Args(benchmark="mt50")).total_timesteps > sac.Args().total_timesteps


@every_script
@pytest.mark.parametrize("seed", range(2))
def test_a_flag_that_selects_defaults_does_so_over_a_runs_config_file(script, seed, tmp_path):
    def selection(rng):
        choices = draw_choices(script, rng)
        return as_flags({name: choices[name] for name in ["benchmark", "preset", *script.METHOD_SETTINGS] if name in choices})

    rng = random.Random(seed)
    own_choice = ["--episode-length", "37"]
    write_run(tmp_path / "run", script.parse_args([*selection(rng), *own_choice]))
    other = selection(rng)
    from_file = script.parse_args([*other, "--config", str(tmp_path / "run/config.json")])
    assert learning_settings(from_file) == learning_settings(script.parse_args([*other, *own_choice]))


@every_script
def test_a_real_runs_config_file_and_folder_give_its_settings_back(script, tmp_path):
    train_with(script, tmp_path, *UNSCORED, "--total-timesteps", 80)
    recorded = {name: value for name, value in read_config(tmp_path).items() if name not in ("config", "run_dir", "run")}
    for flags in (["--config", str(tmp_path / "config.json")], ["--run-dir", str(tmp_path)]):
        assert script.parse_args(flags).model_dump(mode="json", exclude={"config", "run_dir"}) == recorded


def test_a_setting_that_a_run_did_not_yet_have_is_not_taken_from_todays_preset(monkeypatch):
    run = ROOT / "tests/released/3ff24a3/rl2_transformer_ml"
    preset_settings = rl2.preset_settings
    monkeypatch.setattr(rl2, "preset_settings", lambda *given: preset_settings(*given) | {"scale_rewards": True})
    assert rl2.parse_args([]).scale_rewards
    assert not rl2.parse_args(["--config", str(run / "config.json")]).scale_rewards
    assert not rl2.parse_args(["--run-dir", str(run)]).scale_rewards


@every_script
def test_a_config_file_of_the_first_release_is_sent_to_the_upgrade(script):
    paths = list(ROOT.glob("tests/released/format1/*/config.json"))
    assert paths
    for path in paths:
        with pytest.raises(script.Refusal, match="upgrade.py"):
            script.parse_args(["--config", str(path)])


def test_a_config_file_with_an_outdated_option_is_sent_to_the_upgrade_and_then_works(tmp_path):
    run = shutil.copytree(ROOT / "tests/released/6b67535/mtsac_mt", tmp_path / "run")
    flags = ["--config", str(run / "config.json")]
    with pytest.raises(sac.Refusal, match="upgrade.py"):
        sac.parse_args(flags)
    assert call(upgrade, run) == 0
    assert sac.parse_args(flags).actor_width == read_config(run)["actor_width"]
