"""The type and the hash of arrays. As a program, of those that a trainer's own reader finds in a checkpoint:

LEVANTER_PYTHON digests.py levanter STEP_FOLDER
MAXTEXT_PYTHON digests.py maxtext STEP_FOLDER
"""

import hashlib
import json
import sys
from pathlib import Path

import jax
import numpy as np


def digests(tree):
    def digest(leaf):
        is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        data = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
        kind = leaf.dtype if is_key else data.dtype
        return f"{kind}{list(np.shape(leaf))} {hashlib.sha256(data.tobytes()).hexdigest()[:16]}"

    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): digest(leaf) for path, leaf in leaves}


def read_levanter(folder):
    from levanter.checkpoint import load_checkpoint
    from levanter.checkpoint_manifest import read_manifest

    mesh = jax.sharding.Mesh(jax.devices()[:1], ("data",))
    whole = jax.NamedSharding(mesh, jax.P())
    like = {
        array.path.replace("/", "."): jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=whole)
        for array in read_manifest(str(folder)).arrays
    }
    return load_checkpoint(like, folder, mesh=mesh)


def read_maxtext(folder):
    import orbax.checkpoint as ocp

    checkpointer, device = ocp.StandardCheckpointer(), jax.sharding.SingleDeviceSharding(jax.devices()[0])
    stored = checkpointer.metadata(folder / "items").item_metadata.tree
    like = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=device), stored)
    return checkpointer.restore(folder / "items", like)


if __name__ == "__main__":
    read = {"levanter": read_levanter, "maxtext": read_maxtext}[sys.argv[1]]
    print(json.dumps(digests(read(Path(sys.argv[2]).absolute()))))
