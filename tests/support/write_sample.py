"""write_sample.py FAMILY FOLDER: a tiny model as `transformers` saves it, and its logits for some tokens."""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers

SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "vocab_size": 256,
    "eos_token_id": None,
}
# The settings, the stored type, and how it is saved.
SAMPLES = {
    "mixtral": ({"num_local_experts": 4, "intermediate_size": 24}, torch.bfloat16, {"max_shard_size": "40KB"}),
    "qwen3_moe": (
        {"num_experts": 4, "moe_intermediate_size": 16, "head_dim": 12, "norm_topk_prob": True, "rope_theta": 500.0},
        torch.float16,
        {"save_original_format": False},
    ),
    "olmoe": ({"num_experts": 4, "intermediate_size": 12, "num_experts_per_tok": 3}, torch.float32, {}),
}


@torch.no_grad()
def randomize(model):
    """The usual initial values would hide mistakes: gains of 1, and layers that add almost nothing."""
    torch.manual_seed(0)
    for name, value in model.named_parameters():
        if value.ndim == 1:
            value.uniform_(0.5, 1.5)
        else:
            value.normal_(std=0.02 if "embed" in name else value.shape[-1] ** -0.5)


@torch.no_grad()
def write_sample(family, folder):
    settings, dtype, saving = SAMPLES[family]
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **SMALL | settings))
    randomize(model)
    model.to(dtype).save_pretrained(folder, **saving)
    tokens = torch.randint(0, 256, (4, 6))
    logits = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(tokens).logits
    np.savez(folder / "logits.npz", tokens=tokens.numpy(), logits=logits.numpy())


if __name__ == "__main__":
    write_sample(sys.argv[1], Path(sys.argv[2]))
