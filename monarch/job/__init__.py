"""Jobs: hosts from this machine, SSH or Slurm, kept between runs of a script. See docs/jobs.md."""

from monarch.job._errors import JobError
from monarch.job._job import JobState, JobTrait, job_load, job_loads
from monarch.job._local import LocalJob, ProcessJob
from monarch.job._slurm import SlurmJob
from monarch.job._ssh import SSHJob

__all__ = [
    "JobError",
    "JobState",
    "JobTrait",
    "LocalJob",
    "ProcessJob",
    "SSHJob",
    "SlurmJob",
    "job_load",
    "job_loads",
]
