# Levanter's train_lm, unchanged, from an environment of its own. See docs/guides/wrapping.md.
# Only the CPU path has run. For GPUs and TPUs the flags are checked against the source of Levanter and JAX.
#
#   grug run launch/levanter.yaml run.name=NAME run.steps=50000 cluster.accelerator=h100 cluster.nodes=4 \
#       env.LEVANTER_PYTHON=/opt/levanter/bin/python env.LEVANTER_CONFIG=my_model.yaml
run:
  name: levanter
  command:
    - "{grug.config.env.LEVANTER_PYTHON}"
    - launch/levanter_shim.py  # from the directory in which you launch
    - --config={grug.config.env.LEVANTER_CONFIG}
    - --name={grug.run_name}
    - --checkpoints={grug.run_dir}/levanter
    - --steps={grug.config.run.steps}
    - --seed={grug.config.run.seed}
    - --coordinator={grug.coordinator}
    - --world-size={grug.world_size}
    - --rank={grug.rank}
    - --accelerator={grug.config.cluster.accelerator}
    - --devices={grug.config.cluster.devices_per_process}
    # Levanter never deletes a checkpoint that it saves by step, so checkpoint.every_steps has no counterpart.
    - --every-time={grug.config.checkpoint.every_time}
    - --keep-last={grug.config.checkpoint.keep_last}
    - --keep-every-steps={grug.config.checkpoint.keep_every_steps}
    - --staging={grug.config.checkpoint.staging_per_process}
    - --offload-activations={grug.config.offload.activations}

checkpoint:
  every_time: 15m
  keep_every_steps: 10000

env:
  LEVANTER_PYTHON: /opt/levanter/bin/python
  LEVANTER_CONFIG: train_lm.yaml
  # JAX would swallow SIGTERM, and Levanter never asks whether one came.
  JAX_ENABLE_PREEMPTION_SERVICE: "false"
  # The coordinator otherwise listens on every interface.
  JAX_COORDINATOR_BIND_ADDRESS: "{grug.coordinator}"
  # The progress bar is all that every rank prints at every step. Without a terminal it logs once a minute.
  TQDM_LOGGABLE_FORCE: stdout
  TQDM_BAR_FORMAT: "{desc}: {n}/{total}{postfix}\n"
  # The bar is then drawn only when its loss is set, and never with a new step beside the last step's loss.
  TQDM_MININTERVAL: "1e9"

watch:
  step_pattern: 'train: (?P<step>\d+)/\d+, loss=(?P<loss>\S+)'
  checkpoints: "{grug.run_dir}/levanter/step-*/metadata.json"
