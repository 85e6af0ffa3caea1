"""How many runs `explore` needs to find each bug of the gallery, with and without guidance.

python benchmarks/search.py [--seeds 10] [NAME ...]
"""

import argparse
import importlib
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from monarch.sim import BadGradient, Counterexample, DiskError, explore

ROOT = Path(__file__).resolve().parents[1]
EXAMPLES = ROOT / "examples"
RUNS = 200
OPTIONS = {
    "full_disk": {"kinds": [DiskError]},
    "lone_nan": {"kinds": [BadGradient]},
    "no_fsync": {"durability": "fsync"},
}


def bugs() -> dict[str, Callable[[], object]]:
    sys.path[:0] = [str(EXAMPLES), str(ROOT / "tests" / "sim")]
    found: dict[str, Callable[[], object]] = {}
    for path in sorted(EXAMPLES.glob("gallery/**/*.py"), key=lambda path: path.stem):
        name = ".".join(path.relative_to(EXAMPLES).with_suffix("").parts)
        found[path.stem] = partial(importlib.import_module(name).main, fixed=False)
    train = importlib.import_module("test_report").train
    return found | {"in_recovery": partial(train, on_lost_in_recovery=lambda: 1 / 0)}


def runs_to_find(program: Callable[[], object], **options: Any) -> float:
    # Shrinking comes after the find, and would take most of the time.
    with mock.patch("monarch.sim._search.explore.shrink", lambda plan, *_: plan):
        try:
            explore(program, RUNS, **options)
        except Counterexample as found:
            return found.report.runs
    return float("inf")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="of scripts in the gallery; by default, all")
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    print("| Bug | Guided: median | most | Unguided: median | most |\n|---|---|---|---|---|")
    for name, program in bugs().items():
        if name in options.names or not options.names:
            cells = [f"`{name}`"]
            for guided in (True, False):
                search = partial(runs_to_find, program, guided=guided, **OPTIONS.get(name, {}))
                runs = [search(seed=seed) for seed in range(options.seeds)]
                cells += [f"{statistics.median(runs):g}", f"{max(runs):g}"]
            print(f"| {' | '.join(cells)} |".replace("inf", f"over {RUNS}"), flush=True)


if __name__ == "__main__":
    main()
