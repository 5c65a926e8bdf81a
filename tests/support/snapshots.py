"""Takes and restores a snapshot within the test's own process."""

import mmap
import os
import tempfile

import numpy as np

from grug.checkpoint import snapshot
from grug.checkpoint.arrays import manifest
from grug.checkpoint.arrays.capture import Layout
from grug.checkpoint.arrays.interop import describing_files
from grug.checkpoint.arrays.share import plan_share


def take(state, resume=None, extra=None):
    """The snapshot, the leaves that have diverged, and the snapshot's memory for the test to change."""
    share = plan_share(state, 0, 1, resume.others if resume else (), with_replicas=True)
    layout = Layout(share)
    with tempfile.TemporaryFile() as file:
        os.ftruncate(file.fileno(), layout.end)
        memory = np.frombuffer(mmap.mmap(file.fileno(), layout.end), np.uint8)
        layout.copy(share.chunks, memory)
        chunks, receipt = layout.check(memory, resume.sentinels if resume else {})
        files = describing_files(share.entries, 1, resume) | {manifest.extra_file(0): manifest.encode_extra(extra)}
        size = snapshot.finish(file.fileno(), layout.end, ("test", 0, 0), chunks, files)
        whole = np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8)
        return snapshot.Snapshot(file.fileno(), "test", 0), receipt.non_finite, whole
