"""claim_versions.py GCS RAY PYTHON: makes the cluster tell those who join that it has these versions."""

import json
import sys

from ray._private.ray_constants import KV_NAMESPACE_CLUSTER
from ray._raylet import GcsClient

address, ray, python = sys.argv[1:]
gcs = GcsClient(address=address)
metadata = json.loads(gcs.internal_kv_get(b"CLUSTER_METADATA", KV_NAMESPACE_CLUSTER) or "{}")
metadata |= {"ray_version": ray, "python_version": python}
gcs.internal_kv_put(b"CLUSTER_METADATA", json.dumps(metadata).encode(), True, KV_NAMESPACE_CLUSTER)
