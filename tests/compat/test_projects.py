"""Real projects that were written for Meta's Monarch run on ours."""

from black_box import VENV, run


def test_torchforge_and_torchstore_run():
    assert run("real", "programs/projects.py", VENV / "projects") == {
        "torchforge": {
            "actor": [11],
            "fanout": [101, 101],
            "route": [102, 102],
            "procs": [3, 0],
        },
        "torchstore": {"large": True, "weight": [[3.0, 3.0], [3.0, 3.0]]},
    }
