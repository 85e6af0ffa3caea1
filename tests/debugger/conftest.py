import pytest


@pytest.fixture(autouse=True)
def private_places(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("MONARCH_RUNTIME_DIR", str(tmp_path / "run"))
    monkeypatch.setenv("MONARCH_DEBUG_SERVER_PORT", "0")
    for name in ("MONARCH_TOKEN", "MONARCH_DEBUG_SERVER_HOST", "PYTHONBREAKPOINT"):
        monkeypatch.delenv(name, raising=False)
