"""Trains the demo's language model on a cluster, and carries on if a host is lost.

    python train_on_cluster.py --ssh gpu1 gpu2 gpu3
    python train_on_cluster.py --slurm 3
    monarch sim train_on_cluster.py --slurm 3

The last host is a spare. The hosts are kept for the next run: `monarch kill` gives them back.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from data_parallel import Config, Result, train
from train_lm import display, read_text

from monarch.job import JobError, JobTrait, SlurmJob, SSHJob


def run(job: JobTrait, checkpoint_path: Path, config: Config) -> Result:
    state = job.state()
    procs = state.trainers.spawn_procs({"gpus": 1}, escalate=False)
    with display("training", config.steps) as progress:
        callbacks = progress.step, progress.restart
        return train(procs, read_text(None), checkpoint_path, config, *callbacks, state.spares)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    where = parser.add_mutually_exclusive_group(required=True)
    where.add_argument("--ssh", nargs="+", metavar="HOST")
    where.add_argument("--slurm", type=int, metavar="NODES")
    parser.add_argument("--checkpoint", type=Path, help="a file to keep, and to resume from")
    options = parser.parse_args(argv)
    if (len(options.ssh) if options.ssh else options.slurm) < 2:
        parser.error("it takes at least two hosts: one to train, and a spare")

    if options.ssh:
        job: JobTrait = SSHJob({"trainers": options.ssh[:-1], "spares": options.ssh[-1:]})
    else:
        job = SlurmJob({"trainers": options.slurm - 1, "spares": 1}, python_exe=sys.executable)
    try:
        with tempfile.TemporaryDirectory() as folder:
            checkpoint_path = options.checkpoint or Path(folder, "checkpoint.pt")
            result = run(job, checkpoint_path, Config())
    except (JobError, ConnectionError) as error:
        sys.exit(str(error))
    print(f"final loss {result.final_loss!r}, after {len(result.restarts)} restarts")


if __name__ == "__main__":
    main()
