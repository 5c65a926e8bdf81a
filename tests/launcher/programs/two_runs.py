"""two_runs.py URL JSON: runs with different credentials from one process, whose own environment has none."""

import json
import os
import sys

import grug

url, good = sys.argv[1], json.loads(sys.argv[2])
before = dict(os.environ)


def attempt(name, shell):
    words = [
        "cluster.backend=local",
        f"run.dir={url}/{name}",
        f"env_from_shell=[{','.join(shell)}]",
        f"watch.checkpoints={url}/theirs/step-*/DONE",
        r"watch.step_pattern=step (\d+)",
    ]
    try:
        outcome = grug.run(grug.load("tiny", words, command=["true"], shell=shell)).state
    except grug.LaunchError:
        outcome = "refused"
    print(f"{name}: {outcome}, environment {'kept' if os.environ == before else 'changed'}", flush=True)


attempt("wrong", good | {"AWS_SECRET_ACCESS_KEY": "not-the-key", "AWS_SESSION_TOKEN": "of-the-first-run"})
attempt("right", good)
attempt("wrong-again", good | {"AWS_SECRET_ACCESS_KEY": "not-the-key"})
