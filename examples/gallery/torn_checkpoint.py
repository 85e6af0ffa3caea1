"""A trainer overwrites its only checkpoint in place, so a crash while saving leaves none.

With --fixed it writes a new file and renames that over the old one.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from monarch.actor import Actor, SupervisionError, endpoint, local_host_mesh, proc_mesh

STEPS = 6


class Trainer(Actor):
    def __init__(self, path: Path, fixed: bool) -> None:
        self.path = path
        self.fixed = fixed
        self.state = {"step": 0, "weight": 0}

    @endpoint
    def restore(self) -> dict[str, int]:
        if self.path.exists():
            self.state = json.loads(self.path.read_text())
        return self.state

    @endpoint
    def step(self) -> dict[str, int]:
        self.state["step"] += 1
        self.state["weight"] += self.state["step"]
        return self.state

    @endpoint
    def save(self) -> None:
        if self.fixed:
            partial = self.path.with_suffix(f".{os.getpid()}")
            partial.write_text(json.dumps(self.state))
            partial.replace(self.path)
        else:
            self.path.write_text(json.dumps(self.state))


def train(trainer: Trainer) -> int:
    state = trainer.restore.call_one().get()
    while state["step"] < STEPS:
        state = trainer.step.call_one().get()
        if state["step"] % 2 == 0:
            trainer.save.call_one().get()
    return state["weight"]


def main(fixed: bool) -> None:
    path = Path(tempfile.mkdtemp()) / "checkpoint.json"
    trainer = proc_mesh(gpus=1).spawn("trainer", Trainer, path, fixed)
    spares = local_host_mesh(3)
    while True:
        try:
            trainer = trainer.replace_failed(spares).get()
            weight = train(trainer)
            break
        except SupervisionError:
            print("the trainer died; resuming from its checkpoint")
    assert weight == sum(range(STEPS + 1)), f"training ended at the wrong weight, {weight}"
    print("ok")


if __name__ == "__main__":
    main(fixed="--fixed" in sys.argv)
