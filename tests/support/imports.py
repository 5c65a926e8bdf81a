"""Reads another library's checkpoint as a launcher and a worker do, within the test's own process."""

import json
import tarfile
from pathlib import Path

import jax
from support.harness import ROOT

from grug.checkpoint.foreign import layouts
from grug.checkpoint.foreign.opening import open_source
from grug.config.schema import LaunchConfig
from grug.storage import open_store

SAMPLES = ROOT / "tests/data/imports"


def unpack(trainer, folder):
    """The folder of a sample's steps, and the digests of the newest."""
    with tarfile.open(SAMPLES / f"{trainer}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return Path(folder, "checkpoints"), json.loads((SAMPLES / f"{trainer}.json").read_text())


def upload(folder, url):
    store = open_store(url)
    for file in Path(folder).rglob("*"):
        if file.is_file():
            store.write(str(file.relative_to(folder)), file.read_bytes())
    return url


def found_in(place):
    """The format, the URL and the steps done."""
    store = open_store(str(place))
    format, url = layouts.locate(store)
    return format, url, layouts.step_of(store, url)


def source_at(place, config=None, on_retry=None):
    return open_source(*layouts.locate(open_store(str(place))), config or LaunchConfig(), on_retry)


def read_all(source, mesh=None):
    """Every array by name: as numpy, or split over a mesh along the first axis that can be."""

    def placed(stored):
        if mesh is None:
            return stored
        axes = [axis for axis, length in enumerate(stored.shape) if length % mesh.size == 0]
        spec = jax.P(*[None] * axes[0], mesh.axis_names) if axes else jax.P()
        return stored.update(sharding=jax.NamedSharding(mesh, spec))

    return source.read({name: placed(stored) for name, stored in source.arrays().items()})
