# Every target sets up .venv first. Pass flags with ARGS: make train ARGS="--benchmark mt50"
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: install train test test-slow test-all test-oldest test-newest test-slurm lint sync results speed gpu-check baselines

$(READY): requirements.txt
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("cleanmeta needs Python 3.11 or newer: set PYTHON")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements.txt
	touch $@

install: $(READY)

train: $(READY)
	$(BIN)/python cleanmeta/mtsac_mt.py $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal $(ARGS)

test-slow: $(READY)
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m slow $(ARGS)

test-all: $(READY)
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m 'not slurm' $(ARGS)

# The ends of pyproject.toml's ranges, each in an environment of its own. Set PYTHON to the oldest or newest Python too.
test-oldest: RESOLUTION := lowest-direct
test-newest: RESOLUTION := highest
test-oldest test-newest: test-%: $(READY)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv venv --quiet --allow-existing --seed --python $(PYTHON) .venv-$*
	$(BIN)/uv pip install --quiet --python .venv-$* --upgrade --resolution $(RESOLUTION) --all-extras -r pyproject.toml --group test
	.venv-$*/bin/python -m pytest --numprocesses 2 --dist worksteal -m 'not slurm' $(ARGS)

# Needs root. A private network keeps Slurm on loopback; without a second address there, it cannot resolve its own name.
test-slurm: $(READY)
	(command -v slurmctld && command -v slurmd && command -v ip) >/dev/null || \
		(apt-get update -qq && apt-get install -y -qq --no-install-recommends slurmctld slurmd slurm-client munge iproute2)
	unshare --net --uts sh -c 'hostname localhost && ip link set lo up && ip addr add 127.0.0.2/8 dev lo && \
		$(BIN)/python -m pytest -m slurm $(ARGS)'

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

sync: $(READY)
	$(BIN)/python tools/sync.py

results: $(READY)
	$(BIN)/python -m tools.results

baselines: $(READY)
	$(BIN)/python -m benchmark.baselines $(ARGS)

speed: $(READY)
	$(BIN)/python benchmark/speed.py $(ARGS)

gpu-check: $(READY)
	$(BIN)/python benchmark/gpu_check.py
