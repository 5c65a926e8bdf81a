"""Turns the settings that levanter.yaml passes into Levanter's own flags, then becomes Levanter's train_lm.

It runs in Levanter's environment, so it uses the standard library only.
"""

import argparse
import json
import os
import sys


def parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    for text in ("config", "name", "checkpoints", "coordinator", "accelerator", "every-time"):
        parser.add_argument(f"--{text}", required=True)
    for number in ("steps", "seed", "world-size", "rank", "devices", "keep-last", "staging"):
        parser.add_argument(f"--{number}", required=True, type=int)
    for other in ("keep-every-steps", "offload-activations"):
        parser.add_argument(f"--{other}", required=True, type=json.loads)
    return parser.parse_args(words)


def levanter_settings(given: argparse.Namespace) -> dict[str, object]:
    settings: dict[str, object] = {
        "trainer.id": given.name,
        "trainer.num_train_steps": given.steps,
        "trainer.seed": given.seed,
        "trainer.require_accelerator": given.accelerator != "cpu",
        "trainer.distributed.coordinator_address": given.coordinator,
        "trainer.distributed.num_processes": given.world_size,
        "trainer.distributed.process_id": given.rank,
        # These count within grug's device mask. Without them JAX asks Slurm, MPI or a cloud's metadata service.
        "trainer.distributed.local_device_ids": list(range(given.devices)),
        # Every checkpoint lies in the one folder that grug watches, whatever the run is called.
        "trainer.checkpointer.base_path": given.checkpoints,
        "trainer.checkpointer.append_run_id_to_base_path": False,
        "trainer.checkpointer.temporary_base_path": None,
        "trainer.checkpointer.save_interval": None if given.every_time == "null" else given.every_time,
        "trainer.checkpointer.keep_last_temporary_checkpoints": given.keep_last,
        "trainer.checkpointer.keep": [{"every": given.keep_every_steps}] if given.keep_every_steps else [],
        "trainer.checkpointer.write.max_staged_host_bytes": given.staging,
    }
    if given.offload_activations:
        settings["model.gradient_checkpointing"] = "offload"
    return settings


def main() -> None:
    given = parse(sys.argv[1:])
    # Levanter reads each value as YAML. As JSON, a name such as 010 or a path with a # stays text.
    flags = [f"--{key}={json.dumps(value, ensure_ascii=False)}" for key, value in levanter_settings(given).items()]
    os.execv(sys.executable, [sys.executable, "-m", "levanter.main.train_lm", "--config_path", given.config, *flags])


if __name__ == "__main__":
    main()
