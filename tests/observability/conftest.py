import pytest
from lifecycle.conftest import faults, script  # noqa: F401


@pytest.fixture(autouse=True)
def _private_folders(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("MONARCH_RUNTIME_DIR", str(home / "jobs"))
