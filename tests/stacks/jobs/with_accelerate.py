"""A regression on accelerate, which saves its state after each epoch and resumes from it."""

import json
import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader, TensorDataset

out, device, dropout = Path(sys.argv[1]), sys.argv[2], float(sys.argv[3])
accelerator = Accelerator(cpu=device == "cpu")
set_seed(0)
inputs = torch.randn(16, 4)
loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=4)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(dropout), torch.nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
set_seed(1, device_specific=True)

done = len(list(out.glob("epoch-*")))
if done:
    accelerator.load_state(out / f"epoch-{done}")
for epoch in range(done + 1, 4):
    for x, y in loader:
        loss = torch.nn.functional.mse_loss(model(x), y)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    accelerator.save_state(out / "partial")
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        (out / "partial").rename(out / f"epoch-{epoch}")
    accelerator.wait_for_everyone()

losses = accelerator.gather(loss.detach()[None])
if accelerator.is_main_process:
    result = {
        "device": accelerator.device.type,
        "ranks": accelerator.num_processes,
        "resumed_from": done * len(loader),
        "losses": losses.tolist(),
        "weights": torch.cat([it.flatten() for it in model.parameters()]).tolist(),
    }
    (out / "result.json").write_text(json.dumps(result))
accelerator.end_training()
