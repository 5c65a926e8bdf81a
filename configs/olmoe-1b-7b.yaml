# OLMoE-1B-7B's architecture on one host of four TPU v5p chips, with 16 experts on each.
# It reads Python's manual as bytes until you set trainer.data.paths and trainer.data.tokenizer.
run:
  name: olmoe-1b-7b
  steps: 10000
cluster: {accelerator: v5p, nodes: 1}
mesh: {data: -1, expert: 4}
checkpoint:
  every_steps: 500
trainer:
  model:
    layers: 16
    hidden: 2048
    heads: 16
    kv_heads: 16
    head_dim: 128
    vocab: 50304
    experts: 64
    top_k: 8
    expert_hidden: 1024
    renormalize_top_k: false
    qk_norm: full
    rope_theta: 10000
    norm_epsilon: 1e-5
    balance_loss: 0.01
  data: {batch: 32, sequence: 4096}
  optimizer: {learning_rate: 4e-4, warmup_steps: 500}
