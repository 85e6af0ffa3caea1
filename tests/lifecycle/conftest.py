import pytest

import monarch.actor
from lifecycle.actors import Journal
from lifecycle.support import Script, until


class Faults(list):
    def take(self):
        until(lambda: self)
        return self.pop(0)


@pytest.fixture(autouse=True)
def faults():
    """What reached the fault hook. A test fails if it leaves any untaken.

    Being autouse, it outlasts the backend, so no late fault can interrupt pytest itself.
    """
    faults = Faults()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(monarch.actor, "unhandled_fault_hook", faults.append)
        yield faults
    assert not faults


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path / "journal")


@pytest.fixture
def script(tmp_path):
    started = []

    def start(source):
        started.append(Script(tmp_path / f"script{len(started)}.py", source))
        return started[-1]

    yield start
    for each in started:
        each.close()
