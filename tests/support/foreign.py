"""Writes checkpoints as Orbax and Levanter do. Import the fixture: `from support.foreign import place`."""

from dataclasses import replace

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts
from support.imports import upload
from support.meshes import mesh_of

from grug.config.schema import LaunchConfig

DEFAULTS = LaunchConfig()
FORMATS = {
    "ocdbt-zarr2": {"use_ocdbt": True, "use_zarr3": False},
    "ocdbt-zarr3": {"use_ocdbt": True, "use_zarr3": True},
    "files-zarr2": {"use_ocdbt": False, "use_zarr3": False},
    "files-zarr3": {"use_ocdbt": False, "use_zarr3": True},
}
# Random bits do not compress, so a file's size says how much of the array it holds.
NOISE = np.random.default_rng(0).integers(1 << 32, size=(1024, 1024), dtype=np.uint32)


def split(value, *spec):
    return jax.device_put(value, jax.NamedSharding(mesh_of(x=4), jax.P(*spec)))


def save(folder, tree, **format):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**format)) as checkpointer:
        checkpointer.save(folder, tree)
    return folder


def write_as_levanter(step, path, values):
    """With TensorStore's defaults, which store no chunk that is all zeros."""
    spec = {"driver": "zarr3", "kvstore": {"driver": "ocdbt", "base": f"file://{step}/", "path": path}}
    ts.open(spec, create=True, dtype=values.dtype, shape=values.shape).result().write(values).result()


def with_settings(section, **settings):
    return replace(DEFAULTS, **{section: replace(getattr(DEFAULTS, section), **settings)})


@pytest.fixture(params=["disk", "gcs"])
def place(request):
    """Gives the path or URL at which a folder's files are to be read."""
    if request.param == "disk":
        return str
    cloud = request.getfixturevalue(request.param)
    return lambda folder: upload(folder, cloud.url)
