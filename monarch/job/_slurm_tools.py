"""Slurm's commands.

They are asked for plain columns. `squeue --json` needs a plugin that sites may lack, changes its
schema between releases, and in 22.05 ignores filters and lists every job on the cluster.
"""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from typing import Final, NamedTuple

from monarch._job_keeper import indented
from monarch.job._errors import JobError

_TIMEOUT_S: Final = 120.0
_ENDED: Final = frozenset(
    {"BOOT_FAIL", "CANCELLED", "COMPLETED", "COMPLETING", "DEADLINE", "FAILED", "NODE_FAIL"}
    | {"OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "SPECIAL_EXIT", "TIMEOUT"}
)
_WAY_TO_SLURM: Final = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


class Status(NamedTuple):
    state: str
    submitted: str  # tells this job from a later one with its number
    nodes: str  # such as "gpu[1-4]"
    reason: str

    @property
    def ended(self) -> bool:
        return self.state in _ENDED

    def __str__(self) -> str:
        return self.state if self.reason in ("", "None") else f"{self.state} ({self.reason})"


def submit(options: Sequence[str], script: str, env: Mapping[str, str]) -> tuple[str, str | None]:
    """The job's number, and its cluster if the site has several."""
    output = _run(["sbatch", "--parsable", *options], script, env)
    found = re.search(r"^(?:Submitted batch job )?(\d+)(?:;(\S+))?\s*$", output, re.MULTILINE)
    if found is None:
        raise JobError(f"sbatch gave no job number:{indented(output)}")
    return found[1], found[2]


def status(job: str, cluster: str | None) -> Status | None:
    """None once Slurm has forgotten the job, which is some minutes after it ends."""
    command = ["squeue", *_on(cluster), "--noheader", "--states=all", f"--jobs={job}"]
    try:
        output = _run([*command, "--format=%T|%V|%N|%r"], extra={"SLURM_TIME_FORMAT": "%s"})
    except JobError as error:
        if "Invalid job id" in str(error):
            return None
        raise
    rows = [line.strip().split("|", 3) for line in output.splitlines() if line.count("|") >= 3]
    return Status(*rows[0]) if rows else None


def hosts(nodes: str, cluster: str | None) -> list[str]:
    """Where each of the nodes is reached, in Slurm's order. That need not be at its name."""
    names = _run(["scontrol", "show", "hostnames", nodes]).split()
    command = ["sinfo", *_on(cluster), "--noheader", "--all", "--Node", f"--nodes={nodes}"]
    try:
        rows = [line.split() for line in _run([*command, "--format=%N %o"]).splitlines()]
    except JobError:  # the site keeps its nodes private
        rows = []
    addresses = dict(row for row in rows if len(row) == 2)
    return [addresses.get(name, name) for name in names]


def per_gpu(partition: str | None) -> tuple[float, float]:
    """The CPUs and megabytes that there are for each GPU, on the nodes where they are fewest."""
    command = ["sinfo", "--noheader", "--exact", "--format=%P|%c|%m|%G"]
    shares = []
    for line in _run(command + [f"--partition={partition}"] * bool(partition)).splitlines():
        row = re.fullmatch(r"(.*)\|(\d+)\+?\|(\d+)\+?\|(.*)", line.strip())
        if row and (partition or row[1].endswith("*")):  # which marks the default one
            counts = re.findall(r"\bgpu(?::[^:,(]+)?:(\d+)(?=[(,]|$)", row[4])
            if gpus := sum(map(int, counts)):
                shares.append((int(row[2]) / gpus, int(row[3]) / gpus))
    if not shares:
        where = f"partition {partition!r}" if partition else "the default partition"
        raise JobError(f"sinfo lists no node with GPUs in {where}")
    return min(cpus for cpus, _ in shares), min(megabytes for _, megabytes in shares)


def cancel(job: str, cluster: str | None) -> None:
    _run(["scancel", *_on(cluster), "--quiet", job])


def _on(cluster: str | None) -> list[str]:
    return [] if cluster is None else [f"--clusters={cluster}"]


def _run(command: list[str], script: str = "", extra: Mapping[str, str] | None = None) -> str:
    # These hold a user's default filters, which would hide the job.
    filters: tuple[str, ...] = ("SQUEUE_", "SINFO_", "SCANCEL_")
    if "SLURM_JOB_ID" in os.environ or "SLURM_JOBID" in os.environ:
        # These describe the allocation that we are in. A new job's srun would obey them.
        filters += ("SLURM_", "SLURMD_", "SRUN_")
    env = {
        name: value
        for name, value in os.environ.items()
        if name in _WAY_TO_SLURM or not name.startswith(filters)
    }
    try:
        done = subprocess.run(
            command,
            input=os.fsencode(script),
            env=env | dict(extra or {}),
            capture_output=True,
            timeout=_TIMEOUT_S,
        )
    except OSError as error:
        raise JobError(
            f"cannot run {command[0]}: {error.strerror}. A SlurmJob needs Slurm's commands on PATH"
        ) from None
    except subprocess.TimeoutExpired:
        raise JobError(f"{command[0]} gave no answer within {_TIMEOUT_S:g} s") from None
    if done.returncode:
        output = (done.stderr or done.stdout).decode(errors="replace")
        raise JobError(f"{command[0]} failed:{indented(output)}")
    return done.stdout.decode(errors="replace")
