"""A training script that only keeps the run-folder interface, for testing launchers quickly."""

import argparse
import hashlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import filelock

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int)
parser.add_argument("--run-dir", type=Path)
parser.add_argument("--gamma", default="0.99")
parser.add_argument("--fail-seed", type=int)
parser.add_argument("--wait-for", type=Path)
parser.add_argument("--num-workers", type=int)
args, _ = parser.parse_known_args()


def note(event):
    entry = {"event": event, "time": time.time(), "workers": args.num_workers}
    entry |= {"gpu": os.environ.get("CUDA_VISIBLE_DEVICES"), "group": os.environ.get("WANDB_RUN_GROUP")}
    with (args.run_dir / "history").open("a") as file:
        print(json.dumps(entry), file=file)


def save_and_exit(*_):
    time.sleep(0.2)
    note("saved")
    sys.exit(143)


lock = filelock.FileLock(args.run_dir / ".lock", blocking=False).acquire()
signal.signal(signal.SIGTERM, save_and_exit)
digest = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
record = {"format": 2, "train_tasks": ["a"], "script_sha256": digest, "code": [{"sha256": digest}]}
config = json.dumps({"benchmark": "mt10", "seed": args.seed, "gamma": args.gamma, "run": record})
if (args.run_dir / "result.json").exists() and (args.run_dir / "config.json").read_text() == config:
    sys.exit()
(args.run_dir / "config.json").write_text(config)
note("started")
print("step 1 of 2")
if args.seed == args.fail_seed:
    sys.exit("the stand-in broke")
while args.wait_for and not args.wait_for.exists():
    time.sleep(0.05)
result = {"env_steps": 2, "wall_seconds": 1, "success": 0.5, "by_task": {"a": 0.5}, "protocol": "stand-in"}
(args.run_dir / "result.json").write_text(json.dumps(result))
note("finished")
