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


def cancel(job: str, cluster: str | None) -> None:
    _run(["scancel", *_on(cluster), "--quiet", job])


def _on(cluster: str | None) -> list[str]:
    return [] if cluster is None else [f"--clusters={cluster}"]


def _run(command: list[str], script: str = "", extra: Mapping[str, str] | None = None) -> str:
    # These hold a user's default filters, which would hide the job.
    filters = ("SQUEUE_", "SINFO_", "SCANCEL_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(filters)}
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
