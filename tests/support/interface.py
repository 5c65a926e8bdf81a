"""Describes the public interface as JSON data, so that a release's can be stored and compared with today's."""

import dataclasses
import inspect
import json
from pathlib import Path

import grug

RELEASED = Path(__file__).parents[1] / "data/interface/bbf61dc.json"
# The keys of these objects are the user's own names, not fields.
_FREE_FORM = {"config", "origins", "env", "mesh", "bytes_per_second"}


def released():
    return json.loads(RELEASED.read_text())


def parameters(function):
    """Each parameter as its name, its kind, and its default or None if it is required."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def attributes(cls):
    """The public attributes of a class, with the parameters of those that are methods."""
    names = {name for base in cls.__mro__ if base.__module__.startswith("grug") for name in vars(base)}
    names |= set(getattr(cls, "__annotations__", {}))
    names |= {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    return {
        name: parameters(getattr(cls, name)) if inspect.isroutine(getattr(cls, name, None)) else None
        for name in sorted(names)
        if not name.startswith("_")
    }


def python_interface():
    """Everything in `grug.__all__`, and the objects that its functions return."""
    described = {}
    for name in grug.__all__:
        value = getattr(grug, name)
        described[name] = attributes(value) if inspect.isclass(value) else {}
        # A Worker comes from `Worker.start()`, and an error or a unit takes the arguments of its built-in base.
        if inspect.isfunction(value) or dataclasses.is_dataclass(value) or name == "Reference":
            described[name]["()"] = parameters(value)
    plan = grug.plan(grug.load("tiny", shell={}))
    returned = {
        "load()": type(plan.resolved),
        "plan()": type(plan),
        "plan().host_memory": type(plan.host_memory),
        "plan().workers[0]": type(plan.workers[0]),
        "plan().workers[0].seat": type(plan.workers[0].seat),
        "run()": inspect.signature(grug.run).return_annotation,
        "submit()": inspect.signature(grug.submit).return_annotation,
    }
    return described | {name: attributes(cls) for name, cls in returned.items()}


def config_defaults():
    def walk(data, prefix):
        for name, value in data.items():
            if isinstance(value, dict) and value:
                yield from walk(value, f"{prefix}{name}.")
            else:
                yield prefix + name, value

    return dict(walk(grug.load(grug.LaunchConfig(), shell={}).plain_config(), ""))


def json_fields(data, prefix=""):
    """The dotted path of every field in a JSON document. A list stands for its items."""
    if isinstance(data, list):
        return {path for item in data for path in json_fields(item, prefix)}
    if not isinstance(data, dict):
        return set()
    paths = {prefix + name for name in data}
    for name in data.keys() - _FREE_FORM:
        paths |= json_fields(data[name], f"{prefix}{name}.")
    return paths


def assert_has_released_fields(document, data):
    assert sorted(set(released()["json"][document]) - json_fields(data)) == []
