"""A checkpoint is written aside and renamed, but never synced. After a power cut the new name is on
the disk, and the data is not.

With --fixed the file is synced before it is renamed.
"""

import json
import os
import sys
import tempfile
import time
import uuid
from pathlib import Path

from monarch.spmd import torchrun

STEPS = 3


def train(folder: Path, fixed: bool) -> None:
    path = folder / "checkpoint.json"
    state = json.loads(path.read_text()) if path.exists() else {"step": 0}
    while state["step"] < STEPS:
        time.sleep(0.2)
        state["step"] += 1
        draft = folder / f"{uuid.uuid4().hex}.draft"
        with draft.open("w") as file:
            json.dump(state, file)
            if fixed:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)


def main(fixed: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        torchrun([__file__, folder, *["--fixed"] * fixed], max_restarts=3)
    print("ok")


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(Path(sys.argv[1]), fixed="--fixed" in sys.argv)
    else:
        main(fixed="--fixed" in sys.argv)
