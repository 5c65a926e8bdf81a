"""Checks the devices that libtpu describes for each kind of slice against its profile."""

from grug.config.loading import load
from grug.config.schema import LaunchConfig
from grug.fit.compiling import absent_devices
from grug.worker.runtime import build_mesh

for kind in ["v4:2x2x1", "v4:4x4x4", "v5p:2x2x2", "v5p:4x4x8", "v5e:1x1", "v5e:2x4", "v6e:2x4", "v6e:8x8"]:
    for slices in (1, 2):
        accelerator, topology = kind.split(":")
        words = [f"cluster.accelerator={accelerator}", f"cluster.topology={topology}"]
        resolved = load(LaunchConfig(), [*words, f"cluster.slices={slices}", "trainer.data.batch=256"])
        cluster = resolved.config.cluster
        devices = absent_devices(cluster)
        assert build_mesh(resolved.mesh, devices, slices).size == len(devices) == cluster.devices, kind
        assert 0.95 < devices[0].device_memory_bytes_limit / cluster.profile.device_memory < 1.02, kind
