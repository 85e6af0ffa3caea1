"""Fine-tunes a pretrained language model on a mesh, data-parallel, then saves, reloads and runs it.

    pip install "transformers>=5.27"
    python examples/fine_tune.py
    python examples/fine_tune.py --no-dropout --compare

The model is the stock one from transformers, with an attention mask, bf16 autocast and gradient
checkpointing. It runs on GPUs if there is one for each rank, and otherwise on CPUs. `--compare`
also trains in this process alone, which gives the same losses up to bf16's rounding.
"""

import argparse
import tempfile
from collections.abc import Callable

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import monarch
from monarch.actor import proc_mesh

TEXTS = [
    "A mesh is a grid of processes.",
    "One script drives all of the ranks, and waits for none.",
    "Each rank takes its share of the batch.",
    "The gradients are summed before the step.",
]
PROMPT = "One script"
IGNORED = -100  # the label of padding


def load(name: str, dropout: bool = True) -> PreTrainedModel:
    # Kernels from the hub would run in this process, which has no data.
    model = AutoModelForCausalLM.from_pretrained(name, use_kernels=False)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout) and not dropout:
            module.p = 0.0
    return model


def make_batch(name: str) -> dict[str, Tensor]:
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    texts = [text + tokenizer.eos_token for text in TEXTS]
    encoded = tokenizer(texts, padding=True, return_tensors="pt")
    ids, mask = encoded["input_ids"], encoded["attention_mask"]
    # Given the tokenizer's own mask, the model would read it to see if it can be left out, and the
    # ranks may disagree about that. One that says what each token sees is used as it is.
    sees = mask.bool()[:, None, None, :].expand(-1, 1, ids.shape[1], -1).tril()
    return {"input_ids": ids, "attention_mask": sees, "labels": ids.masked_fill(mask == 0, IGNORED)}


def train(
    model: PreTrainedModel,
    batch: dict[str, Tensor],
    steps: int,
    rate: float,
    sum_over_ranks: Callable[[list[Tensor]], object],
) -> Tensor:
    """The same code serves a mesh and one process. It returns the loss at each step."""
    model.train()
    model.activation_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    # Shares have unequal padding, so each rank divides by the whole batch's count of tokens.
    tokens = (batch["labels"][:, 1:] != IGNORED).sum()
    sum_over_ranks([tokens])
    losses = []
    for _ in range(steps):
        with torch.autocast(model.device.type, torch.bfloat16):
            loss = model(**batch, use_cache=False, num_items_in_batch=tokens).loss
        loss.backward()
        losses.append(loss.detach())
        sum_over_ranks([losses[-1], *(parameter.grad for parameter in model.parameters())])
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses)


def fine_tune(
    mesh: monarch.DeviceMesh, options: argparse.Namespace, device: str, folder: str
) -> list[float]:
    """Saves the result in `folder`."""
    model = mesh.replicate(load(options.model, options.dropout), device)
    batch = mesh.shard(make_batch(options.model), device=device)
    with mesh.activate():
        torch.manual_seed(0)
        losses = train(
            model, batch, options.steps, options.rate, lambda it: monarch.reduce_(it, mesh.names)
        )
    trained = load(options.model)
    trained.load_state_dict(monarch.inspect(model.state_dict()))
    trained.save_pretrained(folder)
    AutoTokenizer.from_pretrained(options.model).save_pretrained(folder)
    return monarch.inspect(losses).tolist()


def complete(mesh: monarch.DeviceMesh, folder: str, device: str) -> str:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = mesh.replicate(load(folder), device)
    prompt = mesh.replicate(tokenizer(PROMPT, return_tensors="pt"), device)
    with mesh.activate(), monarch.waiting_for_values():  # it reads each token, to see if it is done
        ids = model.generate(**prompt, max_new_tokens=12, pad_token_id=tokenizer.eos_token_id)
    return tokenizer.decode(monarch.inspect(ids)[0], skip_special_tokens=True)


def train_alone(options: argparse.Namespace, device: str) -> list[float]:
    model = load(options.model, options.dropout).to(device)
    batch = {name: tensor.to(device) for name, tensor in make_batch(options.model).items()}
    return train(model, batch, options.steps, options.rate, lambda _: None).tolist()


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--ranks", type=int, default=2, choices=[1, 2, len(TEXTS)])
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rate", type=float, default=2e-4, help="the learning rate")
    parser.add_argument("--out", help="the folder to save in; by default, a temporary one")
    parser.add_argument("--no-dropout", dest="dropout", action="store_false")
    parser.add_argument("--compare", action="store_true", help="train in one process too")
    return parser.parse_args(arguments)


def main(options: argparse.Namespace) -> None:
    device = "cuda" if torch.cuda.device_count() >= options.ranks else "cpu"
    mesh = monarch.spawn_tensor_engine(proc_mesh(gpus=options.ranks))
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.out or temporary
        columns = [fine_tune(mesh, options, device, folder)]
        text = complete(mesh, folder, device)
    mesh.exit()
    if options.compare:
        columns.append(train_alone(options, device))
    print("step     on the mesh" + "  in one process" * options.compare)
    for step, losses in enumerate(zip(*columns, strict=True)):
        print(f"{step:4}" + "".join(f"{loss:16.4f}" for loss in losses))
    print(text)


if __name__ == "__main__":
    main(parse())
