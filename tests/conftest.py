import metaworld
import pytest
from helpers import train, train_meta_rl


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """A finished tiny run. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("finished") / "run"
    train(folder)
    return folder


@pytest.fixture(scope="session")
def finished_meta_rl(tmp_path_factory):
    train_meta_rl(folder := tmp_path_factory.mktemp("finished") / "run")
    return folder


@pytest.fixture(scope="session")
def reach_benchmark():
    return metaworld.ML1("reach-v3", seed=42)
