"""A transformer, split into four stages on two procs, that trains as it does in one process.

python examples/pipeline.py [dora-dfs | gpipe]
monarch sim examples/pipeline.py
"""

import sys
from collections.abc import Iterator

import torch
from torch import Tensor, nn

import monarch
from monarch.actor import ProcMesh, this_host
from monarch.parallel import PipelineParallelism

VOCABULARY, LENGTH, WIDTH, HEADS = 32, 8, 32, 4
BATCH_SIZE, MICROBATCH_SIZE, LEARNING_RATE = 16, 4, 0.01


class Embedding(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.zeros(LENGTH, WIDTH))

    def forward(self, input_tensor: Tensor) -> Tensor:
        return self.tokens(input_tensor) + self.positions


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, input_tensor: Tensor) -> Tensor:
        q, k, v = self.qkv(input_tensor).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heard = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = input_tensor + self.out(heard.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def make_model() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(Embedding(), Block(), Block(), nn.Linear(WIDTH, VOCABULARY))


def batches(steps: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Rows that count upward from a random token, and their next tokens."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(steps):
        starts = torch.randint(VOCABULARY, (BATCH_SIZE, 1), generator=generator)
        rows = (starts + torch.arange(LENGTH + 1)) % VOCABULARY
        yield rows[:, :-1], rows[:, 1:]


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def train_in_one_process(steps: int) -> tuple[list[float], dict[str, Tensor]]:
    model, losses = make_model(), []
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, eps=1e-5)
    for x, y in batches(steps):
        optimizer.zero_grad()
        loss = cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, model.state_dict()


def train_in_a_pipeline(
    procs: ProcMesh, steps: int, schedule: str = "dora-dfs"
) -> tuple[list[float], dict[str, Tensor]]:
    mesh, model = monarch.spawn_tensor_engine(procs), make_model()
    pipeline = PipelineParallelism(
        meshes=[mesh.slice(gpus=0), mesh.slice(gpus=1)],
        stages=[[stage] for stage in model],
        compute_stream=monarch.get_active_stream(),
        p2p_stream=monarch.Stream("p2p"),
        schedule=schedule,
        batch_size=BATCH_SIZE,
        microbatch_size=MICROBATCH_SIZE,
        loss_fn=cross_entropy,
    )
    pipeline.initialize()
    optimizers = [torch.optim.Adam(it.parameters(), LEARNING_RATE, eps=1e-5) for it in model]
    losses = []
    for x, y in batches(steps):
        model.zero_grad()
        losses.append(monarch.fetch_shard(pipeline.run(x, y)))  # a future: nothing waits yet
        for optimizer in optimizers:
            optimizer.step()
    weights = {name: monarch.inspect(it) for name, it in model.state_dict().items()}
    mesh.exit()
    return [loss.result().item() for loss in losses], weights


def main(procs: ProcMesh, steps: int = 20, schedule: str = "dora-dfs") -> list[float]:
    losses, weights = train_in_a_pipeline(procs, steps, schedule)
    expected_losses, expected_weights = train_in_one_process(steps)
    print("step  pipeline  one process")
    for step, (loss, expected) in enumerate(zip(losses, expected_losses, strict=True)):
        print(f"{step:4}  {loss:8.5f}  {expected:11.5f}")
    torch.testing.assert_close(
        (losses, weights), (expected_losses, expected_weights), rtol=0, atol=1e-4
    )
    print("Every loss and weight agrees to within 0.0001.")
    return losses


if __name__ == "__main__":
    main(this_host().spawn_procs({"gpus": 2}), schedule=(*sys.argv, "dora-dfs")[1])
