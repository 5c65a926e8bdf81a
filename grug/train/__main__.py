"""What each worker runs when the config gives no `run.command`."""

from grug.train.loop import train
from grug.worker.worker import Worker

if __name__ == "__main__":
    with Worker.start() as worker:
        train(worker)
