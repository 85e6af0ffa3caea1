"""Runs a script or a module in this proc, as the `python` command would."""

import os
import runpy
import sys


def run_as_main(argv: list[str]) -> None:
    """`argv` is a path and its arguments, or "-m", a module and its arguments."""
    is_module = argv[0] == "-m"
    saved = sys.argv, list(sys.path)
    sys.argv = argv[is_module:]
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(argv[0])))
    try:
        if is_module:
            runpy.run_module(argv[1], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(argv[0], run_name="__main__")
    finally:
        sys.argv, sys.path[:] = saved
