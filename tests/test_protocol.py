"""Every message survives the trip through JSON, whatever its fields hold."""

import dataclasses
import json
import random
import types
import typing

import pytest

import grug
from grug import protocol
from grug.protocol import Envelope, Message, StoredConfig

MESSAGES = [each for each in vars(protocol).values() if isinstance(each, type) and issubclass(each, Message)]
MESSAGES.remove(Message)


def example(kind, rng):
    """A random value of the annotated type."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return rng.choice(arguments)
    if origin in (typing.Union, types.UnionType):
        return example(rng.choice(arguments), rng)
    if origin in (list, tuple):
        return origin(example(arguments[0], rng) for _ in range(rng.randrange(3)))
    if origin is dict:
        return {example(str, rng): example(arguments[1], rng) for _ in range(rng.randrange(3))}
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        return kind(**{field.name: example(hints[field.name], rng) for field in dataclasses.fields(kind)})
    if typing.is_typeddict(kind):
        return {name: example(hint, rng) for name, hint in typing.get_type_hints(kind).items()}
    scalars = {
        str: "".join(rng.choices('type "\\\n\0é😀\udc80', k=rng.randrange(6))),
        int: rng.randint(-(2**63), 2**63),
        float: rng.choice([rng.uniform(-1e9, 1e9), 1e-300, float("inf")]),
        bool: rng.random() < 0.5,
        types.NoneType: None,
    }
    if kind is typing.Any or isinstance(kind, typing.ForwardRef):
        return scalars[float]
    return scalars[kind]


@pytest.mark.parametrize("kind", MESSAGES, ids=lambda kind: kind.__name__)
def test_a_message_is_the_same_after_a_trip_through_json(kind):
    rng = random.Random(kind.__name__)
    for _ in range(20):
        sent = Envelope(rng.randrange(9), rng.randrange(-1, 9), example(kind, rng))
        assert Envelope.from_json(json.loads(json.dumps(sent.to_json()))) == sent


def test_the_stored_config_has_the_keys_that_its_type_declares():
    assert grug.load("tiny", shell={}).to_json().keys() == typing.get_type_hints(StoredConfig).keys()
