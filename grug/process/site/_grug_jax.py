"""What the agent knows of JAX's internals. It never imports JAX, and does without whatever a version lacks."""

from __future__ import annotations

import atexit
import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from typing import Any, Callable  # noqa: UP035 - it is subscripted at run time in Python 3.8.

_DISTRIBUTED = "jax._src.distributed"
# The first waits for every peer, and the second for computations that may be waiting for one.
_EXIT_HANDLERS = (("jax._src.api", "clean_up"), ("jax._src.dispatch", "wait_for_tokens"))
# gRPC looks at these before `https_proxy` and `http_proxy`, and takes an empty value to mean no proxy.
_NO_PROXY = {"grpc_proxy": "", "GRPC_ADDRESS_HTTP_PROXY_ENABLED_ADDRESSES": ""}

_parents_client: Any = None


def install() -> None:
    os.register_at_fork(after_in_child=_disown_client)
    after_import(_DISTRIBUTED, _connect_directly)


def after_import(name: str, change: Callable[[Any], None]) -> None:
    """Call `change` with the module, once the program has imported it in the usual way."""
    if name in sys.modules:
        change(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportHook(name, change))


def in_gang() -> bool:
    """Whether this very process has joined `jax.distributed`."""
    return client() not in (None, _parents_client)


def skip_orderly_exit() -> None:
    for module, name in _EXIT_HANDLERS:
        if handler := getattr(sys.modules.get(module), name, None):
            atexit.unregister(handler)


def client() -> Any:
    return getattr(getattr(sys.modules.get(_DISTRIBUTED), "global_state", None), "client", None)


def _disown_client() -> None:
    global _parents_client
    _parents_client = client()


class _ImportHook:
    def __init__(self, name: str, change: Callable[[Any], None]) -> None:
        self._name, self._change = name, change

    def find_spec(self, name: str, *_: Any, **__: Any) -> Any:
        if name != self._name:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        if spec is not None:
            spec.loader = _Loader(spec.loader, self._change)
        return spec


class _Loader:
    def __init__(self, loader: Any, change: Callable[[Any], None]) -> None:
        self._loader, self._change = loader, change

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._change(module)


def _connect_directly(distributed: Any) -> None:
    """Keep JAX from dialling its coordinator through a proxy, whatever the program has made of its environment.

    JAX has no setting for this. gRPC reads the environment as it opens a channel, so that is changed only meanwhile.
    """
    with contextlib.suppress(AttributeError):
        distributed.State.initialize = _without_grpc_proxy()(distributed.State.initialize)
        # Its advice is to unset the proxy, which downloads need.
        distributed.logger.addFilter(lambda record: "detected proxy variable" not in str(record.msg))


@contextlib.contextmanager
def _without_grpc_proxy() -> Iterator[None]:
    for name, value in _NO_PROXY.items():
        os.putenv(name, value)
    try:
        yield
    finally:
        # `putenv` has left `os.environ` as it was.
        for name in _NO_PROXY:
            if name in os.environ:
                os.putenv(name, os.environ[name])
            else:
                os.unsetenv(name)
