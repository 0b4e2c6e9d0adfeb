"""benchmark/tool_speed.py."""

import json

import pytest
from helpers import tool
from playing import working_backend


@pytest.mark.slow
def test_every_measure_has_its_baseline_and_their_ratio(tmp_path):
    pytest.importorskip("minari")
    working_backend()
    done = tool("tool_speed.py", "--goals", 1, "--episodes", 1, "--json", tmp_path / "speed.json")
    assert done.returncode == 0, done.stderr
    rows = json.loads((tmp_path / "speed.json").read_bytes())["rows"]
    assert len(rows) == 4 and all(ratio == pytest.approx(ours / baseline, rel=0.05) for _, ours, baseline, ratio in rows)
