# One image for the head and the workers. From the repository's root:
#   docker build -f launch/Dockerfile --build-arg ACCELERATOR=cuda -t REGISTRY/grug:cuda .
FROM python:3.11-slim-bookworm

# Ray's cluster launcher copies files with rsync and reaches workers with ssh. NCCL finds InfiniBand through verbs.
# Debian drops old versions from its archive, so pinned ones would stop building.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ibverbs-providers libjemalloc2 openssh-client procps rsync \
    && rm -rf /var/lib/apt/lists/*

# Each new container would otherwise compile every module that it imports. The base image ships no bytecode either.
RUN pip install --no-cache-dir uv==0.13.15 \
    && python -m compileall -q -j 0 -x '/(site-packages|tests?)/' /usr/local/lib/python3.11

# The extra of that name in pyproject.toml: cuda or tpu.
ARG ACCELERATOR=cuda
WORKDIR /opt/grug
COPY pyproject.toml requirements.lock ./
# Any other extra would give an image with no accelerator support.
RUN case "$ACCELERATOR" in cuda | tpu) ;; *) echo "ACCELERATOR is cuda or tpu, not $ACCELERATOR" >&2; exit 2 ;; esac \
    && uv pip install --system --no-cache --compile-bytecode --constraint requirements.lock \
        --requirement pyproject.toml \
        --extra alerts --extra gcs --extra parquet --extra s3 --extra tokenizers --extra "$ACCELERATOR"

COPY . .
RUN uv pip install --system --no-cache --compile-bytecode --no-deps . && grug plan tiny

# Google Kubernetes Engine mounts the GPU driver here. jemalloc is not preloaded: grug does that for workers alone.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
WORKDIR /root
CMD ["bash"]
