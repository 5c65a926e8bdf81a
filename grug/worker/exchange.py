"""Small values that ranks tell each other through JAX's coordination service, which needs no device or compile."""

import json
from typing import Any

import jax

# JAX has no public name for the service's client. Orbax reaches it in the same way.
from jax._src.distributed import global_state

# The launcher's deadlines decide when a rank is too slow, and can say why.
_TIMEOUT_MS = 7 * 24 * 3600 * 1000


def exchange(topic: str, value: Any, *, wait: bool = True) -> list[Any]:
    """Tell the gang `value` unless it is empty, and return what all ranks have told. A topic serves once.

    Without `wait`, ranks that come later are missing. The last one still gets every value.
    """
    client: Any = global_state.client
    if client is None:
        return [value] if value else []
    try:
        if value:
            client.key_value_set(f"grug/{topic}/{global_state.process_id}", json.dumps(value), allow_overwrite=True)
        if wait:
            client.wait_at_barrier(f"grug/{topic}", _TIMEOUT_MS)
        return [json.loads(told) for _, told in client.key_value_dir_get(f"grug/{topic}/")]
    except jax.errors.JaxRuntimeError as error:
        # The launcher takes these words for the loss of a peer, and looks for the cause on the other ranks.
        raise ConnectionError(f"JAX's coordination service has failed: {error}") from None
