"""A worker whose state has the arrays that the file in its argument lists. Rank 0 records what they start as."""

import json
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
from flax.traverse_util import unflatten_dict
from support.digests import digests

import grug


def blank(digest, mesh):
    dtype, shape = re.match(r"(.*)(\[.*\]) ", digest).groups()
    shape = json.loads(shape)
    if dtype.startswith("key"):
        return jax.random.split(jax.random.key(0, impl={"key<fry>": "threefry2x32"}.get(dtype, "unsafe_rbg")), shape)
    spec = jax.P("expert") if shape and shape[0] % mesh.shape["expert"] == 0 else jax.P()
    return jnp.zeros(shape, dtype, device=jax.NamedSharding(mesh, spec))


with grug.Worker.start() as worker:
    known, mesh = json.loads(Path(sys.argv[1]).read_text()), worker.mesh
    state = worker.restore_or_init(lambda: unflatten_dict({name: blank(known[name], mesh) for name in known}, "."))
    whole = jax.jit(lambda state: state, out_shardings=jax.NamedSharding(mesh, jax.P()))(state)
    if worker.rank == 0:
        Path("started_with.json").write_text(json.dumps(digests(whole)))
    for _ in worker.steps():
        worker.finish_step(state)
