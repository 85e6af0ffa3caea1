import itertools
import os
from pathlib import Path

import pytest
from workers.conftest import certificates, own_token  # noqa: F401

from kube.cluster import KUBELETS_SETTINGS, Kubernetes
from kube.support import Namespace
from monarch.actor import shutdown_context

_numbers = itertools.count()
_refusals = []


def pytest_terminal_summary(terminalreporter):
    for refusal in _refusals:
        terminalreporter.write_line(f"ONLY THE CONTROL PLANE WAS TESTED: {refusal}", red=True)


def machine():
    """What a careless kubelet would change, or leave behind."""
    settings = {name: Path("/proc/sys", name).read_text() for name in KUBELETS_SETTINGS}
    mounts = [line for line in Path("/proc/mounts").read_text().splitlines() if "kube" in line]
    return settings, mounts, sorted(Path("/sys/fs/cgroup").glob("*/kubepods*"))


@pytest.fixture(scope="session")
def kubernetes(tmp_path_factory):
    programs = os.environ.get("MONARCH_TEST_KUBERNETES")
    assert programs, "run these with `make test-kubernetes`, which installs what they need"
    before = machine()
    with Kubernetes(Path(programs), tmp_path_factory.mktemp("kubernetes")) as cluster:
        _refusals.extend(filter(None, [cluster.refusal]))
        yield cluster
    assert machine() == before


@pytest.fixture
def namespace(kubernetes, tmp_path, monkeypatch):
    """A new one, with this test on the pods' network. No other cluster can be reached from it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KUBECONFIG", str(kubernetes.admin))
    for name in list(os.environ):
        if name.startswith("KUBERNETES_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with kubernetes.node.entered():
        namespace = Namespace(kubernetes, f"test-{next(_numbers)}")
        try:
            yield namespace
        finally:
            shutdown_context().get()
            namespace.clear()


@pytest.fixture
def kubelet(kubernetes):
    if kubernetes.refusal:
        pytest.skip(kubernetes.refusal)


@pytest.fixture
def outside(kubernetes, namespace):
    """Puts this test where only the API server can be reached."""
    with kubernetes.laptop.entered():
        yield
