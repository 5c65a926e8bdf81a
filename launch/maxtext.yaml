# MaxText 0.2.7, unchanged, from an environment of its own. See docs/guides/wrapping.md.
#
#   grug run launch/maxtext.yaml cluster.accelerator=v5p cluster.nodes=16 run.dir=gs://BUCKET/runs/moe \
#       -- /opt/maxtext/bin/python launch/maxtext_shim.py moe.yml
#
# Only the CPU path has run. The GPU and TPU paths follow MaxText's and JAX's source.
run:
  name: maxtext
  command: [python, launch/maxtext_shim.py]
# Any axis NAME for which MaxText has ici_NAME_parallelism.
mesh: {data: 1, fsdp: -1, expert: 1}
env:
  # MaxText reads M_KEY as its setting KEY. Unlike an argument, the value is not parsed as YAML.
  M_BASE_OUTPUT_DIRECTORY: "{grug.run_dir}"
  M_RUN_NAME: maxtext
  # For the shim. grug warns about a setting that is missing here, because MaxText has nothing like it.
  MAXTEXT_SHIM_SETTINGS: >-
    {"steps": {grug.config.run.steps}, "seed": {grug.config.run.seed},
    "every_steps": {grug.config.checkpoint.every_steps}, "keep_last": {grug.config.checkpoint.keep_last},
    "offload": {grug.config.offload}, "mesh": {grug.config.mesh},
    "accelerator": "{grug.config.cluster.accelerator}", "slices": {grug.config.cluster.slices}}
watch:
  step_pattern: 'completed (?:profiler \S+ )?step: (?P<step>\d+)(?:.*?, loss: (?P<loss>[^,\s]+))?'
  # A save in progress has a folder whose name does not end in a digit, or has no marker yet.
  checkpoints: "{grug.run_dir}/maxtext/checkpoints/*[0-9]/commit_success.txt"
