"""What each worker runs when the config gives no `run.command`."""

from grug.train.loop import train
from grug.train.program_cache import source_digest
from grug.worker.worker import Worker

if __name__ == "__main__":
    source = source_digest()
    with Worker.start() as worker:
        train(worker, source)
