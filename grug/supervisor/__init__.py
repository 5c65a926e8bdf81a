"""What runs beside each worker on its node. Both backends use it unchanged.

One `Supervisor` serves one rank for a whole launch, and handles the launcher's messages in order on one thread.
For each attempt, `setup` completes the worker's environment on this node, and a new `child` runs the command.
The child reads the command's `output`, samples its `memory`, collects its `stacks` on request, and runs the
`worker_server` that its Python processes connect to. The `services` outlast the child: the `compile_cache`, and the
`snapshots` in their `slots`. So does a standby, which is the next attempt's child. A supervisor reports what happens,
and the launcher decides what to do about it.
"""

from grug.supervisor.supervisor import Supervisor

__all__ = ["Supervisor"]
