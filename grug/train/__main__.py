"""What each worker runs when the config gives no `run.command`."""

import gc


def main() -> None:
    # Imports make no garbage, and a standby's take their time from the worker beside it.
    gc.disable()
    from grug.train.loop import train
    from grug.train.program_cache import source_digest
    from grug.worker.worker import Worker

    gc.freeze()
    gc.enable()
    source = source_digest()
    with Worker.start() as worker:
        train(worker, source)


if __name__ == "__main__":
    main()
