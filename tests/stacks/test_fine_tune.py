"""examples/fine_tune.py, with a tiny random model of distilgpt2's class."""

import importlib.util
from pathlib import Path

import pytest
import torch

import monarch
from monarch.actor import proc_mesh
from monarch.sim import Simulation

pytestmark = pytest.mark.long

EXAMPLE = Path(__file__).parents[2] / "examples" / "fine_tune.py"


@pytest.fixture(scope="module")
def example():
    spec = importlib.util.spec_from_file_location("fine_tune", EXAMPLE)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def tiny(example, tmp_path_factory):
    from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

    folder = tmp_path_factory.mktemp("tiny")
    tokenizer = GPT2Tokenizer().train_new_from_iterator(example.TEXTS, vocab_size=400)
    tokenizer.save_pretrained(folder)
    config = GPT2Config(n_positions=64, n_embd=32, n_layer=2, n_head=2, vocab_size=len(tokenizer))
    config.bos_token_id = config.eos_token_id = tokenizer.eos_token_id
    torch.manual_seed(0)
    GPT2LMHeadModel(config).save_pretrained(folder)
    return ["--model", str(folder), "--rate", "0.01"]


def test_on_real_processes_it_matches_one_process_and_learns_its_text(example, tiny, capsys):
    example.main(example.parse([*tiny, "--steps", "30", "--no-dropout", "--compare"]))
    _, *rows, text = capsys.readouterr().out.splitlines()
    _, ours, alone = zip(*(map(float, row.split()) for row in rows), strict=True)
    assert len(ours) == 30
    assert ours == pytest.approx(alone, abs=0.02)
    assert text == example.TEXTS[1]


def test_on_cuda_tensors_it_matches_too_and_generates_what_the_saved_model_does(
    example, tiny, tmp_path
):
    options = example.parse([*tiny, "--steps", "6", "--no-dropout"])
    with Simulation():
        mesh = monarch.spawn_tensor_engine(proc_mesh(gpus=2))
        losses = example.fine_tune(mesh, options, "cuda", tmp_path)
        text = example.complete(mesh, tmp_path, "cuda")
        mesh.exit()
    assert losses == pytest.approx(example.train_alone(options, "cpu"), abs=0.02)
    saved, tokenizer = example.load(tmp_path), example.AutoTokenizer.from_pretrained(tmp_path)
    assert saved.lm_head.weight is saved.transformer.wte.weight
    ids = saved.generate(**tokenizer(example.PROMPT, return_tensors="pt"), max_new_tokens=12)
    assert text == tokenizer.decode(ids[0], skip_special_tokens=True)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_with_dropout_checkpointing_changes_no_loss(example, tiny, tmp_path, device, monkeypatch):
    def losses(*flags):
        options = example.parse([*tiny, "--steps", "3", *flags])
        return example.fine_tune(mesh, options, device, tmp_path)

    with Simulation():
        mesh = monarch.spawn_tensor_engine(proc_mesh(gpus=2))
        checkpointed = losses()
        monkeypatch.setattr(
            example.PreTrainedModel, "activation_checkpointing_enable", lambda _: None
        )
        assert checkpointed == losses() != losses("--no-dropout")
        mesh.exit()


def test_the_tokenizers_own_mask_works_where_reads_wait_and_gives_the_same_loss(example, tiny):
    name = example.parse(tiny).model
    model, batch = example.load(name), example.make_batch(name)
    expected = model(**batch).loss.item()
    batch["attention_mask"] = (batch["labels"] != example.IGNORED).long()
    with Simulation(), proc_mesh(gpus=2).activate() as mesh, monarch.waiting_for_values():
        loss = mesh.replicate(model, "cuda")(**mesh.replicate(batch, "cuda")).loss
        assert loss.item() == pytest.approx(expected)


def test_a_script_with_no_gpu_can_estimate_its_step(example, tiny):
    name = example.parse(tiny).model
    estimator = monarch.Simulator(1, 2, device="H100", simulate_mode="simulate_with_report_only")
    with estimator:
        model = estimator.mesh.replicate(example.load(name), "cuda")
        batch = estimator.mesh.shard(example.make_batch(name), device="cuda")
        with estimator.mesh.activate():
            example.train(model, batch, 1, 0.01, lambda it: monarch.reduce_(it, ()))
            peak = estimator.step()[1]
    assert peak > 0
