# A tiny MaxText mixture of experts in two CPU processes, on synthetic data and offline. From the repository's root:
#
#   scripts/install-maxtext
#   grug run launch/maxtext-tiny.yaml
extends: ./maxtext.yaml
run:
  name: maxtext-tiny
  steps: 100
  command:
    - .tools/maxtext-env/bin/python
    - launch/maxtext_shim.py
    - decoder_block=mixtral
    - num_experts=4
    - num_experts_per_tok=2
    - sparse_matmul=false
    - base_num_decoder_layers=1
    - base_emb_dim=32
    - base_mlp_dim=32
    - base_moe_mlp_dim=32
    - base_num_query_heads=2
    - base_num_kv_heads=2
    - head_dim=16
    - vocab_size=256
    - max_target_length=32
    - per_device_batch_size=2
    - attention=dot_product
    - dtype=float32
    - learning_rate=0.003
    - dataset_type=synthetic
    - enable_goodput_recording=false
    - monitor_goodput=false
    - enable_tensorboard=false
    - log_config=false
    - jax_cache_dir=''
cluster: {backend: local, processes_per_node: 2}
mesh: {expert: 2}
env:
  # Keeps MaxText from using Google Cloud's libraries.
  DECOUPLE_GCLOUD: "TRUE"
  HF_HUB_OFFLINE: "1"
