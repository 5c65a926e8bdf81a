"""Trains once a file exists. With BUSY set, the device fails to open in the second and third attempts."""

import os
import sys
import time

import jax
import jax.numpy as jnp

import grug

print("loading", flush=True)
while not os.path.exists(sys.argv[1]):
    time.sleep(0.02)

with open("attempts", "a") as tally:
    tally.write("x")
    attempt = tally.tell()
if os.environ.get("BUSY") and attempt in (2, 3):

    def busy(*arguments):
        raise RuntimeError("Unable to initialize backend 'tpu': ABORTED: The TPU is already in use by process 7")

    jax.process_count = jax.devices = busy

with grug.Worker.start() as worker:
    state = worker.restore_or_init(lambda: jnp.zeros(4))
    for step in worker.steps():
        if os.environ.get("BUSY") and (attempt, step) == (1, 2):
            os.kill(os.getpid(), 9)
        worker.finish_step(state, loss=1.0)
