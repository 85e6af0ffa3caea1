"""Installs the contenders and runs a workload file under one, cut off from the network.

Ray tries to reach outside addresses as it starts, so each driver gets a network namespace that
holds only loopback. Ours gets one too, so that all pay the same for it.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tables import OURS

ROOT = Path(__file__).resolve().parent.parent
WORKLOADS = ROOT / "benchmarks" / "workloads"
WORKLOAD_TIMEOUT_S = 90
DRIVER_OVERHEAD_S = 30

_PAYLOAD_LIBRARIES = ("torch==2.13.0", "numpy==2.4.6")


class InstallError(Exception):
    """A peer's virtual environment could not be built."""


@dataclass(frozen=True)
class Outcome:
    values: dict[str, float]  # The workloads that finished.
    error: str | None  # Why the driver ended badly, with its output.


@dataclass(frozen=True)
class Contender:
    name: str
    requirements: tuple[str, ...] = ()  # Empty for ours, which runs under this interpreter.

    @property
    def venv(self) -> Path:
        return ROOT / f".venv-{self.name}"

    @property
    def python(self) -> Path:
        return self.venv / "bin" / "python" if self.requirements else Path(sys.executable)

    def install(self) -> None:
        # Written last, so an interrupted install or a changed pin is noticed.
        stamp = self.venv / "requirements.txt"
        pins = "".join(f"{pin}\n" for pin in self.requirements)
        if not pins or (self.python.exists() and stamp.exists() and stamp.read_text() == pins):
            return
        print(f"Installing {' '.join(self.requirements)} in {self.venv.name}", file=sys.stderr)
        for command in (
            [sys.executable, "-m", "venv", self.venv],
            [self.python, "-I", "-m", "pip", "install", "--quiet", *self.requirements],
        ):
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                raise InstallError(f"could not build {self.venv.name}\n{done.stdout}{done.stderr}")
        stamp.write_text(pins)

    def run(self, script: str, workloads: Sequence[str], isolation: Sequence[str]) -> Outcome:
        """Runs `workloads` in order in one driver process, which stops at the first failure."""
        # A short prefix, because Ray puts Unix sockets deep below it and their paths are limited.
        with tempfile.TemporaryDirectory(prefix="b", ignore_cleanup_errors=True) as name:
            scratch = Path(name)
            results, log = scratch / "results.jsonl", scratch / "log"
            results.touch()
            # Two packages import as `monarch`; the driver checks that it got the right one.
            home = self.venv if self.requirements else ROOT / "monarch"
            command = [
                *(*isolation, str(self.python), str(WORKLOADS / script), *workloads),
                *(f"--results={results}", f"--home={home}", f"--timeout-s={WORKLOAD_TIMEOUT_S}"),
            ]
            timeout_s = DRIVER_OVERHEAD_S + WORKLOAD_TIMEOUT_S * len(workloads)
            problem = supervise(command, self._environment(scratch), scratch, log, timeout_s)
            values = dict(json.loads(line) for line in results.read_text().splitlines())
            if problem is None and len(values) < len(workloads):
                problem = "exited without a result"
            return Outcome(values, problem and f"{problem}\n{log.read_text(errors='replace')}")

    def _environment(self, scratch: Path) -> dict[str, str]:
        env = {**os.environ, "TMPDIR": str(scratch), "RAY_USAGE_STATS_ENABLED": "0"}
        # A peer's procs do not inherit the driver's sys.path.
        folders = [WORKLOADS] if self.requirements else [ROOT, WORKLOADS]
        env["PYTHONPATH"] = os.pathsep.join(map(str, folders))
        # pip compiled the peers' bytecode; without a cache only ours would compile at each start.
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        return env


CONTENDERS = {
    contender.name: contender
    for contender in (
        Contender(OURS),
        Contender("torchmonarch", ("torchmonarch==0.7.0", *_PAYLOAD_LIBRARIES)),
        Contender("simpy", ("simpy==4.1.1",)),
        Contender("ray", ("ray==2.61.0", *_PAYLOAD_LIBRARIES)),
    )
}


def find_isolation() -> list[str] | None:
    """A command prefix that leaves only loopback, or None if this machine permits none."""
    if not shutil.which("unshare"):
        return None
    # `ip` is often outside an ordinary user's PATH. The shell stays, as init, to reap orphans.
    shell = ["sh", "-c", 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && "$@"; exit $?', "sh"]
    # With a PID namespace, even daemons that left the driver's process group end with it.
    for pids in (["--pid", "--kill-child", "--mount-proc"], []):
        for user in ([], ["--map-root-user"]):
            prefix = ["unshare", "--net", *user, *pids, *shell]
            if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
                return prefix
    return None


def supervise(
    command: Sequence[str], env: dict[str, str], cwd: Path, log: Path, timeout_s: float
) -> str | None:
    """Runs `command`, ends what it left behind, and says what went wrong, if anything."""
    # A file, because a surviving grandchild would hold a pipe open for ever.
    with log.open("wb") as output:
        driver = subprocess.Popen(
            command,
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        status = driver.wait(timeout_s)
        return f"exit status {status}" if status else None
    except subprocess.TimeoutExpired:
        return f"still running after {timeout_s} s"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(driver.pid, signal.SIGKILL)
        driver.wait()
