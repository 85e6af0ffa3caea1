"""Runs a folder's tests of the tensor engine again, with another module's `procs` fixture."""

import importlib
import inspect
from pathlib import Path


def portable_tests(package, left_out=()):
    """By name: those that take a mesh and need no simulator."""
    for path in sorted((Path(__file__).parent / package).glob("test_*.py")):
        if path.stem in ("test_real_processes", "test_gpu", *left_out):
            continue
        for name, test in vars(importlib.import_module(f"{package}.{path.stem}")).items():
            if name.startswith("test_"):
                fixtures = inspect.signature(test).parameters.keys()
                if fixtures & {"procs", "mesh", "idle_mesh"} and "simulation" not in fixtures:
                    yield f"{path.stem}_{name.removeprefix('test_')}", test
