"""Jobs: hosts from this machine, SSH, Slurm or Kubernetes, kept between runs. See docs/jobs.md."""

from functools import partial
from typing import TYPE_CHECKING

from monarch import _aliases
from monarch.actor import hosts_from_config
from monarch.job._cache import DEFAULT_JOB_PATH
from monarch.job._current import load_current_job, set_current_job
from monarch.job._errors import JobError
from monarch.job._exec import exec_command, shell
from monarch.job._job import JobState, JobTrait, job_load, job_loads
from monarch.job._local import LocalJob, ProcessJob
from monarch.job._slurm import SlurmJob
from monarch.job._ssh import SSHJob
from monarch.job.kubernetes import KubernetesJob
from monarch.telemetry import MeshAdminConfig, TelemetryConfig

__all__ = [
    "DEFAULT_JOB_PATH",
    "JobError",
    "JobState",
    "JobTrait",
    "KubernetesJob",
    "LocalJob",
    "MeshAdminConfig",
    "ProcessJob",
    "SSHJob",
    "SlurmJob",
    "TelemetryConfig",
    "exec_command",
    "hosts_from_config",
    "job_load",
    "job_loads",
    "load_current_job",
    "set_current_job",
    "shell",
]

if not TYPE_CHECKING:
    __getattr__ = partial(_aliases.look_up, __name__)
