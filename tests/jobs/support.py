import os
import subprocess
import sys
from pathlib import Path

from monarch.actor import Actor, endpoint
from monarch.job import JobState, JobTrait

TOKEN = "a secret for these tests"
CACHE = Path(".monarch/job_state.pkl")
AWKWARD = "a b'c\"d $(touch injected) `touch injected`; touch injected #%j"

# As sshd does it: the last word goes to a shell, which greets.
SSH = """
for word; do host=$command; command=$word; done
[ "$host" = down ] && { echo "ssh: connect to host down: No route to host" >&2; exit 255; }
printf Welcome
SSH_CONNECTION="127.0.0.1 1 127.0.0.1 22" exec env -u MONARCH_TOKEN sh -c "$command"
"""


class Probe(Actor):
    @endpoint
    def getenv(self, name):
        return os.environ.get(name)


class Ledger(JobTrait):
    """A user's job, which notes in a file what is asked of it."""

    def __init__(self, size):
        self.size = size

    def _create(self, client_script):
        self.granted = f"{self.size} hosts"
        self._note("create")

    def _state(self):
        return JobState({"hosts": self.granted})

    def can_run(self, spec):
        return isinstance(spec, Ledger) and spec.size == self.size

    def _kill(self):
        self._note("kill")

    def _note(self, what):
        with open("ledger", "a") as file:
            print(what, self.size, file=file)


def ledger():
    return Path("ledger").read_text().splitlines() if os.path.exists("ledger") else []


def python(*arguments, status=0, **options):
    done = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=90, **options
    )
    assert done.returncode == status, done.stderr
    return done


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
