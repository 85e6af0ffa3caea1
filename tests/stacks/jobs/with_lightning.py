"""A regression on Lightning's DDP strategy, which resumes from the last epoch's checkpoint."""

import json
import os
import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(
            torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)
        )

    def on_train_start(self):
        self.resumed_from, self.trained_on = self.global_step, self.device.type

    def training_step(self, batch):
        loss = torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.05)


@rank_zero_only
def report():
    result = {
        "device": model.trained_on,
        "ranks": trainer.world_size,
        "resumed_from": model.resumed_from,
        "losses": [trainer.callback_metrics["loss"].item()],
        "weights": torch.cat([it.flatten() for it in model.parameters()]).tolist(),
    }
    with open(out / "result.json", "x") as file:
        json.dump(result, file)


out, device = Path(sys.argv[1]), sys.argv[2]
lightning.seed_everything(0)
inputs = torch.randn(16, 4)
data = TensorDataset(inputs, inputs.sum(1, keepdim=True))
# Unshuffled, since a resumed Lightning starts the workers before it tells the sampler the epoch.
sampler = DistributedSampler(
    data, int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"]), shuffle=False
)
loader = DataLoader(data, batch_size=4, sampler=sampler, num_workers=1)
model = Regression()
trainer = lightning.Trainer(
    accelerator=device,
    strategy="ddp",
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    max_epochs=3,
    default_root_dir=out,
    callbacks=[ModelCheckpoint(out, save_last=True)],
    log_every_n_steps=1,
)
last = out / "last.ckpt"
trainer.fit(model, loader, ckpt_path=last if last.exists() else None)
report()
