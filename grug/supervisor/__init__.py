"""What runs beside each worker on its node. Both backends use it unchanged."""

from grug.supervisor.supervisor import Supervisor

__all__ = ["Supervisor"]
