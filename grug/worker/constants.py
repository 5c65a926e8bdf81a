"""Leaves that no checkpoint holds, such as an Equinox module's activation function.

Reading one back would run code. A resume takes them from `init_state`, which is exact only while they stay as it made
them. So whatever is likely to change is refused from the start, and the rest is compared at each save.
"""

import inspect
import io
import pickle
from typing import Any

import jax

# JAX makes one object for each of their values.
_INTERNED = (jax.Device, jax.P, jax.sharding.Mesh)
_TRACK_IT = "Keep it outside the state, with worker.track, or make it a frozen dataclass if it never changes."


class _NoConstant(Exception):
    """The value may change, or nothing would show that it has. The text says why, and what to do."""


class Constant:
    """A leaf as `init_state` made it."""

    def __init__(self, value: Any) -> None:
        # Kept alive, because its contents name functions by their ids.
        self._value = value
        try:
            self._contents = _contents(value)
        except _NoConstant:
            self._contents = None

    def problem(self, value: Any) -> str | None:
        """Why a resume would not give `value` back."""
        try:
            if _contents(value) == self._contents and type(value) is type(self._value):
                return None
        except _NoConstant as reason:
            return str(reason)
        return (
            f"a resume takes this {type(value).__name__} from init_state, which gave another. "
            "Set it in init_state, or keep it outside the state, with worker.track."
        )


def _contents(value: Any) -> Any:
    """Something that is equal for equal values, and that a change in place does not reach."""
    kind = type(value).__name__
    if _is_fixed(value):
        return value
    # By Python's convention, only an immutable object has a hash of its own.
    if type(value).__hash__ is not object.__hash__ and not callable(value):
        try:
            return value, hash(value)
        except TypeError:
            pass
    try:
        _Pickler(written := io.BytesIO(), kind).dump(value)
        # A marker, such as Equinox's for a shared weight, is made from its class alone.
        if callable(value) or value.__reduce_ex__(2)[1:] == ((type(value),), None, None, None):
            return written.getvalue()
    except _NoConstant:
        raise
    except Exception:
        # An object that cannot be pickled raises whatever its class likes.
        pass
    raise _NoConstant(f"a {kind} may change as it is used, and is not stored. {_TRACK_IT}")


def _is_fixed(value: Any) -> bool:
    """Whether the value is code or part of a layout, and so is known by its identity."""
    if inspect.ismethod(value):
        return False
    if inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value) or isinstance(value, _INTERNED):
        return True
    return callable(value) and type(value).__module__.startswith("jax")


class _Pickler(pickle.Pickler):
    """Writes an object's contents in order to compare them. They are never read back."""

    def __init__(self, file: io.BytesIO, kind: str) -> None:
        super().__init__(file)
        self._kind = kind
        # Otherwise the bytes would depend on which equal strings are the same object.
        self.fast = True

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, jax.Array):
            raise _NoConstant(f"a {self._kind} is no pytree, and hides arrays. Register its class as a pytree.")
        return id(value) if _is_fixed(value) else None
