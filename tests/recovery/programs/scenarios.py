"""Loops that fail, for the tests of standbys and snapshots."""

import json
import os
import signal
import time
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from support.loop import Loop, forever, once, until

from grug.checkpoint.arrays import transfer


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Held(Loop):
    """At each step in its arguments, once, every rank makes `held-STEP-RANK` and waits for `go-STEP`."""

    def on_start(self):
        with open(f"starts-{self.rank}", "a") as starts:
            print(json.dumps({"pid": os.getpid(), "env": dict(os.environ)}), file=starts)

    def before_step(self):
        if str(self.step) in self.args and once(f"held-{self.step}-{self.rank}"):
            until(f"go-{self.step}")


class Paced(Loop):
    """Goes on stepping, slowly, until the file `go` exists."""

    def after_step(self):
        if not os.path.exists("go"):
            time.sleep(0.2)


class NotFinite(Loop):
    """From step 7 on, a part of the state that the loss does not depend on holds NaN. Step 12 fails, once."""

    def before_finish(self):
        if self.step >= 7 and not os.path.exists("failed"):
            self.state = self.state | {"momentum": self.state["momentum"] * np.nan}
            self.loss = 1.0

    def before_step(self):
        if self.step == 12 and not os.path.exists("failed"):
            if self.rank == 0:
                forever()
            Path("failed").touch()
            die()


class Replicated(Loop):
    """Its state has large leaves that both ranks hold, and each step counts the bytes that leave the devices."""

    def init_state(self):
        def filled(shape, dtype, *spec, kind=None):
            values = (np.arange(np.prod(shape)) % 101).reshape(shape).astype(dtype)
            return jax.device_put(values, jax.NamedSharding(self.worker.mesh, jax.P(*spec), memory_kind=kind))

        self.large = {
            "everywhere": filled((1200, 1024), np.float32),
            "by expert": filled((2, 1301, 2048), jnp.bfloat16, "expert"),
            "offloaded": filled((1100, 1024), np.int32, kind="pinned_host"),
        }
        return super().init_state() | {"large": self.large, "own": np.full(3, self.rank)}

    def on_start(self):
        copy_out, self.copied = transfer.copy_out, []

        def counted(source, box, *rest):
            self.copied.append(box.size * source.dtype.itemsize)
            return copy_out(source, box, *rest)

        transfer.copy_out = counted

    def before_step(self):
        if (self.rank, self.step) == (1, 8) and once("killed"):
            die()
        self.large, own = self.state.pop("large"), self.state.pop("own")
        assert own.tolist() == [self.rank] * 3
        for leaf in self.large.values():
            values = (np.arange(leaf.size) % 101 + (self.step - 1) // 2).reshape(leaf.shape).astype(leaf.dtype)
            assert all(np.array_equal(shard.data, values[shard.index]) for shard in leaf.addressable_shards)
        if self.step % 2 == 0:
            self.large = {name: self.plus_one(leaf) for name, leaf in self.large.items()}
        self.copied.clear()

    def plus_one(self, leaf):
        shards = [
            jax.device_put(np.asarray(each.data) + leaf.dtype.type(1), each.data.sharding)
            for each in leaf.addressable_shards
        ]
        return jax.make_array_from_single_device_arrays(leaf.shape, leaf.sharding, shards)

    def before_finish(self):
        self.state |= {"large": self.large, "own": np.full(3, self.rank)}

    def after_step(self):
        print(f"step {self.step} copied {sum(self.copied) >> 20} MiB")


class Described(Loop):
    """Gives `like=`, with as many weights as its argument says, and tells when `init_state` is entered."""

    def on_start(self):
        sharding = jax.NamedSharding(self.worker.mesh, jax.P("expert"))
        weights = jax.ShapeDtypeStruct((int(self.args[0]),), np.float32, sharding=sharding)
        like = {"weights": weights, "momentum": weights, "key": jax.eval_shape(jax.random.key, 0), "seen": 0}
        self.worker.restore_or_init = partial(self.worker.restore_or_init, like=like)

    def init_state(self):
        print("in init_state")
        return super().init_state()
