"""Flags, presets, config files, and the refusal of bad ones."""

import json
import re
import sys
from dataclasses import replace
from typing import Literal

import pytest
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
    assert parse("") == sac.Args()


@pytest.mark.parametrize(("benchmark", "tasks", "steps"), [("mt10", 10, 20e6), ("mt50", 50, 100e6)])
def test_reference_preset(benchmark, tasks, steps):
    args = parse("--preset reference --benchmark", benchmark)
    assert (args.total_timesteps, args.batch_size, args.steps_per_update) == (steps, 128 * tasks, tasks)
    assert (args.actor_width, args.critic_width, args.hidden_layers, args.critic, args.num_critics) == (
        400,
        400,
        3,
        "scalar",
        2,
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_preset_then_file_then_flags(tmp_path, encoding):
    text = '{\r\n"preset": "reference", "tau": 0.1, "gamma": 0.5, "buffer_size": 2e5, "run": {"any": 1}\r\n}\r\n'
    (tmp_path / "c.json").write_bytes(text.encode(encoding))
    args = parse("--gamma 0.9 --config", tmp_path / "c.json")
    assert (args.critic, args.tau, args.gamma, args.buffer_size) == ("scalar", 0.1, 0.9, 200_000)


def test_a_runs_config_starts_the_same_run_elsewhere(finished):
    args = parse("--config", finished / "config.json")
    assert args == replace(sac.parse_args(TINY), critic="scalar", config=str(finished / "config.json"))
    assert parse("--benchmark mt10 --config", finished / "config.json").tasks == ()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--benchmark reach-v2", "did you mean 'reach-v3'"),
        ("--tasks push-v3 reach-v2", "did you mean 'reach-v3'"),
        ("--benchmark ml10", "use rl2_transformer_ml.py --benchmark ml10"),
        ("--benchmark mt1", "needs a task"),
        ("--tasks push-v3 push-v3", "twice"),
        ("--benchmark reach-v3 --tasks push-v3", "list them all"),
        ("--gamma 1.5", "--gamma must be a number from 0 to"),
        ("--tau nan", "--tau must be"),
        ("--episode-length 501", "from 1 to 500"),
        ("--total-timesteps 0", "from 1 to"),
        ("--total-timesteps 1.5", "whole number"),
        ("--total-timesteps inf", "whole number"),
        ("--seed -1", "--seed must be"),
        ("--final-eval-goals 51", "from 1 to 50"),
        ("--device cuda:99", "is missing"),
        ("--device gpu", "auto, cpu, cuda"),
        ("--buffer-size 1e13", "lower --buffer-size"),
        ("--buffer-size 10", "one round"),
        ("--batch-size 9", "a row for each task"),
        ("--critic categorical --reward-scaling std", "--critic scalar"),
        ("--critic categorical --reward-function-version v1", "--critic scalar"),
        ("--train-goals 51", "from 1 to 50, or fresh"),
        ("--total-timesteps 1M", "whole number"),
        ("--autotune=maybe", "true or false"),
        ("--env-id reach-v3", "use --benchmark"),
        ("--env_name reach-v3", "use --benchmark"),
        ("--cuda", "use --device"),
        ("--no-cuda", "use --device"),
        ("--num-envs 8", "use --envs-per-task"),
        ("--capture-video", "video.py"),
        ("--ckpt 3", "use --run-dir"),
        ("--mode learn", "collects and learns"),
        ("--config /no/such/file.json", "cannot read"),
        ("--benchmark reach-v3 --run-dir /dev/null/run", "cannot write"),
    ],
)
def test_bad_flags(refusal, line, message):
    assert message in refusal(*line.split())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"gama": 0.9}, "did you mean 'gamma'"),
        ({"amp": "false"}, "--amp must be true or false"),
        ({"q_lr": "3e-4"}, "--q-lr must be a number"),
        ({"seed": True}, "--seed must be a whole number"),
        ({"tasks": "reach-v3"}, "must be a list"),
        ({"tasks": [3]}, "must be text"),
        ({"preset": "quick"}, "one of fast, plain, reference"),
        ({"benchmark": None}, "must be text"),
        ({"exp_name": "a\0"}, "must be text"),
        ({"tau": float("nan")}, "--tau must be a number"),
        ([1], "one JSON object"),
    ],
)
def test_bad_config_files(refusal, tmp_path, content, message):
    (tmp_path / "c.json").write_text(json.dumps(content))
    assert message in refusal("--config", tmp_path / "c.json")


@pytest.mark.parametrize(
    ("hint", "value", "expected"),
    [(float, 1, 1.0), (int, 3, 3), (tuple[int, ...], [64, 32], (64, 32)), (Literal[1, 2], 2, 2), (float | None, None, None)],
)
def test_fields_that_a_user_adds_may_have_ordinary_types(hint, value, expected):
    assert repr(sac.checked("new", value, hint)) == repr(expected)
    with pytest.raises(sac.Refusal, match="--new must be"):
        sac.checked("new", "text", hint)


@pytest.mark.parametrize("form", ["{}-v2", "{}-v2-goal-observable", "{}-v2-goal-hidden", "metaworld-{}-v3", "mw-{}", "{}"])
def test_a_hint_names_the_task_that_was_meant(form):
    for task in sac.SUITES["mt50"]:
        name = form.format(task.removesuffix("-v3"))
        for spelling in (name, name.replace("-", "_").upper()):
            with pytest.raises(sac.Refusal, match=f"did you mean '{task}'"):
                sac.choose_tasks("mt", "mt1", [spelling])


def test_a_typo_never_gets_the_name_of_another_task():
    for task in sac.SUITES["mt50"]:
        for place in range(len(task) - 3):
            message = str(sac.unknown_task(task[:place] + task[place + 1 :]))
            assert "did you mean" not in message or f"did you mean '{task}'" in message


@pytest.mark.parametrize(
    ("name", "hint"), [("Meta-World/MT10", "mean 'mt10'"), ("ML10-train", "rl2_transformer_ml.py --benchmark ml10")]
)
def test_other_names_of_benchmarks(refusal, name, hint):
    assert hint in refusal("--benchmark", name)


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
    assert sac.parse_args(typed) == parse(clean) != parse("")


def test_a_repeated_flag_says_that_it_drops_a_value(capsys):
    assert parse("--tasks push-v3 --tasks reach-v3").tasks == ("reach-v3",)
    assert "--tasks is given more than once" in capsys.readouterr().err


@every_script
def test_every_size_has_a_limit(script):
    sizes = [
        name for name in vars(script.Args()) if re.search("width|layers|_size|_bins|_len$|heads|envs|critics|epochs", name)
    ]
    for name in set(sizes) - {"buffer_size"}:  # which is limited by memory
        with pytest.raises(script.Refusal, match=f"{script.flag(name)} must be"):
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
    assert "memory ran out" in refusal()


def test_a_preset_named_in_python_takes_effect_and_what_is_given_overrides_it():
    args = sac.Args(preset="reference", features="relative")
    args.tau = sac.Args.tau
    assert sac.settle(args) == parse("--preset reference --features relative --tau 0.05")


def test_a_run_is_labelled_by_the_settings_that_it_has(finished, tmp_path, capsys):
    assert parse("--preset reference --config", finished / "config.json").preset == "fast"
    assert "labelled fast" in capsys.readouterr().err
    brief = dict(total_timesteps=1, final_eval_goals=1, eval_episode_length=1, device="cpu")
    template.train(template.Args(preset="reference", episode_length=4, run_dir=str(tmp_path), **brief))
    config = read_config(tmp_path)
    assert (config["preset"], config["features"], config["run"]["departures"]) == ("reference", "raw", {"episode_length": 4})


@pytest.mark.parametrize(("critic", "departures"), [("scalar", {}), ("categorical", {"critic": "categorical"})])
def test_what_auto_settles_on_is_no_departure(critic, departures):
    assert sac.departures(parse("--critic", critic), "fast") == departures


def test_a_copy_may_keep_its_annotations_as_text(tmp_path):
    copy = edited_copy(template, tmp_path / "mine.py", ("import copy\n", "from __future__ import annotations\nimport copy\n"))
    assert copy.parse_args(["--amp=true", "--width", "1e2"]).width == 100
