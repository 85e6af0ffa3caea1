"""Small stock models, and a training loop that is the same with and without a mesh."""

import torch
import torch.nn.functional as F
from torch import nn

import monarch


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        self.head = nn.Linear(8, 5, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, x):
        tokens = (x.flatten(1)[:, :6].abs() * 3).long() % 5
        mask = nn.Transformer.generate_square_subsequent_mask(6, device=x.device)
        return self.head(self.layer(self.embed(tokens), mask, is_causal=True)[:, -1])


MODELS = {
    "mlp": lambda: nn.Sequential(nn.Flatten(), nn.Linear(32, 8), nn.ReLU(), nn.Linear(8, 5)),
    "conv": lambda: nn.Sequential(
        nn.Conv2d(2, 3, 3, padding=1, bias=False),
        nn.BatchNorm2d(3),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(12, 5),
    ),
    "transformer": Transformer,
}
OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=0.01, eps=1e-4),
}


def wave(shape, phase):
    return (torch.arange(torch.Size(shape).numel()) * 1.7 + phase).sin().view(shape)


def train(make_model, make_optimizer, device):
    """The loss of each step, and then in evaluation mode."""
    model = make_model().to(device)
    with torch.no_grad():
        for number, parameter in enumerate(model.parameters()):
            parameter.copy_(wave(parameter.shape, number) / 2)
    optimizer = make_optimizer(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    x, y = wave((4, 2, 4, 4), 0).to(device), torch.tensor([0, 3, 1, 4], device=device)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.detach())
    with torch.no_grad():
        return torch.stack([*losses, F.cross_entropy(model.eval()(x), y)])


def check_training(make_model, make_optimizer, device):
    losses = train(make_model, make_optimizer, device)
    assert (type(losses), losses.device.type) == (monarch.Tensor, device)
    with monarch.no_mesh.activate():
        expected = train(make_model, make_optimizer, "cpu")
        assert expected[2] < expected[0]
        torch.testing.assert_close(monarch.inspect(losses), expected, rtol=1e-4, atol=1e-4)
