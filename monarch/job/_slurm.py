"""Workers on the nodes of a Slurm allocation."""

import atexit
import contextlib
import dataclasses
import os
import re
import shlex
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Final, TypedDict

from monarch._job_keeper import START_TIMEOUT_S, end_of, indented, tls_options
from monarch._public import public
from monarch.actor import _backend_choice
from monarch.job import _record
from monarch.job import _slurm_tools as slurm
from monarch.job import _ssh_tools as ssh
from monarch.job._cache import DEFAULT_JOB_PATH, StrPath
from monarch.job._errors import JobError, say
from monarch.job._job import JobState
from monarch.job._tunnel import Route, TunnellingJob, greets
from monarch.job._worker_job import (
    checked_names,
    checked_number,
    checked_sizes,
    checked_text,
    checked_tls,
    checked_words,
    tls_here,
)

_BATCH_VARIABLE: Final = "MONARCH_BATCH_JOB"  # set for a client_script
_COMPLETING_S: Final = 10.0
_FAILED_TASK: Final = re.compile(r"srun: error: (?:(?!srun: ).)*: tasks? ")
_PROBE_TIMEOUT_S: Final = 10.0
_PROBES_MAX: Final = 8
_SQUEUE_FAILURES_MAX: Final = 5
# A node's one worker is to have all that the job has there, and not what one task has.
_WHOLE_NODE: Final = """\
if [ -n "$SLURM_GPUS_PER_TASK" ] && [ -z "$SLURM_GPUS_PER_NODE" ]; then
    export SLURM_GPUS_PER_NODE=$((${SLURM_GPUS_PER_TASK##*:} * ${SLURM_NTASKS_PER_NODE:-1}))
fi
unset SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_GPUS_PER_TASK
unset SLURM_GPU_BIND SLURM_TRES_BIND
"""


class _Allocation(TypedDict):
    job: str
    cluster: str | None
    submitted: str | None
    log: str
    hosts: list[str] | None  # once their workers listen


class _Useless(JobError):
    """The allocation will never give its hosts, so it is given back."""


@public("monarch.job")
@dataclasses.dataclass(eq=False)
class SlurmJob(TunnellingJob):
    """A job that gets its hosts from Slurm: one `sbatch` starts a worker on each node.

    Run the script where Slurm's commands work, such as on a login node.

    Args:
        meshes: The number of hosts in each mesh, by name, such as `{"trainers": 4}`. The nodes are
            divided among them in order.
        python_exe: A Python on the nodes that has Monarch.
        slurm_args: More options for `sbatch`, such as `["--constraint=h100"]`. They override the
            others.
        monarch_port: The port at which each worker listens, on every IPv4 interface.
        job_name: The value of `--job-name`.
        ntasks_per_node: The value of `--ntasks-per-node`. A node still has one worker.
        time_limit: The value of `--time`, such as "2:00:00".
        partition: The value of `--partition`.
        log_dir: The folder of `slurm-JOBID.out`, which gets the output of the workers and their
            procs; by default, the current one.
        exclusive: Whether to pass `--exclusive`, which gives all of a node's CPUs, but not
            its memory.
        gpus_per_node: The value of `--gpus-per-node`.
        cpus_per_task: The value of `--cpus-per-task`.
        mem: The value of `--mem`. "0" is all of a node's memory.
        job_start_timeout: The seconds that `state()` waits in the queue before it cancels the job.
            None is no limit.
        account: The value of `--account`.
        qos: The value of `--qos`.
        gpus_per_task: The value of `--gpus-per-task`. Unless it is `exclusive`, the job then asks
            for the same share of a node's CPUs and memory, where those are not given.
        ca: For TLS, a PEM file with the certificate of the authority. Every host has it at
            that path too.
        private_key: For TLS, a PEM file with a key and then its certificate, likewise.
        out_of_cluster: Whether the first node is a gateway for all traffic with the nodes, which
            then need not be able to connect to this machine.
        ssh_host: With `out_of_cluster`, a machine that reaches the nodes, if this one does not. An
            `ssh` tunnel is kept open through it.
        ssh_args: More words for that `ssh`.
        attach_to: The address of a gateway of your own, such as a forwarded port of any one of the
            workers. See `monarch.actor.attach`.
    """

    meshes: Mapping[str, int]
    python_exe: str = "python"
    slurm_args: Sequence[str] = ()
    monarch_port: int = 22222
    job_name: str = "monarch_job"
    ntasks_per_node: int = 1
    time_limit: str | None = None
    partition: str | None = None
    log_dir: str | None = None
    exclusive: bool = True
    gpus_per_node: int | str | None = None
    cpus_per_task: int | None = None
    mem: str | None = None
    job_start_timeout: float | None = None
    account: str | None = None
    qos: str | None = None
    gpus_per_task: int | None = _record.added()
    ca: str | None = _record.added()
    private_key: str | None = _record.added()
    out_of_cluster: bool = _record.added(False)
    attach_to: str | None = _record.added()
    ssh_host: str | None = _record.added()
    ssh_args: Sequence[str] = _record.added(())

    _NOT_COMPARED = ("job_start_timeout", "out_of_cluster", "attach_to", "ssh_host", "ssh_args")

    def __post_init__(self) -> None:
        self.meshes = {} if self.meshes == {} else checked_sizes(self.meshes)  # see add_mesh
        if self.gpus_per_task is not None:
            checked_number("gpus_per_task", self.gpus_per_task, least=1)
        self.python_exe = checked_text("python_exe", self.python_exe)
        self.slurm_args = _checked_options(self.slurm_args)
        checked_number("monarch_port", self.monarch_port, least=1, most=65535)
        self.log_dir = None if self.log_dir is None else checked_text("log_dir", self.log_dir)
        self.ca, self.private_key = checked_tls(self.ca, self.private_key)
        self._check_way_in()
        self.ssh_args = checked_words("ssh_args", self.ssh_args) or ()
        if self.ssh_host is not None:
            self.ssh_host = ssh.checked_host(self.ssh_host)
            if not self.out_of_cluster:
                raise ValueError("ssh_host is for a tunnel, so it needs out_of_cluster=True")
        for name, value in self._options().items():
            if not isinstance(value, int | None):
                checked_text(f"the value for --{name}", value)
        if not isinstance(self.exclusive, int | None):
            raise TypeError(f"exclusive must be True or False, not {self.exclusive!r}")
        timeout = self.job_start_timeout
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise ValueError(f"job_start_timeout must be seconds above zero, not {timeout!r}")

    @property
    def job_id(self) -> str | None:
        """Slurm's number for this job, as a string; or None if the job is not active."""
        return None if self._allocation is None else str(self._allocation["job"])

    def add_mesh(self, name: str, num_nodes: int) -> None:
        """Adds a mesh to those that this job will ask for, or changes the size of one.

        Args:
            name: The mesh's name.
            num_nodes: Its number of hosts.

        Raises:
            JobError: The job is active, so it has asked already.
        """
        self._require_inactive("add_mesh")
        self.meshes = {**self.meshes, **checked_sizes({name: num_nodes})}

    def share_node(self, tasks_per_node: int, gpus_per_task: int, partition: str) -> None:
        """Makes this job ask for some of each node's GPUs, and leave the rest to other jobs.

        It also asks for the same share of the CPUs and memory, unless `cpus_per_task` or `mem` is
        set. Jobs that share a node need different values of `monarch_port`.

        Args:
            tasks_per_node: The value of `--ntasks-per-node`.
            gpus_per_task: The value of `--gpus-per-task`.
            partition: The value of `--partition`.

        Raises:
            JobError: The job is active, so it has asked already.
        """
        self._require_inactive("share_node")
        self.ntasks_per_node, self.gpus_per_task, self.partition = (
            checked_number("tasks_per_node", tasks_per_node, least=1),
            checked_number("gpus_per_task", gpus_per_task, least=1),
            checked_text("partition", partition),
        )
        self.exclusive, self.gpus_per_node = False, None

    def _require_inactive(self, method: str) -> None:
        if self.active:
            raise JobError(f"call {method}() before state() or apply(), or kill() the job first")

    def state(self, cached_path: StrPath | None = DEFAULT_JOB_PATH) -> JobState:
        """Waits in Slurm's queue for the nodes, and returns them as a `JobState` of `HostMesh`es.

        It reuses or replaces the cached job as `JobTrait.state` does.

        Args:
            cached_path: The file in which the job is remembered between runs. With None, no cache
                is read or written.

        Raises:
            JobError: The job was rejected, has ended, or passed `job_start_timeout`. The text gives
                Slurm's reason.
            ConnectionError: A worker cannot be attached.
        """
        checked_names(self.meshes)  # before a cached job is killed to make way for this one
        return super().state(None if _BATCH_VARIABLE in os.environ else cached_path)

    def _describe(self) -> str:
        return f"Slurm job {self.job_id}"

    def _sizes(self) -> dict[str, int]:
        return dict(self.meshes)

    def _options(self) -> dict[str, object]:
        return {
            "job-name": self.job_name,
            "nodes": sum(self.meshes.values()),
            "ntasks-per-node": self.ntasks_per_node,
            "time": self.time_limit,
            "partition": self.partition,
            "gpus-per-node": self.gpus_per_node,
            "gpus-per-task": self.gpus_per_task,
            "cpus-per-task": self.cpus_per_task,
            "mem": self.mem,
            "account": self.account,
            "qos": self.qos,
        }

    def _share(self) -> dict[str, object]:
        """The options for CPUs and memory that go with this job's part of a node's GPUs."""
        if self.exclusive or not self.gpus_per_task or (self.cpus_per_task and self.mem):
            return {}
        cpus, megabytes = (each * self.gpus_per_task for each in slurm.per_gpu(self.partition))
        share: dict[str, object] = {"cpus-per-task": self.cpus_per_task or max(1, int(cpus))}
        if any(word.startswith("--mem") for word in self.slurm_args):
            return share  # sbatch refuses --mem beside --mem-per-cpu
        return {**share, "mem": self.mem or f"{int(megabytes * int(self.ntasks_per_node or 1))}M"}

    def _script(self, client_script: str | None) -> str:
        python = os.path.expanduser(self.python_exe)
        nodes = sum(self.meshes.values())
        # One worker's death must not end the others.
        srun = ["srun", "--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--cpu-bind=none"]
        srun += [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--export=ALL"]
        worker = ["-P", "-m", "monarch", "worker", "--listen", f"tcp://0.0.0.0:{self.monarch_port}"]
        worker += tls_options(**tls_here(self.ca, self.private_key))
        workers = f"{_WHOLE_NODE}exec {shlex.join([*srun, '--', python, *worker])}"
        if client_script is None:
            return f"#!/bin/sh\n{workers}\n"
        client = shlex.join([python, os.path.abspath(client_script)])
        return f"#!/bin/sh\n({workers}) &\n{_BATCH_VARIABLE}=$SLURM_JOB_ID exec {client}\n"

    def _create(self, client_script: str | None) -> None:
        checked_names(self.meshes)
        folder = Path(self.log_dir or ".").expanduser().absolute()
        job, cluster = os.environ.get(_BATCH_VARIABLE), None
        if job is None:
            if client_script is not None and not os.path.isfile(client_script):
                raise JobError(f"there is no client_script {client_script}")
            folder.mkdir(parents=True, exist_ok=True)
            options = self._options() | self._share()
            options["output"] = f"{str(folder).replace('%', '%%')}/slurm-%j.out"
            words = [f"--{name}={value}" for name, value in options.items() if value is not None]
            words += ["--no-kill", "--no-requeue", *["--exclusive"] * bool(self.exclusive)]
            token = {"MONARCH_TOKEN": _backend_choice.user_token_text()}
            script = self._script(client_script)
            job, cluster = slurm.submit([*words, *self.slurm_args], script, token)
        self._allocation = _Allocation(
            job=job, cluster=cluster, submitted=None, log=f"{folder}/slurm-{job}.out", hosts=None
        )
        try:
            self._status()
        except JobError:
            pass  # it has been submitted, and must be remembered
        except KeyboardInterrupt:  # too early to be remembered
            slurm.cancel(job, cluster)
            raise

    def _restore(self, allocation: Any) -> None:
        checked_names(self.meshes)
        if not isinstance(allocation, dict):
            raise ValueError("it has no allocation")
        if not checked_text("its job", allocation["job"]).isdecimal():
            raise ValueError(f"{allocation['job']!r} is not the number of a Slurm job")
        kept = {key: allocation[key] for key in _Allocation.__annotations__}
        checked_text("its log", kept["log"])
        for key in ("cluster", "submitted"):
            if kept[key] is not None:
                checked_text(f"its {key}", kept[key])
        if (hosts := kept["hosts"]) is not None:
            if not isinstance(hosts, list) or len(hosts) != sum(self.meshes.values()):
                raise ValueError("its hosts do not match its meshes")
            for host in checked_words("its hosts", hosts):
                _backend_choice.dialled_address(f"tcp://{host}:{self.monarch_port}")
        self._allocation = kept

    def _state(self) -> JobState:
        if self._attached_state():
            self._addresses()  # raises if the job has ended since
        state = super()._state()
        atexit.unregister(self._explain_loss)
        atexit.register(self._explain_loss)
        return state

    def _explain_loss(self) -> None:
        """All that the script itself has heard is that its hosts or procs are gone."""
        with contextlib.suppress(JobError):
            if self._has_losses() and (ending := self._ending(self._status())):
                say(f"{self._describe()} {ending}")

    def _addresses(self) -> list[str]:
        try:
            status = self._wait_in_queue()
            if self._allocation["hosts"] is None:
                hosts = slurm.hosts(status.nodes, self._allocation["cluster"])
                if len(hosts) < (wanted := sum(self.meshes.values())):
                    raise _Useless(f"{self._describe()} has {len(hosts)} nodes, not {wanted}")
                self._wait_for_workers(hosts[:wanted])
                self._allocation["hosts"] = hosts[:wanted]
        except _Useless as error:
            self.kill()
            raise JobError(str(error)) from None
        return [f"tcp://{host}:{self.monarch_port}" for host in self._allocation["hosts"]]

    def _damage(self) -> str | None:
        status = self._status()
        if ending := self._ending(status):
            return f"it {ending}"
        assert status is not None
        if hosts := self._allocation["hosts"]:
            left = slurm.hosts(status.nodes, self._allocation["cluster"])
            for host in hosts:
                if host not in left:
                    return f"it has lost the node at {host}"
            if self.attach_to is None and (silent := self._silent(hosts)):
                return f"its worker on {silent[0]} has ended"
        return None

    def _release(self) -> None:
        status = self._status()
        if status is not None and not status.ended and _BATCH_VARIABLE not in os.environ:
            slurm.cancel(self._allocation["job"], self._allocation["cluster"])
            self._status()

    def _status(self) -> slurm.Status | None:
        """COMPLETING hides how a job ended, so that is given some time to pass."""
        allocation: _Allocation = self._allocation
        for waited_s in _polls():
            status = slurm.status(allocation["job"], allocation["cluster"])
            if status is None or allocation["submitted"] not in (None, status.submitted):
                return None
            allocation["submitted"] = status.submitted
            if status.state != "COMPLETING" or waited_s > _COMPLETING_S:
                break
        return status

    def _ending(self, status: slurm.Status | None) -> str | None:
        if status is not None and not status.ended:
            return None
        how = f"ended: {status}" if status else "ended, and Slurm has since forgotten it"
        return how + self._log_end()

    def _require_alive(self, status: slurm.Status | None) -> slurm.Status:
        if ending := self._ending(status):
            raise _Useless(f"{self._describe()} {ending}")
        assert status is not None
        return status

    def _wait_in_queue(self) -> slurm.Status:
        told, failures = "PENDING", 0  # every job is that for a moment, with no reason
        for waited_s in _polls():
            try:
                found, failures = self._status(), 0
            except JobError as error:  # a busy controller drops some requests
                if (failures := failures + 1) == _SQUEUE_FAILURES_MAX:
                    raise JobError(f"{self._describe()} is left in the queue: {error}") from None
                continue
            status = self._require_alive(found)
            if status.state == "RUNNING":
                break
            if str(status) != told:
                say(f"{self._describe()} is {(told := str(status))}")
            self._require_patience(status, waited_s)
        return status

    def _wait_for_workers(self, hosts: list[str]) -> None:
        """A job is RUNNING while its nodes' prologs are, and their health checks can be long."""
        prolog_s = None  # how long they have been seen to last
        for waited_s in _polls(longest_s=2.0):
            if not (hosts := self._silent(hosts)):
                return
            status = self._require_alive(self._status())
            if status.reason == "Prolog":
                if prolog_s is None:
                    say(f"{self._describe()} is {status}")
                prolog_s = waited_s
                self._require_patience(status, waited_s)
                continue
            problem = f"{self._describe()} started no worker on {', '.join(hosts)}"
            needs = (
                f"python_exe, now {self.python_exe!r}, must be a Python there that has Monarch, and"
                f" monarch_port ({self.monarch_port}) must be free"
            )
            if _FAILED_TASK.search(end_of(self._allocation["log"])):
                raise _Useless(f"{problem}. {needs}{self._log_end()}")
            limit_s = max(START_TIMEOUT_S, self.job_start_timeout or 0)
            if waited_s - (prolog_s or 0) > limit_s:
                if self.attach_to is not None:
                    raise JobError(
                        f"no worker of {self._describe()} answers at {self.attach_to}, which must"
                        f" lead to port {self.monarch_port} of {hosts[0]} or another of its nodes."
                        " The job is left as it is; `monarch kill` ends it"
                    )
                raise _Useless(
                    f"{problem} within {limit_s:g} s, and has been cancelled. If nodes are that"
                    f" slow to start a step, set a longer job_start_timeout. Otherwise {needs}"
                    + self._log_end()
                )

    def _require_patience(self, status: slurm.Status, waited_s: float) -> None:
        limit_s = None if self._allocation["hosts"] else self.job_start_timeout
        if limit_s is not None and waited_s >= limit_s:
            raise _Useless(
                f"{self._describe()} was still {status} after job_start_timeout"
                f" ({limit_s:g} s), and has been cancelled"
            )

    def _routes(self) -> list[Route]:
        if self.ssh_host is None:
            return []
        return [Route(self.ssh_host, worker) for worker in self._addresses()]

    def _silent(self, hosts: list[str]) -> list[str]:
        """Those whose workers do not listen. The user's own gateway speaks for them all."""
        if self.attach_to is not None:
            return [] if greets(self.attach_to, _PROBE_TIMEOUT_S) else hosts
        with ThreadPoolExecutor(_PROBES_MAX) as pool:
            answers = list(pool.map(self._listens, hosts))
        return [host for host, listens in zip(hosts, answers, strict=True) if not listens]

    def _listens(self, host: str) -> bool:
        try:
            if self.ssh_host is None:
                socket.create_connection((host, self.monarch_port), _PROBE_TIMEOUT_S).close()
                return True
            return ssh.listens(self.ssh_args, self.ssh_host, f"{host}:{self.monarch_port}")
        except ConnectionRefusedError:
            return False
        except (OSError, JobError) as error:
            raise JobError(
                f"cannot reach port {self.monarch_port} of {host}, a node of {self._describe()}:"
                f" {getattr(error, 'strerror', None) or error}. The job is left as it is;"
                " `monarch kill` ends it"
            ) from None

    def _log_end(self) -> str:
        output = end_of(self._allocation["log"])
        return f"\n{self._allocation['log']} ends with:{indented(output)}" if output.strip() else ""


def _polls(longest_s: float = 10.0) -> Iterator[float]:
    """The time waited so far, at ever longer intervals: Slurm's controller is shared."""
    started_s, pause_s = time.monotonic(), 0.2
    while True:
        yield time.monotonic() - started_s
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.25, longest_s)


def _checked_options(slurm_args: Sequence[str]) -> list[str]:
    """As words for sbatch. "--time 10" is two, as it would be after #SBATCH."""
    words: list[str] = []
    for argument in checked_words("slurm_args", slurm_args):
        takes_value = words and re.fullmatch(r"--[\w-]+|-\w", words[-1])
        if found := re.fullmatch(r"(--[\w-]+|-\w)\s+(.+)", argument, re.DOTALL):
            words += found.groups()
        elif argument.startswith("-") or takes_value:
            words.append(argument)
        else:  # sbatch would run it as the job's script
            raise ValueError(f"slurm_args holds {argument!r}, which is not an option")
    return words


_record.KINDS.update(slurm=SlurmJob)
