"""The script's code is one module in each proc."""

import re
import shutil
import sys
from pathlib import Path

import pytest
from lifecycle.actors import Worker
from probes import run_python

CASES = Path(__file__).with_name("script_cases.py")

LOADER = """
import collections, io
import torch
import torch.distributed as dist
from monarch.actor import Actor, endpoint, proc_mesh

print("the script runs once")
Batch = collections.namedtuple("Batch", "values")
OFFSET = 0

class Squares(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index * index + OFFSET

def collate(items):
    return Batch(torch.tensor(items))

@torch.compile(backend="eager")
def double(x):
    return 2 * x

def set_offset(context):
    global OFFSET
    OFFSET = 100

class Trainer(Actor):
    @endpoint
    def load(self, method):
        options = dict(num_workers=1, collate_fn=collate, multiprocessing_context=method)
        loader = torch.utils.data.DataLoader(Squares(), 2, **options)
        return [double(batch.values).tolist() for batch in loader if type(batch) is Batch]

    @endpoint
    def save_and_gather(self):
        torch.save(Batch(1), file := io.BytesIO())
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_gather_object(gathered := [None], Batch(2))
        return file.getvalue(), gathered

trainer = proc_mesh(gpus=1, setup=set_offset).spawn("trainer", Trainer)
for method in ("fork", "spawn", "forkserver"):
    print(trainer.load.call_one(method).get())
saved, gathered = trainer.save_and_gather.call_one().get()
print(torch.load(io.BytesIO(saved), weights_only=False), gathered)
"""


@pytest.fixture(scope="module", params=["sim", "in-process", "real"])
def outcomes(request, tmp_path_factory):
    script = shutil.copy(CASES, tmp_path_factory.mktemp("script"))  # one case deletes it
    return dict(line.split(": ", 1) for line in run_python(script, request.param).splitlines())


@pytest.mark.parametrize("case", re.findall(r"^def (case_\w+)", CASES.read_text(), re.MULTILINE))
def test_in_the_script(outcomes, case):
    assert outcomes[case] == "holds"


@pytest.mark.long
def test_torch_finds_the_scripts_code_under_every_start_method(tmp_path):
    (tmp_path / "train.py").write_text(LOADER)
    assert run_python("-W", "ignore", tmp_path / "train.py").splitlines() == [
        "the script runs once",
        *["[[200, 202], [208, 218]]"] * 3,
        "Batch(values=1) [Batch(values=2)]",
    ]


def test_the_scripts_arguments_reach_no_proc(isolated_backend, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--depth", "9"])
    worker = isolated_backend.proc_mesh(gpus=1).spawn("worker", Worker)
    assert worker.run.call_one(lambda: sys.argv[1:]).get() == []
    assert sys.argv[1:] == ["--depth", "9"]
