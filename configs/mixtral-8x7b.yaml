# Mixtral 8x7B's architecture on 64 TPU v5p chips, with one expert on each chip of a group of eight.
# It reads Python's manual as bytes until you set trainer.data.paths and trainer.data.tokenizer.
run:
  name: mixtral-8x7b
  steps: 10000
cluster: {accelerator: v5p, nodes: 16}
mesh: {data: -1, expert: 8}
checkpoint:
  every_steps: 500
trainer:
  model:
    layers: 32
    hidden: 4096
    heads: 32
    kv_heads: 8
    head_dim: 128
    vocab: 32000
    experts: 8
    top_k: 2
    expert_hidden: 14336
    renormalize_top_k: true
    qk_norm: none
    rope_theta: 1000000
    norm_epsilon: 1e-5
    balance_loss: 0.02
  data: {batch: 256, sequence: 4096}
  optimizer: {learning_rate: 3e-4, warmup_steps: 500}
