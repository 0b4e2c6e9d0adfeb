"""Flags, presets, config files, and the refusal of bad ones."""

import json
import re
import sys
from unittest.mock import Mock

import mujoco
import pytest
import torch
from helpers import TINY, edited_copy, every_script, read_config

from cleanmeta import mtsac_mt as sac
from cleanmeta import template


def parse(line, *more):
    return sac.parse_args([*line.split(), *map(str, more)])


@pytest.fixture
def refusal(monkeypatch, capsys, tmp_path):
    """Runs the command line, expects exit code 2 with nothing written, and returns the message."""

    def run(*flags):
        monkeypatch.setattr(sys, "argv", ["mtsac_mt.py", "--run-dir", str(tmp_path / "run"), *map(str, flags)])
        with pytest.raises(SystemExit) as stop:
            sac.main()
        assert stop.value.code == 2
        assert not (tmp_path / "run").exists()
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize("text", ["2e7", "20_000_000", "20000000", "2.0E7"])
def test_counts(text):
    count = parse("--total-timesteps", text).total_timesteps
    assert (count, type(count)) == (20_000_000, int)


@pytest.mark.parametrize(
    ("line", "benchmark", "tasks"),
    [
        ("", "mt10", ()),
        ("--benchmark MT25", "mt25", ()),
        ("--benchmark Reach-V3", "mt1", ("reach-v3",)),
        ("--benchmark mt1 --tasks push-v3", "mt1", ("push-v3",)),
        ("--tasks push-v3 reach-v3", "mt-custom", ("push-v3", "reach-v3")),
        ("--tasks " + " ".join(sac.SUITES["mt10"]), "mt10", ()),
    ],
)
def test_task_choices(line, benchmark, tasks):
    assert (parse(line).benchmark, parse(line).tasks) == (benchmark, tasks)


def test_the_defaults_in_help_are_the_fast_preset_on_mt10():
    assert dict(parse("")) == dict(sac.Args())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_preset_then_file_then_flags(tmp_path, encoding):
    text = '{\r\n"preset": "reference", "tau": 0.1, "gamma": 0.5, "buffer_size": 2e5, "run": {"any": 1}\r\n}\r\n'
    (tmp_path / "c.json").write_bytes(text.encode(encoding))
    args = parse("--gamma 0.9 --config", tmp_path / "c.json")
    assert (args.network, args.tau, args.gamma, args.buffer_size) == ("garage", 0.1, 0.9, 200_000)


def test_a_runs_config_starts_the_same_run_elsewhere(finished):
    args = parse("--config", finished / "config.json")
    assert dict(args) == dict(sac.parse_args(TINY)) | {"config": str(finished / "config.json"), "num_workers": 0}
    assert parse("--benchmark mt10 --config", finished / "config.json").tasks == ()


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        (["--tasks", "push-v3,reach-v3"], "--tasks push-v3 reach-v3"),
        (["--tasks=push-v3, reach-v3"], "--tasks push-v3 reach-v3"),
        (["--tasks", "[push-v3,", "reach-v3]"], "--tasks push-v3 reach-v3"),
        (["--autotune=False", "--amp", "true"], "--no-autotune --amp"),
        (["--no_autotune", "--target_entropy=-3"], "--no-autotune --target-entropy -3"),
    ],
)
def test_lists_and_booleans_as_people_type_them(typed, clean):
    assert dict(sac.parse_args(typed)) == dict(parse(clean)) != dict(parse(""))


@every_script
def test_every_size_has_a_limit(script):
    sizes = [
        name
        for name in script.Args.model_fields
        if re.search("width|layers|_size|_bins|_len$|heads|envs|critics|epochs", name)
    ]
    for name in set(sizes) - {"buffer_size"}:  # which is limited by memory
        with pytest.raises(script.Refusal, match=f"{script.flag(name)} .*less than"):
            script.parse_args([script.flag(name), "1e6"])
    assert len(sizes) >= 2


@pytest.mark.parametrize(
    "text",
    [
        '{"seed":' + "[" * 100_000 + "]" * 100_000 + "}",
        '{"exp_name":"%s"}' % ("x" * 10**6),
        '{"%s":1}' % ("x" * 10**6),
        " " * 10**7 + "{}",
    ],
    ids=["deep", "long value", "long key", "large"],
)
def test_a_huge_config_gets_a_short_message(refusal, tmp_path, text):
    (tmp_path / "c.json").write_text(text)
    assert len(refusal("--config", tmp_path / "c.json")) < 400


def test_running_out_of_memory_is_named(refusal, monkeypatch):
    monkeypatch.setattr(sac, "Actor", lambda *_: sac.torch.empty(2**55))
    assert "allocate memory" in refusal()


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("CUDA out of memory"), mujoco.FatalError("Could not allocate memory"), MemoryError()],
    ids=["cuda", "mujoco", "python"],
)
def test_any_lack_of_memory_gets_one_line(refusal, monkeypatch, error):
    monkeypatch.setattr(sac, "train", Mock(side_effect=error))
    assert re.fullmatch("error: out of memory.*smaller sizes.*\n", refusal())


def test_another_cuda_error_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["mtsac_mt.py"])
    monkeypatch.setattr(sac, "train", Mock(side_effect=RuntimeError("CUDA error: device-side assert triggered")))
    with pytest.raises(RuntimeError, match="device-side assert"):
        sac.main()


@every_script
def test_every_spelling_of_a_switch_means_what_it_says(script):
    switches = [name for name, default in script.Args() if isinstance(default, bool)]
    meanings = {"--{}=true": True, "--{} False": False, "--no-{}=true": False, "--no-{} True": False, "--no-{}=false": True}
    for spelling, meaning in meanings.items():
        words = " ".join(spelling.format(name.replace("_", "-")) for name in switches).split()
        args = dict(script.parse_args(words))
        assert {name: args[name] for name in switches} == dict.fromkeys(switches, meaning), spelling


@every_script
def test_help_describes_every_flag_and_gives_the_limits(script, capsys):
    with pytest.raises(SystemExit, match="0"):
        script.parse_args(["--help"])
    text = capsys.readouterr().out
    assert all(script.flag(name) in text for name in script.Args.model_fields)
    assert re.search(r"^Above 0, up to 500: .*--eval-episode-length", text, re.MULTILINE)
    assert "the training seed" in text


def test_a_preset_named_in_python_takes_effect_and_what_is_given_overrides_it():
    args = sac.Args(preset="reference", features="relative")
    args.tau = 0.05
    assert dict(sac.settle(args)) == dict(parse("--preset reference --features relative --tau 0.05"))


@pytest.mark.parametrize(("benchmark", "tasks", "steps"), [("mt10", 10, 20e6), ("mt50", 50, 100e6)])
def test_reference_preset(benchmark, tasks, steps):
    args = parse("--preset reference --benchmark", benchmark)
    assert (args.total_timesteps, args.batch_size, args.steps_per_update) == (steps, 128 * tasks, tasks)
    assert (args.actor_width, args.critic_width, args.hidden_layers, args.num_critics) == (400, 400, 3, 2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--benchmark reach-v2", "did you mean 'reach-v3'"),
        ("--tasks push-v3 reach-v2", "did you mean 'reach-v3'"),
        ("--benchmark Meta-World/MT10", "did you mean 'mt10'"),
        (
            "--benchmark ml10",
            "a meta-RL benchmark's, and this script has mt10, mt25, mt50, ml10-train, ml25-train, ml45-train\n",
        ),
        (
            "--benchmark ML45",
            "a meta-RL benchmark's, and this script has mt10, mt25, mt50, ml10-train, ml25-train, ml45-train\n",
        ),
        (
            "--benchmark cw10",
            "a continual RL benchmark's, and this script has mt10, mt25, mt50, ml10-train, ml25-train, ml45-train\n",
        ),
        ("--benchmark mt1", "list all the tasks in --tasks"),
        ("--tasks push-v3 push-v3", "each of them once"),
        ("--benchmark reach-v3 --tasks push-v3", "list all the tasks"),
        ("--gamma 1.5", "--gamma 1.5: Input should be less than or equal to 0.9999"),
        ("--tau nan", "finite"),
        ("--episode-length 501", "less than or equal to 500"),
        ("--total-timesteps 0", "greater than 0"),
        ("--total-timesteps 1.5", "valid integer"),
        ("--total-timesteps inf", "finite"),
        ("--total-timesteps 1M", "--total-timesteps"),
        ("--seed -1", "--seed"),
        ("--train-goals 51", "less than or equal to 50"),
        ("--device cuda:99", "is missing"),
        ("--device gpu", "auto|cpu|cuda"),
        ("--tasks reach-v3 --buffer-size 1e13", "lower --buffer-size"),
        ("--tasks reach-v3 --buffer-size 10", "--buffer-size"),
        ("--tasks reach-v3 push-v3 --batch-size 1", "--batch-size"),
        ("--autotune=maybe", "valid boolean"),
        ("--env-id reach-v3", "--env-id"),
        ("--config /no/such/file.json", "cannot read"),
        ("--benchmark reach-v3 --run-dir /dev/null/run", "unwritable"),
    ],
)
def test_bad_flags(refusal, line, message):
    assert message in refusal(*line.split())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"gama": 0.9}, "c.json, there is no setting 'gama'; did you mean 'gamma'?"),
        ({"total_timestep": 5}, "c.json, there is no setting 'total_timestep'; did you mean 'total_timesteps'?"),
        ({"amp": "perhaps"}, "--amp"),
        ({"tasks": "reach-v3"}, "valid tuple"),
        ({"tasks": [3]}, "valid string"),
        ({"preset": "quick"}, "'fast', 'plain' or 'reference'"),
        ({"benchmark": None}, "valid string"),
        ({"exp_name": "a\0"}, "--exp-name"),
        ({"tau": float("nan")}, "finite"),
        ([1], "as a JSON object"),
    ],
)
def test_bad_config_files(refusal, tmp_path, content, message):
    (tmp_path / "c.json").write_text(json.dumps(content))
    assert message in refusal("--config", tmp_path / "c.json")


def test_quoted_values_in_a_file_mean_what_they_say(tmp_path):
    (tmp_path / "c.json").write_text('{"autotune": "false", "q_lr": "3e-4"}')
    args = parse("--config", tmp_path / "c.json")
    assert (args.autotune, args.q_lr) == (False, 3e-4)


def test_fields_that_a_user_adds_may_have_ordinary_types(tmp_path):
    fields = "    a: float = 0.5\n    b: tuple[int, ...] = ()\n    c: int | None = None\n    d: bool = True\n    width: Width"
    copy = edited_copy(template, tmp_path / "mine.py", ("    width: Width", fields))
    args = copy.parse_args("--a 1 --b 64,32 --c 3 --d=False".split())
    assert (args.a, args.b, args.c, args.d) == (1.0, (64, 32), 3, False)


def hint(name):
    with pytest.raises(sac.Refusal, match="unknown task") as refusal:
        sac.observation_size(sac.Args(tasks=(name,)))
    return str(refusal.value)


@pytest.mark.parametrize("form", ["{}-v2", "{}-v2-goal-observable", "{}-v2-goal-hidden", "metaworld-{}-v3", "mw-{}", "{}"])
def test_a_hint_names_the_task_that_was_meant(form):
    for task in sac.SUITES["mt50"]:
        name = form.format(task.removesuffix("-v3"))
        for spelling in (name, name.replace("-", "_").upper()):
            assert f"did you mean '{task}'" in hint(spelling)


def test_a_typo_never_gets_the_name_of_another_task():
    for task in sac.SUITES["mt50"]:
        for place in range(len(task) - 3):
            message = hint(task[:place] + task[place + 1 :])
            assert "did you mean" not in message or f"did you mean '{task}'" in message


def test_of_a_repeated_flag_the_last_counts():
    args = parse("--tasks push-v3 --no-amp --tasks reach-v3 --amp")
    assert (args.tasks, args.amp) == (("reach-v3",), True)


def test_a_run_is_labelled_by_the_named_preset_and_its_departures(tmp_path):
    brief = dict(total_timesteps=1, final_eval_goals=1, eval_episode_length=1, device="cpu")
    template.train(template.Args(preset="reference", episode_length=4, action_repeat=3, run_dir=str(tmp_path), **brief))
    config = read_config(tmp_path)
    assert (config["preset"], config["features"]) == ("reference", "raw")
    assert config["run"]["departures"] == {"episode_length": 4, "action_repeat": 3}
