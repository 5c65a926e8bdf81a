"""`grug export`, killed as it is about to put config.json in place. It exits with 1 if it has imported JAX by then."""

import os
import signal
import sys

from grug.cli.main import main


def die_at_the_config(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("/config.json"):
        if "jax" in sys.modules:
            os._exit(1)
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    sys.addaudithook(die_at_the_config)
    main(["export", *sys.argv[1:]])
