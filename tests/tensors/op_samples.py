"""Torch code as people write it. Each of OPS takes a 4x6 float tensor that requires grad."""

import inspect

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import monarch

from .support import local


def assign(x, index, new):
    x = x.clone()
    x[index] = new
    return x


def indices(x, *numbers):
    return torch.tensor(numbers, device=x.device)


def image(x):
    return x.view(1, 2, 3, 4)


def heads(x):
    return x.view(1, 2, 2, 6).transpose(1, 2)


FACTORIES = [
    lambda d: torch.zeros(2, 3, device=d),
    lambda d: torch.full((2,), 7, dtype=torch.int16, device=d),
    lambda d: torch.arange(1, 20, 3, device=d),
    lambda d: torch.arange(0, 1, 0.25, device=d),
    lambda d: torch.linspace(0, 1, 11, device=d),
    lambda d: torch.eye(3, device=d),
    lambda d: torch.tensor([[1, 2], [3, 4]], device=d),
    lambda d: torch.tensor([], device=d),
    lambda d: torch.tensor([True, False], device=d),
    lambda d: torch.tensor(1 + 2j, device=d),
    lambda d: torch.as_tensor(np.arange(6).reshape(2, 3).T, device=d),
    lambda d: torch.tril_indices(3, 3, device=d),
    lambda d: torch.hann_window(5, device=d),
    lambda d: torch.randperm(9, device=d).sort().values,
    lambda d: torch.randint(3, 4, (9,), device=d),
    lambda d: torch.normal(2.0, 0.0, (9,), device=d),
    lambda d: torch.ones(2, device=d).new_tensor([1, 2]),
    lambda d: torch.Tensor([1, 2]).to(d),
    lambda d: torch.LongTensor([1, 2]).to(d),
    lambda d: torch.Tensor(2, 9).zero_().to(d),
]

OPS = [
    lambda x: (2 - x) * 3 / (x.abs() + 1) ** 0.5 % 2,
    lambda x: (x.long() + 1, x.long() + 1.0, x.long() + True, x.long() // 2, ~(x > 0)),
    lambda x: (x.t()[1:, ::2], x[None, ..., -1], x.expand(2, 4, 6), x.diagonal()),
    lambda x: (x.t().reshape(-1), x.t().contiguous(), x.unfold(1, 2, 2), x.flip(0)),
    lambda x: (x.split(4, 1), x.unbind(0)[1], x.chunk(3, 1)[2]),
    lambda x: (torch.cat([x, x * 2], 1), torch.stack([x, x]), x.repeat(2, 1), x.roll(1, 0)),
    lambda x: (x.max(1), x.sort(0), x.topk(2), x.argmin(), x.cumsum(1), x.median()),
    lambda x: (x.var(0), x.norm(), x.logsumexp(1), x.mean(), x.amax()),
    lambda x: x.prod(1),
    lambda x: (x[[0, 2]], x[:, [1, 1]], x[indices(x, 3, 0), indices(x, 1, 2)]),
    lambda x: (assign(x, 0, 1.5), assign(x, (slice(None), 1), x[:, 0]), assign(x, [0, 2], 3.0)),
    lambda x: assign(x, x > 0, 0.0),
    lambda x: (x.masked_fill(x > 0, float("-inf")).exp(), x.where(x > 0, 0.0), x.clamp(0, 1)),
    lambda x: x.gather(1, x.argsort(1)).scatter_add(1, x.argsort(1), x),
    lambda x: x.index_select(0, indices(x, 1, 1)).index_add(0, indices(x, 0), x[:1]),
    lambda x: x.repeat_interleave(2, 0),
    lambda x: (x.double(), x.half().float(), x.type_as(x.double()), x.to(x.double())),
    lambda x: (x.detach().view(torch.int32), x.type(torch.float64), x.detach().bool()),
    lambda x: (x[:0].sum(), x[:0] @ x.t(), x.new_ones(0, 2)),
    lambda x: (torch.einsum("ij,kj->ik", x, x), x[None] @ x.t(), torch.outer(x[0], x[1]).tril()),
    lambda x: torch.linalg.solve(x @ x.t() + 9 * torch.eye(4, device=x.device), x),
    lambda x: torch.linalg.cholesky(x @ x.t() + 9 * torch.eye(4, device=x.device)),
    lambda x: torch.linalg.svdvals(x),
    lambda x: torch.fft.irfft(torch.fft.rfft(x)),
    lambda x: torch.view_as_real(torch.view_as_complex(x.view(4, 3, 2)) * 1j),
    lambda x: (torch.complex(x, x + 1).conj() * 2).imag,
    lambda x: torch.complex(x, x + 1).conj().imag + 1,
    lambda x: (F.gelu(x), F.silu(x), F.relu(x * 1, inplace=True), F.logsigmoid(x), x.softmax(0)),
    lambda x: (F.layer_norm(x, (6,), x[0], x[1]), F.rms_norm(x, (6,)), F.normalize(x)),
    lambda x: (F.group_norm(image(x), 2), F.instance_norm(image(x))),
    lambda x: F.batch_norm(x, x[0].detach(), x[1].detach().abs() + 1, x[2], x[3]),
    lambda x: F.cross_entropy(x, indices(x, 0, 5, -100, 2), label_smoothing=0.1),
    lambda x: (F.mse_loss(x, x.flip(0)), F.binary_cross_entropy_with_logits(x, x.sigmoid())),
    lambda x: F.embedding(indices(x, 0, 3, 3), x, padding_idx=0),
    lambda x: F.one_hot(x.argmax(1), 6),
    lambda x: F.conv2d(image(x), x.view(3, 2, 2, 2), x[0, :3], padding=1).flatten(),
    lambda x: F.conv2d(image(x).to(memory_format=torch.channels_last), x.view(3, 2, 2, 2)).ravel(),
    lambda x: (F.max_pool2d(image(x), 2), F.adaptive_avg_pool2d(image(x), 2)),
    lambda x: (F.interpolate(image(x), scale_factor=2.0), F.pad(image(x), (1, 1, 0, 1), "reflect")),
    lambda x: F.interpolate(image(x), scale_factor=1.5, mode="bilinear"),
    lambda x: F.scaled_dot_product_attention(heads(x), heads(x), heads(x), is_causal=True),
    lambda x: torch.lstm(x[None], [x.new_zeros(1, 1, 1)] * 2, [x, x[:, :1]], *_ONE_LAYER),
    lambda x: torch.gru(x[None], x.new_zeros(1, 1, 1), [x[:3], x[:3, :1]], *_ONE_LAYER),
    lambda x: F.dropout(x, 1.0) + F.dropout(x, 0.5) * 0,
    lambda x: torch.multinomial(F.one_hot(x.argmax(1), 6).float(), 1),
    lambda x: x.clone().t().mul_(x.t())[1].add_(1),
]
_ONE_LAYER = (False, 1, 0.0, True, False, True)


def _outputs_and_gradient(op, device):
    data = [[(row * 7 + column * 11) % 25 / 8 - 1.3 for column in range(6)] for row in range(4)]
    x = torch.tensor(data, device=device, requires_grad=True)
    outputs = tree_leaves(op(x))
    if losses := [output.square().sum() for output in outputs if output.requires_grad]:
        sum(losses).backward()
        outputs.append(x.grad)
    return outputs


def check_against_eager(ops, device):
    """Reports every op that differs, and not only the first."""
    errors = []
    for op in ops:
        try:
            actual = _outputs_and_gradient(op, device)
            assert {tensor.device.type for tensor in actual} == {device}
            with local():
                expected = _outputs_and_gradient(op, "cpu")
                assert [it.shape for it in actual] == [it.shape for it in expected]
                torch.testing.assert_close(monarch.inspect(actual), expected, rtol=1e-4, atol=1e-4)
        except Exception as error:
            errors.append(f"{inspect.getsource(op).strip()}\n  {type(error).__name__}: {error}")
    assert not errors, "\n".join(errors)
