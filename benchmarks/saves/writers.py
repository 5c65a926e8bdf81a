"""Each way of saving, behind one interface. Each imports its library itself, since no environment has them all."""

import contextlib
import mmap
import os
import threading
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


class Writer:
    context: Any = contextlib.nullcontext()

    def __init__(self, folder: Path, every: int) -> None:
        self.folder, self.every = folder, every
        self.mesh = jax.sharding.Mesh(np.array(jax.devices()), ("expert",))

    def start(self, init_state: Any) -> Any:
        return init_state()

    def steps(self, count: int) -> Iterable[int]:
        return range(1, count + 1)


class Grug(Writer):
    def __init__(self, folder: Path, every: int) -> None:
        import grug

        self.context = self.worker = grug.Worker.start()
        self.mesh, self.every = self.worker.mesh, every

    def start(self, init_state: Any) -> Any:
        return self.worker.restore_or_init(init_state)

    def steps(self, count: int) -> Iterable[int]:
        return self.worker.steps()

    def finish_step(self, step: int, state: Any, loss: jax.Array) -> None:
        self.worker.finish_step(state, loss=loss)

    def wait(self) -> None:
        # Touching the next save's buffers is a cost of saving, so it must not run on into the quiet steps.
        # wait_for_save() would drop those buffers.
        saver = self.worker._saver
        saver.wait_quietly()
        if saver.last_step + self.every <= self.worker.config.run.steps:
            saver.expect(0, 0)
        for thread in threading.enumerate():
            if thread.name == "grug-buffer-pool":
                thread.join()

    def restore(self, like: Any, step: int) -> Any:
        shardings = jax.tree.map(lambda leaf: leaf.sharding, like)
        return self.worker.restore_or_init(jax.jit(lambda: jax.tree.map(jnp.zeros_like, like), out_shardings=shardings))


class Levanter(Writer):
    def __init__(self, folder: Path, every: int) -> None:
        from levanter import checkpoint

        super().__init__(folder, every)
        self.load = checkpoint.load_checkpoint
        self.checkpointer = checkpoint.Checkpointer(str(folder), None, [checkpoint.CheckpointInterval(every=every)])

    def finish_step(self, step: int, state: Any, loss: jax.Array) -> None:
        self.checkpointer.on_step(tree=state, step=step)

    def wait(self) -> None:
        self.checkpointer.wait_until_finished()

    def restore(self, like: Any, step: int) -> Any:
        with jax.set_mesh(self.mesh):
            return self.load(like, self.folder / f"step-{step}", mesh=self.mesh)


class Orbax(Writer):
    def __init__(self, folder: Path, every: int) -> None:
        import orbax.checkpoint

        super().__init__(folder, every)
        self.checkpointer = orbax.checkpoint.StandardCheckpointer()

    def finish_step(self, step: int, state: Any, loss: jax.Array) -> None:
        if step % self.every == 0:
            self.checkpointer.save(self.folder / f"step-{step}", state)

    def wait(self) -> None:
        self.checkpointer.wait_until_finished()

    def restore(self, like: Any, step: int) -> Any:
        return self.checkpointer.restore(self.folder / f"step-{step}", like)


class Plain(Writer):
    """A copy into one reused buffer on every core, and one file written and flushed behind it, with no checksum.

    Huge pages and O_DIRECT make it as fast as it can be. Through the page cache it is slower than grug.
    """

    buffer: mmap.mmap | None = None
    writing: Future[None] | None = None

    def finish_step(self, step: int, state: Any, loss: jax.Array) -> None:
        if step % self.every:
            return
        self.wait()
        shards = [shard.data for leaf in state.values() for shard in leaf.addressable_shards]
        if self.buffer is None:
            self.buffer = mmap.mmap(-1, sum(shard.nbytes for shard in shards), mmap.MAP_PRIVATE)
            self.buffer.madvise(mmap.MADV_HUGEPAGE)
        rows = np.frombuffer(self.buffer, np.float32).reshape(len(shards), *shards[0].shape)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            # np.asarray would leave the shard holding a view of itself, and the next step could not donate it.
            list(pool.map(lambda row, shard: np.copyto(row, np.from_dlpack(shard)), rows, shards))
        self.writing = ThreadPoolExecutor(1).submit(self.write, self.folder / f"step-{step}")

    def write(self, path: Path) -> None:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
        assert os.write(descriptor, self.buffer) == len(self.buffer)
        os.fsync(descriptor)
        os.close(descriptor)

    def wait(self) -> None:
        if self.writing is not None:
            self.writing.result()


WRITERS = {"grug": Grug, "levanter": Levanter, "orbax": Orbax, "plain": Plain}
