"""torchtitan's own training script on its Llamas, with words and texts made here."""

import json
import random
import re

import pytest

from monarch.estimate import estimate
from monarch.sim import AtStep, Crash, Simulation
from monarch.spmd import torchrun

pytestmark = pytest.mark.long

OPTIONS = """
    --model.name llama3 --model.flavor debugmodel --training.dataset c4_test --debug.seed 0
    --training.steps 4 --training.seq_len 16 --training.local_batch_size 2
    --training.mixed_precision_param float32 --lr_scheduler.warmup_steps 1
    --metrics.log_freq 1 --metrics.disable_color_printing
    --checkpoint.enable --checkpoint.interval 2
"""
LAYOUTS = {
    "fsdp": "--parallelism.data_parallel_shard_degree 2",
    "tp": "--parallelism.tensor_parallel_degree 2",
    "pp": "--parallelism.pipeline_parallel_degree 2",
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    words, draw = [f"w{number}" for number in range(50)], random.Random(0)
    vocabulary = {word: number for number, word in enumerate(words)}
    model = {"type": "WordLevel", "unk_token": words[0], "vocab": vocabulary}
    tokenizer = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    lines = [json.dumps({"text": " ".join(draw.choices(words, k=20))}) for _ in range(100)]
    assets, texts = tmp_path_factory.mktemp("assets"), tmp_path_factory.mktemp("texts")
    (assets / "tokenizer.json").write_text(json.dumps(tokenizer))
    (texts / "train.jsonl").write_text("\n".join(lines))
    return ["--model.hf_assets_path", assets, "--training.dataset_path", texts]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_crash_and_a_restart_change_nothing(layout, inputs, capsys):
    def train(*faults):
        """Gives each logged step, with its loss and the norm of its gradient."""
        with Simulation(isolation="process", faults=faults) as sim:
            options = [*OPTIONS.split(), *LAYOUTS[layout].split(), *inputs]
            job = ["-m", "torchtitan.train", "--job.dump_folder", sim.tmp_path, *options]
            assert torchrun(job, nproc_per_node=2, max_restarts=len(faults)) == len(faults)
        log = "".join(capsys.readouterr())
        # A pipeline's first stage has no loss, and logs a negative one.
        found = re.findall(r"step: +(\d+) +loss: +([\d.]+) +grad_norm: +([\d.]+)", log)
        return sorted({tuple(map(float, it)) for it in found}), log

    undisturbed, _ = train()
    assert [step for step, _, _ in undisturbed] == [1, 2, 3, 4]
    assert undisturbed[-1][1] < undisturbed[0][1]
    # The end of step 3, since torchtitan's optimizer holds another, and the steps of both count.
    crashed, log = train(Crash({"gpus": 1}, at=AtStep(6)))
    assert re.search(r"Loading the checkpoint from \S+/step-2", log)
    assert crashed == undisturbed


@pytest.mark.parametrize(
    ("device", "nnodes", "batch", "checkpointed", "tokens_a_second", "reserved_gib"),
    [("H100-96GB", 1, 2, "op", 5762, 82.4), ("A100", 8, 1, "2", 2904, None)],
)
def test_an_estimate_of_llama_3_8b_is_near_the_published_run(
    inputs, tmp_path, device, nnodes, batch, checkpointed, tokens_a_second, reserved_gib
):
    options = f"""
        --model.name llama3 --model.flavor 8B --training.dataset c4_test --training.seq_len 8192
        --training.local_batch_size {batch} --activation_checkpoint.mode selective
        --activation_checkpoint.selective_ac_option {checkpointed}
    """
    job = ["-m", "torchtitan.train", "--job.dump_folder", tmp_path, *options.split(), *inputs]
    found = estimate(job, device=device, nnodes=nnodes, nproc_per_node=8, steps=2, ranks=[0])
    assert (found.fits, found.notes) == (True, ())
    assert batch * 8192 / found.step_seconds == pytest.approx(tokens_a_second, rel=0.2)
    if reserved_gib is not None:
        assert found.peak_bytes / 2**30 == pytest.approx(reserved_gib, rel=0.15)
