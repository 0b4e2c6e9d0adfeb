"""A training script that only keeps the run-folder interface, for testing launchers quickly."""

import argparse
import json
import os
import signal
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int)
parser.add_argument("--run-dir", type=Path)
parser.add_argument("--gamma", default="0.99")
parser.add_argument("--fail-seed", type=int)
parser.add_argument("--wait-for", type=Path)
parser.add_argument("--num-workers", type=int)
args, _ = parser.parse_known_args()


def note(event):
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    entry = {"event": event, "time": time.time(), "cores": cores, "gpu": os.environ.get("CUDA_VISIBLE_DEVICES")}
    entry["workers"] = args.num_workers
    with (args.run_dir / "history").open("a") as file:
        print(json.dumps(entry), file=file)


signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.2), note("saved"), sys.exit(143)))
config = {"benchmark": "mt10", "seed": args.seed, "gamma": args.gamma, "run": {"format": 1, "train_tasks": ["a"]}}
(args.run_dir / "config.json").write_text(json.dumps(config))
note("started")
print("step 1 of 2")
if args.seed == args.fail_seed:
    sys.exit("the stand-in broke")
time.sleep(0.4)
while args.wait_for and not args.wait_for.exists():
    time.sleep(0.05)
result = {"env_steps": 2, "wall_seconds": 1, "success": 0.5, "by_task": {"a": 0.5}, "protocol": "stand-in"}
(args.run_dir / "result.json").write_text(json.dumps(result))
note("finished")
