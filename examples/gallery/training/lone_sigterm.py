"""A rank that gets SIGTERM stops to save, while the others, which got none, go on training.

With --fixed the ranks agree at each step on whether any of them has had notice.
"""

import os
import signal
import sys
import tempfile
import time
import uuid
from pathlib import Path

import torch
import torch.distributed as dist

from monarch.spmd import torchrun

STEPS = 4


def write_whole(path: Path, text: str) -> None:
    draft = path.with_name(f"{uuid.uuid4().hex}.draft")
    draft.write_text(text)
    draft.replace(path)


def train(folder: Path, fixed: bool) -> None:
    notices = []
    signal.signal(signal.SIGTERM, lambda number, frame: notices.append(number))
    dist.init_process_group("gloo")
    latest = folder / "latest"
    for step in range(int(latest.read_text()) if latest.exists() else 0, STEPS):
        time.sleep(0.2)
        dist.all_reduce(torch.ones(1))
        must_stop = torch.tensor(len(notices))
        if fixed:
            dist.all_reduce(must_stop)
        if must_stop:
            if dist.get_rank() == 0:
                write_whole(latest, str(step + 1))
            dist.barrier()
            sys.exit("preempted")
    dist.destroy_process_group()


def main(fixed: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        torchrun([__file__, folder, *["--fixed"] * fixed], nnodes=2, max_restarts=3)
    print("ok")


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(Path(sys.argv[1]), fixed="--fixed" in sys.argv)
    else:
        main(fixed="--fixed" in sys.argv)
