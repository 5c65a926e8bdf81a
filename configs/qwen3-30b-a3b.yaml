# Qwen3-30B-A3B's architecture on 32 TPU v5p chips, with 16 experts on each chip of a group of eight.
# It reads Python's manual as bytes until you set trainer.data.paths and trainer.data.tokenizer.
run:
  name: qwen3-30b-a3b
  steps: 10000
cluster: {accelerator: v5p, nodes: 8}
mesh: {data: -1, expert: 8}
checkpoint:
  every_steps: 500
trainer:
  model:
    layers: 48
    hidden: 2048
    heads: 32
    kv_heads: 4
    head_dim: 128
    vocab: 151936
    experts: 128
    top_k: 8
    expert_hidden: 768
    renormalize_top_k: true  # as in the published config, though transformers' own default is false
    qk_norm: per_head
    rope_theta: 1000000
    norm_epsilon: 1e-6
    balance_loss: 0.001
  data: {batch: 128, sequence: 4096}
  optimizer: {learning_rate: 3e-4, warmup_steps: 500}
