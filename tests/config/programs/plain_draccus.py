"""Someone else's script, which has one of grug's classes as a section and never loads a config through grug."""

from dataclasses import dataclass, field

import draccus

import grug


@dataclass
class Theirs:
    checkpoint: grug.CheckpointConfig = field(default_factory=grug.CheckpointConfig)


if __name__ == "__main__":
    print(draccus.dump(draccus.parse(Theirs)))
