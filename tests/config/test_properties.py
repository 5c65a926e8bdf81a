"""For a longer search, set CONFIG_EXAMPLES to a few thousand."""

import contextlib
import json
import os

import pytest
from hypothesis import HealthCheck, assume, example, given, settings
from hypothesis import strategies as st

from grug.cli import arguments
from grug.cli.commands import COMMANDS
from grug.cli.plan import render
from grug.config.catalog import settings_of
from grug.config.env.placeholders import config_values, has_placeholder
from grug.config.loading import load
from grug.config.parsing.sources import presets
from grug.config.schema import LaunchConfig
from grug.config.units import ByteSize, Duration
from grug.errors import ConfigError
from grug.planning.plan import plan

quick = settings(
    max_examples=int(os.environ.get("CONFIG_EXAMPLES", 60)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

KINDS = {setting.key: setting.kind for setting in settings_of(LaunchConfig)}
# Paths and URLs stay out of the generated text, so that `extends` reaches nothing but the test's own folder.
TRICKY = [
    *"~#$%&*!|>'\"\\{}[],:=-. \t\n\r\0\x85\u2028\ufeff\udcff",
    "😀",
    "null",
    "true",
    "010",
    "1.10",
    "1e5",
    "-1",
    "2",
]
FRAGMENTS = [*TRICKY, "--xla_a", "--xla_b=1", "--noxla_a", "narenas:", "dirty_decay_ms:", "{grug.rank}", "30m", "GiB"]
texts = st.one_of(
    st.text(st.characters(exclude_characters="/"), max_size=8),
    st.lists(st.sampled_from(FRAGMENTS), max_size=5).map("".join),
)
names = st.sampled_from(["A", "NCCL_DEBUG", "XLA_FLAGS", "LIBTPU_INIT_ARGS", "MALLOC_CONF", "LD_PRELOAD", "HF_TOKEN"])
shells = st.dictionaries(names, texts.filter(lambda text: "\0" not in text), max_size=2)
SCALARS = {
    int: st.integers(1, 8).map(str),
    float: st.floats(0, 1).map(repr),
    bool: st.sampled_from(["yes", "off"]),
    str: texts,
    Duration: st.sampled_from(["250ms", "1h30m", "0.1s"]),
    ByteSize: st.sampled_from(["1.5GiB", "16 GB", "4096"]),
}


def values_for(kind):
    if kind.form == "list":
        return st.lists(values_for(kind.item), max_size=3).map(json.dumps)
    values = st.sampled_from(kind.choices).map(str) if kind.form == "choice" else SCALARS.get(kind.cls, texts)
    return values | st.just("null") if kind.optional else values


single_values = [key for key, kind in KINDS.items() if kind.form in ("scalar", "choice", "list")]
likely_settings = st.one_of(
    st.sampled_from(single_values).flatmap(lambda key: st.tuples(st.just(key), values_for(KINDS[key]))),
    st.tuples(names.map("env.{}".format), texts),
    st.tuples(st.sampled_from(["mesh.data", "mesh.expert", "mesh.stage"]), st.sampled_from(["-1", "1", "2"])),
)
keys = st.sampled_from([*KINDS, "extends", "<<", "env.A", "env.XLA_FLAGS", "env.MALLOC_CONF", "mesh.x"]) | texts
data = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 9) | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=6,
)


@st.composite
def damaged_presets(draw):
    content = presets()["tiny"].read_bytes()
    start = draw(st.integers(0, len(content)))
    patch = draw(st.binary(max_size=3) | texts.map(lambda text: text.encode(errors="surrogatepass")))
    return content[:start] + patch + content[start + draw(st.integers(0, 9)) :]


files = st.one_of(
    st.binary(max_size=30),
    damaged_presets(),
    st.dictionaries(keys, data, max_size=3).map(lambda document: json.dumps(document).encode()),
    st.tuples(keys, texts).map(lambda pair: ": ".join(pair).encode(errors="surrogatepass")),
)


def loaded(overrides, shell):
    try:
        return load("tiny", overrides, shell=shell)
    except ConfigError:
        assume(False)


def outcome(resolved):
    planned = plan(resolved)
    return resolved.plain_config(), list(resolved.mesh.items()), [(w.command, w.env) for w in planned.workers]


@pytest.mark.slow
@quick
@given(st.lists(likely_settings, max_size=3), shells)
@example([("env.A", "caf\udce9")], {})
@example([], {"NCCL_DEBUG": "caf\udce9"})
def test_a_plans_config_loads_back_to_the_same_plan(write, pairs, shell):
    # The documented exception: a placeholder is plain text in the shell, and is replaced in a file.
    assume(not any(map(has_placeholder, shell.values())))
    first = loaded([f"{key}={text}" for key, text in pairs], shell)
    name = write(json.dumps(plan(first).to_json()["config"]), "plan.json")
    assert outcome(load(name, shell=first.secrets)) == outcome(first)


@quick
@given(likely_settings)
def test_an_override_changes_one_key_only(pair):
    key, text = pair
    # Each of these is documented to stand for other keys: a secret's name, the allocator's policy, the free axis.
    assume(key not in ("env.HF_TOKEN", "env.MALLOC_CONF") and (not key.startswith("mesh.") or text != "-1"))
    base = ["run.dir=here", "run.command=[train]"]
    before, after = loaded(base, {}), loaded([*base, f"{key}={text}"], {})
    old, new = (config_values(resolved.plain_config(), "") for resolved in (before, after))
    changed = {name for name in {*old, *new} if old.get(name) != new.get(name)}
    assert all(f"{key}.".startswith(f"{name}.") for name in changed)
    assert {name for name, origin in after.origins.items() if origin != before.origins.get(name)} <= {key}
    assert after.origins[key] == "command line"


def plans_or_refuses(source, overrides=(), shell=None):
    with contextlib.suppress(ConfigError):
        planned = plan(load(source, overrides, shell=shell or {}))
        render(planned)
        json.dumps(planned.to_json(), allow_nan=False)


@quick
@given(files)
def test_no_file_yields_a_traceback(write, content):
    plans_or_refuses(write(content))


@quick
@given(st.lists(st.tuples(st.sampled_from(["", "--"]), keys, texts | data.map(json.dumps)), max_size=2), shells)
def test_no_override_or_shell_yields_a_traceback(triples, shell):
    words = [f"{dashes}{key}={text}" for dashes, key, text in triples]
    with contextlib.suppress(ConfigError):
        arguments.parse(COMMANDS["run"], words)
    plans_or_refuses("tiny", words, shell)


@quick
@given(
    st.floats(0, 1e18) | st.integers(0, 10**6), st.integers(0, 2**63 - 1) | st.integers(0, 9999).map(lambda n: n << 28)
)
def test_what_a_plan_prints_reads_back_exactly(seconds, size):
    assume(seconds == 0 or seconds > 1e-6)
    assert Duration.parse(Duration(seconds).written()) == seconds
    assert ByteSize.parse(str(ByteSize(size).written())) == size
