# Two processes and four CPU devices on this machine, with the experts sharded across all four.
run:
  name: tiny
  steps: 350
cluster:
  nodes: 1
  processes_per_node: 2
  devices_per_process: 2
mesh: {data: -1, expert: 4}
checkpoint:
  every_steps: 50
trainer:
  model:
    layers: 2
    hidden: 64
    heads: 4
    kv_heads: 2
    head_dim: 16
    experts: 8
    top_k: 2
    expert_hidden: 128
    balance_loss: 0.1  # bytes repeat so much that the default leaves a sixth of the choices dropped
    remat: false       # the activations are small, and keeping them is faster
  data: {batch: 16, sequence: 64}
  optimizer: {learning_rate: 5e-3}
