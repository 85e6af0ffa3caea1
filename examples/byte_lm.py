"""A tiny transformer that predicts the next byte of a text. Plain torch: no Monarch here."""

import random

import torch
from torch import Tensor, nn
from torch.nn import functional as F

VOCABULARY = 256
CONTEXT_BYTES = 32
TEXT_BYTES_MIN = CONTEXT_BYTES + 1  # one window, and the byte that follows it


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query_key_value = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix_heads = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        batch, length, _ = x.shape
        projected = self.query_key_value(x).view(batch, length, 3, self.heads, -1)
        query, key, value = projected.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix_heads(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class ByteLM(nn.Module):
    def __init__(self, width: int, heads: int = 4) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(torch.randn(CONTEXT_BYTES, width))
        self.layers = nn.Sequential(
            Block(width, heads), nn.LayerNorm(width), nn.Linear(width, VOCABULARY)
        )

    def forward(self, windows: Tensor) -> Tensor:
        """The loss, in nats a byte, of predicting each byte of a window from those before it."""
        logits = self.layers(self.embedding(windows[:, :-1]) + self.positions)
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def sample_windows(text: bytes, count: int, seed: str) -> Tensor:
    """The same seed gives the same windows, in any process and whatever was drawn before."""
    starts = random.Random(seed).choices(range(len(text) - CONTEXT_BYTES), k=count)
    return torch.tensor([list(text[start : start + CONTEXT_BYTES + 1]) for start in starts])
