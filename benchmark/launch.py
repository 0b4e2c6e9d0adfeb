"""Runs a script on several seeds, then prints the report. Run it again to resume.

benchmark/run.sh cleanmeta/mtsac_mt.py --seeds 1 2 3 --out runs/mt10 -- --benchmark mt10
"""

if not __package__:
    from _checkout import run_as_module

    run_as_module(__file__)

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

from .common.errors import command
from .common.runs import LAUNCH_LOG
from .common.scripts import find_script
from .evaluating.rendering import choose_backend
from .launching.jobs import Job, plan_jobs
from .launching.local import run_locally
from .launching.progress import Progress
from .launching.slurm import run_on_slurm
from .report import report


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def minutes(text: str) -> int:
    """Minutes, or Slurm's [DAYS-]HOURS:MINUTES:SECONDS."""
    if ":" not in text:
        return positive(text)
    days, _, clock = text.rpartition("-")
    hours, whole_minutes, seconds = map(int, clock.split(":"))
    return positive(str((int(days or 0) * 24 + hours) * 60 + whole_minutes + (seconds > 0)))


def parse(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__,
        usage="run.sh SCRIPT --seeds N [N ...] --out DIR [options] -- [the script's flags]",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("script", metavar="SCRIPT", help="a path, or the name of one of cleanmeta's scripts")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], metavar="N", help="default: 1 2 3")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="gets a folder for each run, and report/")
    parser.add_argument("--sweep", action="append", default=[], metavar="FLAG=A,B", help="repeat it for a grid")
    parser.add_argument("--dry-run", action="store_true", help="print the commands and do nothing")
    parser.add_argument("--capture-video", action="store_true", help="render each finished run")
    parser.add_argument("--launcher", choices=["local", "slurm"], default="local")
    parser.add_argument("--max-parallel", type=positive, metavar="N", help="runs at once; default: as many as fit")
    parser.add_argument("--runs-per-gpu", type=positive, default=1, metavar="N", help="on this machine; default: 1")
    slurm = parser.add_argument_group("for each Slurm job")
    slurm.add_argument("--partition")
    slurm.add_argument("--account")
    slurm.add_argument("--time", type=minutes, default=120, help="minutes or HH:MM:SS, then it is requeued; default: 120")
    slurm.add_argument("--cpus", type=positive, default=2, help="default: 2")
    slurm.add_argument("--gpus", type=int, default=0, help="default: 0")
    slurm.add_argument("--mem", help="for example 4G; default: the cluster's")
    split = argv.index("--") if "--" in argv else len(argv)
    args, unknown = parser.parse_known_args(argv[:split])
    if unknown:
        parser.error(f"unknown option {unknown[0]}; the script's own flags go after --")
    return args, argv[split + 1 :]


def capture_videos(jobs: list[Job]) -> bool:
    """Returns whether all went well."""
    codes = []
    for job in jobs:
        grid = job.folder / "videos" / "grid.gif"
        if not grid.exists() or grid.stat().st_mtime < (job.folder / "result.json").stat().st_mtime:
            tool = [sys.executable, str(Path(__file__).with_name("video.py"))]
            codes.append(subprocess.run([*tool, str(job.folder), "--script", str(job.script)]).returncode)
    return not any(codes)


@command
def main() -> int:
    args, flags = parse(sys.argv[1:])
    out = args.out.expanduser().absolute()
    jobs = plan_jobs(find_script(args.script), args.seeds, args.sweep, flags, out)
    pending = [job for job in jobs if job.status() != "finished"]
    if args.dry_run:
        for job in jobs:
            print(("" if job in pending else "# finished: ") + shlex.join(job.command))
        return 0
    if args.capture_video:
        choose_backend()  # fails now, not after hours of training
    if len(pending) < len(jobs):
        print(f"Skipping finished runs: {', '.join(job.name for job in jobs if job not in pending)}", flush=True)

    stop_signal = 0
    if pending and args.launcher == "local":
        stop_signal = run_locally(pending, Progress(pending), args.max_parallel, args.runs_per_gpu)
    elif pending:
        options = {name: getattr(args, name) for name in ("partition", "account", "time", "mem")}
        options |= {"cpus_per_task": args.cpus, "gpus_per_node": args.gpus, "array_parallelism": args.max_parallel}
        stop_signal = run_on_slurm(pending, Progress(pending), out, options)

    failed = [job for job in jobs if job.status() == "failed"]
    for job in failed:
        print(f"\n{job.name} failed. The end of {job.folder / LAUNCH_LOG}:", *job.log_tail(15), sep="\n    ", flush=True)
    if stop_signal:
        print("\nStopped, and saved. Run the same command again to resume.")
        return 128 + stop_signal
    print()
    incomplete = report([out], out / "report")
    videos_failed = args.capture_video and not capture_videos([job for job in jobs if job not in failed])
    return int(bool(failed or incomplete or videos_failed))


if __name__ == "__main__":
    main()
