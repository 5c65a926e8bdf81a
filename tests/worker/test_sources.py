"""A worker's side of starting from a part of a checkpoint, or from one that another library wrote."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.meshes import mesh_of

import grug
from grug.protocol import Notice, Offer, WantCheckpoint
from grug.worker import foreign_state, restoring

MESH = mesh_of(expert=4)
SPLIT = jax.NamedSharding(MESH, jax.P("expert"))
CONFIG = grug.load("tiny").config


class Launcher:
    """Makes its offers in turn, as the launcher does over a worker's link."""

    def __init__(self, offers):
        self.offers, self.notices, self.damage = iter(offers), [], []

    def on(self, kind, handler):
        self.offer = handler

    def send(self, message):
        if isinstance(message, Notice):
            self.notices.append(message.warning)
        elif isinstance(message, WantCheckpoint):
            self.damage += [message.damage] if message.damage else []
            self.offer(next(self.offers))

    def release_freed_memory(self):
        pass


def start(offers, init_state, like=None, may_lack=False, rank=0, **run):
    """What the worker restores, and the lines of its notices."""
    offers = offers if isinstance(offers, list) else [offers]
    launcher = Launcher([*offers, Offer(offers[-1].step)])
    config = dataclasses.replace(CONFIG, run=dataclasses.replace(CONFIG.run, **run))
    restored = restoring.restore(launcher, init_state, like, may_lack, MESH, config, rank)
    return restored, [line.strip() for notice in launcher.notices for line in notice.splitlines()[1:] or [notice]]


class Source:
    """A foreign checkpoint in memory."""

    place = "/elsewhere"

    def __init__(self, stored, subtrees):
        self.stored, self.subtrees, self.before_reading = stored, subtrees, lambda: None

    def arrays(self):
        return {name: jax.ShapeDtypeStruct(each.shape, each.dtype) for name, each in self.stored.items()}

    def read(self, wanted):
        self.before_reading()
        arrays = {name: self.stored[name] for name in wanted}
        arrays = {
            name: x if x.dtype == wanted[name].dtype else x.astype(wanted[name].dtype) for name, x in arrays.items()
        }
        return {name: jax.device_put(x, to) if (to := wanted[name].sharding) else x for name, x in arrays.items()}


@pytest.fixture
def foreign(monkeypatch):
    def offer(stored, subtrees=(), step=0):
        offer.source = Source(stored, subtrees)
        monkeypatch.setattr(foreign_state, "open_source", lambda *_: offer.source)
        return Offer(step, "/elsewhere", init_format="orbax")

    return offer


def test_each_leaf_of_a_foreign_source_becomes_what_init_state_has_there(foreign):
    def init_state():
        return {
            "split": jnp.zeros(8, device=SPLIT),
            "offloaded": jax.device_put(np.zeros(8, np.float32), grug.on_host(SPLIT)),
            "plain": jnp.zeros(2),
            "weak": jnp.array(0.0),
            "host": [np.zeros(2, np.int64), np.float32(0), 0, 0.0, False],
            "keys": (jax.random.key(0), jax.device_put(jax.random.split(jax.random.key(0, impl="rbg"), 4), SPLIT)),
            "typed": jax.random.key(0),
            "activation": jax.nn.gelu,
        }

    keys = jax.random.key(1), jax.random.split(jax.random.key(2, impl="rbg"), 4)
    host = np.array([2**40, 1]), np.array(1.5, np.float32), np.array(7, np.int32), np.array(0.1), np.array(True)
    stored = {
        "split": np.arange(8).astype(jnp.bfloat16),
        "offloaded": np.ones(8, np.float32),
        "plain": np.ones(2, np.float32),
        "weak": np.array(2, np.float32),
        "typed": jax.random.key(3),
        **{f"host.{n}": each for n, each in enumerate(host)},
        **{f"keys.{n}": np.asarray(jax.random.key_data(each)) for n, each in enumerate(keys)},
    }
    restored, lines = start(foreign(stored, step=7), init_state)

    def kind(leaf):
        return (jax.typeof(leaf), leaf.sharding, leaf.committed) if isinstance(leaf, jax.Array) else type(leaf)

    state = restored.state
    assert list(map(kind, jax.tree.leaves(state))) == list(map(kind, jax.tree.leaves(init_state())))
    assert (state["split"].tolist(), state["weak"], state["host"][0][0]) == (list(range(8)), 2, 2**40)
    assert state["host"][1:] == [1.5, 7, 0.1, True]
    assert state["keys"][0] == keys[0] and all(state["keys"][1] == keys[1]) and state["typed"] == stored["typed"]
    assert (restored.step, restored.tracked, lines) == (7, None, ["cast from bfloat16 to float32: split"])
