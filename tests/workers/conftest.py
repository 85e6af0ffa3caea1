import secrets
import subprocess

import pytest

from monarch.actor import shutdown_context
from workers.support import Worker


@pytest.fixture(autouse=True)
def own_token(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("MONARCH_TOKEN", secrets.token_hex(16))


@pytest.fixture
def start_worker():
    """Takes what `Worker` does. Ask for it after a backend, which looks for stray processes."""
    started = []

    def start(*options, **keywords):
        started.append(Worker(*options, **keywords))
        return started[-1]

    yield start
    try:
        if started:
            shutdown_context().get()
    finally:
        for worker in started:
            worker.close()


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    """`ca` and `private_key`, from each of two authorities. docs/clusters.md has the same steps."""

    def make(folder):
        new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        script = f"""
            {new} -subj /CN=authority -keyout ca.key -out ca.pem
            {new} -subj /CN=machine -keyout machine.key -out machine.crt \
                -CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE
            cat machine.key machine.crt > machine.pem
        """
        subprocess.run(["sh", "-ec", script], cwd=folder, check=True, capture_output=True)
        return {"ca": str(folder / "ca.pem"), "private_key": str(folder / "machine.pem")}

    return [make(tmp_path_factory.mktemp("tls")) for _ in range(2)]
