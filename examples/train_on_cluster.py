"""Trains the demo's language model on a cluster, and carries on if a host is lost.

    python train_on_cluster.py --ssh gpu1 gpu2 gpu3
    python train_on_cluster.py --slurm 3
    python train_on_cluster.py --kubernetes 2 --namespace research --image example.com/trainer:1
    monarch sim train_on_cluster.py --slurm 3

The last host is a spare, except on Kubernetes, where a lost pod comes back. The hosts are kept for
the next run: `monarch kill` gives them back.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from data_parallel import Config, Result, train
from train_lm import display, read_text

from monarch.job import JobError, JobTrait, SlurmJob, SSHJob
from monarch.job.kubernetes import ImageSpec, KubeConfig, KubernetesJob


def run(job: JobTrait, checkpoint_path: Path, config: Config) -> Result:
    state = job.state()
    procs = state.trainers.spawn_procs({"gpus": 1}, escalate=False)
    with display("training", config.steps) as progress:
        callbacks = progress.step, progress.restart
        spares = getattr(state, "spares", None)
        return train(procs, read_text(None), checkpoint_path, config, *callbacks, spares)


def kubernetes_job(pods: int, namespace: str, image: str) -> JobTrait:
    """The image has this folder on its PYTHONPATH, as the one in docs/kubernetes.md does."""
    is_in_pod = "KUBERNETES_SERVICE_HOST" in os.environ
    path = os.environ.get("KUBECONFIG") or "~/.kube/config"
    job = KubernetesJob(namespace, kubeconfig=None if is_in_pod else KubeConfig.from_path(path))
    job.add_mesh("trainers", pods, image_spec=ImageSpec(image))
    return job


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    where = parser.add_mutually_exclusive_group(required=True)
    where.add_argument("--ssh", nargs="+", metavar="HOST")
    where.add_argument("--slurm", type=int, metavar="NODES")
    where.add_argument("--kubernetes", type=int, metavar="PODS")
    parser.add_argument("--namespace", default="default", help="for --kubernetes")
    parser.add_argument("--image", help="for --kubernetes")
    parser.add_argument("--checkpoint", type=Path, help="a file to keep, and to resume from")
    options = parser.parse_args(argv)

    if options.kubernetes is not None:
        if options.kubernetes < 1 or not options.image:
            parser.error("--kubernetes takes at least one pod, and an --image")
        job = kubernetes_job(options.kubernetes, options.namespace, options.image)
    elif (len(options.ssh) if options.ssh else options.slurm) < 2:
        parser.error("it takes at least two hosts: one to train, and a spare")
    elif options.ssh:
        job = SSHJob({"trainers": options.ssh[:-1], "spares": options.ssh[-1:]})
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
