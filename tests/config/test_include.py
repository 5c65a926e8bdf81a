"""draccus's `!include`."""

import draccus
import fsspec
import pytest

import grug


def test_an_included_file_is_found_beside_its_includer_and_has_its_own_origins(write):
    write("layers: 3\n<<: !include widths.yaml\nhidden: 64", "conf/parts/model.yaml")
    write("hidden: 32\nexpert_hidden: 48", "conf/parts/widths.yaml")
    write("7", "conf/seed.yaml")
    name = write("trainer:\n  model: !include parts/model.yaml\nrun: {seed: !include seed.yaml}", "conf/a.yaml")
    resolved = grug.load(name, ["trainer.model.top_k=1"], shell={})
    theirs = draccus.parse(grug.LaunchConfig, name, ["--trainer.model.top_k=1"])
    assert resolved.config.trainer.model == grug.ModelConfig(layers=3, hidden=64, expert_hidden=48, top_k=1)
    assert (resolved.config.trainer, resolved.config.run.seed) == (theirs.trainer, 7)
    assert resolved.origins["trainer.model.expert_hidden"] == "conf/parts/widths.yaml:2"


def test_an_included_file_extends_what_is_beside_itself(write):
    write("run: {seed: 1}", "parts/base.yaml")
    write("extends: base.yaml\nrun: {steps: 2}", "parts/run.yaml")
    run = grug.load(write("<<: !include parts/run.yaml"), shell={}).config.run
    assert (run.seed, run.steps) == (1, 2)


def test_a_url_includes_its_neighbour():
    fsspec.filesystem("memory").pipe({"/inc/a.yaml": b"run: !include run.yaml", "/inc/run.yaml": b"steps: 9"})
    assert grug.load("memory://inc/a.yaml", shell={}).config.run.steps == 9


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"my": "run: !include tiny"}, "my.yaml:1: tiny: no such file. The path after !include is relative"),
        ({"my": "run: !include a.yaml", "a": "# later"}, "my.yaml:1: a.yaml is empty"),
        ({"my": "run: !include [a]"}, "my.yaml:1: !include takes the path of one file."),
        ({"my": "run: !include a.yaml", "a": "\nstpes: 1"}, "a.yaml:2: unknown key run.stpes"),
        ({"my": "run: !include a.yaml", "a": "x: !include my.yaml"}, "circle: my.yaml -> a.yaml -> my.yaml"),
        ({"my": "run: !include a.yaml", "a": "#" * 2**21}, "a.yaml: is larger than 1 MiB"),
        ({"my": "x: " + "[" * 20 + "!include a.yaml" + "]" * 20, "a": "[" * 20 + "]" * 20}, "nested more than 32"),
        ({"my": "!include 0.yaml"} | {str(n): f"!include {n + 1}.yaml" for n in range(50)}, "nested more than 32"),
        (
            {"my": "x: !include 0.yaml", "9": "1"} | {str(n): f"- !include {n + 1}.yaml\n" * 10 for n in range(9)},
            "limit of 100,000 values",
        ),
        (
            {"my": "x:\n" + "".join(f"- !include {n}.yaml\n" for n in range(70))} | {str(n): "1" for n in range(70)},
            "!include reaches more than 64 files",
        ),
    ],
)
def test_a_bad_include_is_refused_with_its_place(write, refusal, files, message):
    for name, text in files.items():
        write(text, f"{name}.yaml")
    assert message in refusal("my.yaml")
