"""The file that names the latest checkpoint is moved on while `async_save` is still writing it.

With --fixed it is moved once the save has ended.
"""

import os
import sys
import tempfile
import time
import uuid
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from monarch.spmd import torchrun

STEPS = 2


def write_whole(path: Path, text: str) -> None:
    draft = path.with_name(f"{uuid.uuid4().hex}.draft")
    draft.write_text(text)
    draft.replace(path)


def train(folder: Path, fixed: bool) -> None:
    dist.init_process_group("gloo")
    background, latest = dist.new_group(backend="gloo"), folder / "latest"
    state = {"step": torch.tensor(0)}
    if latest.exists():
        checkpoint = folder / latest.read_text()
        assert (checkpoint / ".metadata").exists(), "the latest checkpoint is unfinished"
        dcp.load(state, checkpoint_id=checkpoint)
    while state["step"] < STEPS:
        state["step"] += 1
        name = f"{state['step']}-{os.environ['TORCHELASTIC_RESTART_COUNT']}"
        saving = dcp.async_save(state, checkpoint_id=folder / name, process_group=background)
        if fixed:
            saving.result()
        if dist.get_rank() == 0:
            write_whole(latest, name)
        time.sleep(0.2)  # the next step overlaps the save
        saving.result()
    dist.destroy_process_group()


def main(fixed: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        torchrun([__file__, folder, *["--fixed"] * fixed], nproc_per_node=2, max_restarts=3)
    print("ok")


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(Path(sys.argv[1]), fixed="--fixed" in sys.argv)
    else:
        main(fixed="--fixed" in sys.argv)
