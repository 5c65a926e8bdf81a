"""Starting processes so that none outlives its owner, and talking to them.

A `tree.ProcessTree` runs a command under the `subreaper`, which kills all that the command started once it or its
owner ends. A `sidecar` is one of grug's own modules run in that way, with a `channel` of JSON lines to its owner.
`site/` is the agent that starts inside every Python of a worker, and reports to that worker's supervisor.
"""

from pathlib import Path

# On every worker's PYTHONPATH. Its modules use only the standard library, since that Python may have no grug.
SITE_FOLDER = Path(__file__).with_name("site")
