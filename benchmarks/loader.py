"""How many tokens a second the loader gives one rank of `hero`, from a real S3 server that is made to answer slowly.

python benchmarks/loader.py [--latency SECONDS] [--steps N]
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import fsspec
import jax
import numpy as np
from goodput.assumptions import Assumptions

import grug
from grug.train.data.batches import training_batches
from grug.train.data.gang import Gang
from grug.train.data.opening import DataOpener

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import s3

FILES, TOKENS_IN_A_FILE, TARGET = 4, 4 << 20, 10


def main(latency: float, steps: int) -> None:
    hero = grug.load("hero", shell={}).config
    rows, sequence = hero.trainer.data.rows_per_device(hero.cluster.devices), hero.trainer.data.sequence
    needed = rows * sequence / Assumptions().step
    with tempfile.TemporaryDirectory() as folder, s3.running_server(Path(folder)) as cloud:
        os.environ.update(cloud.env)
        for number in range(FILES):
            with fsspec.open(f"{cloud.url}/ids/{number}.npy", "wb") as file:
                np.save(file, np.random.default_rng(number).integers(128_256, size=TOKENS_IN_A_FILE, dtype="u4"))
            with fsspec.open(f"{cloud.url}/text/{number}.jsonl", "w") as file:
                file.write(json.dumps({"text": random.Random(number).randbytes(TOKENS_IN_A_FILE // 2).hex()}))
        sources = {name: grug.SourceConfig((f"{cloud.url}/{name}",)) for name in ("ids", "text")}
        data = replace(hero.trainer.data, sources=sources, batch=rows, cache_dir=f"{cloud.url}/cache")
        config = grug.LaunchConfig(run=grug.RunConfig(dir=folder), trainer=replace(hero.trainer, data=data))
        sharding = jax.NamedSharding(jax.make_mesh((1,), ("data",)), jax.P("data"))
        with (
            DataOpener(config, Gang()).open() as opened,
            training_batches(opened.corpora, data, 0, sharding) as batches,
        ):
            cloud.proxy.latency = latency
            batches.take(1)
            began = time.perf_counter()
            for step in range(2, 2 + steps):
                jax.block_until_ready(batches.take(step))
            rate = steps * rows * sequence / (time.perf_counter() - began)
    verdict = "met" if rate >= TARGET * needed else "MISSED"
    print(f"{rate:,.0f} tokens/s, {rate / needed:.0f} times a rank's {needed:,.0f}; target {TARGET}: {verdict}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--latency", type=float, default=0.04)
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    main(options.latency, options.steps)
