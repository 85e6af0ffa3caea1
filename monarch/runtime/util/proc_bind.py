"""The entries of `spawn_procs(proc_bind=...)`, which follow numactl's options."""

import re
from collections.abc import Mapping

KEYS = ("cpus", "physcpubind", "cpunodebind", "membind")


def parse_list(text: str) -> set[int]:
    """ "0-2,8" gives {0, 1, 2, 8}."""
    numbers: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,5})(?:-(\d{1,5}))?\s*", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not span:
            raise ValueError(f'proc_bind: {text!r} is not a list such as "0-3,8"')
        numbers.update(span)
    return numbers


def checked(entry: Mapping[str, object]) -> dict[str, str]:
    for key, value in entry.items():
        if key not in KEYS:
            raise ValueError(f"proc_bind: unknown key {key!r}; the keys are {', '.join(KEYS)}")
        parse_list(str(value))
    return {key: str(value) for key, value in entry.items()}
