"""A tiny GPT-2 on transformers' Trainer, which resumes as that library's examples do."""

import json
import sys
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

out, device, dropout = Path(sys.argv[1]), sys.argv[2], float(sys.argv[3])
arguments = TrainingArguments(
    output_dir=str(out),
    max_steps=6,
    save_steps=2,
    logging_steps=1,
    per_device_train_batch_size=2,
    learning_rate=0.01,
    use_cpu=device == "cpu",
    ddp_find_unused_parameters=False,
)
set_seed(0)
texts = [{"input_ids": it, "labels": it} for it in torch.randint(32, (16, 8))]
config = GPT2Config(
    vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
)
config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = dropout
model = GPT2LMHeadModel(config)
trainer = Trainer(model=model, args=arguments, train_dataset=texts)
checkpoint = get_last_checkpoint(out)
trainer.train(resume_from_checkpoint=checkpoint)

if trainer.is_world_process_zero():
    result = {
        "device": model.device.type,
        "ranks": arguments.world_size,
        "resumed_from": int(checkpoint.rpartition("-")[2]) if checkpoint else 0,
        "losses": [it["loss"] for it in trainer.state.log_history if "loss" in it],
        "weights": torch.cat([it.flatten() for it in model.parameters()]).tolist(),
    }
    (out / "result.json").write_text(json.dumps(result))
trainer.accelerator.end_training()
