"""The files in launch/ fit their published schemas, and the commands in them fit the machines they ask for."""

import importlib.metadata
import json
import lzma
import re
import shlex

import jsonschema
import pytest
import yaml
from support.harness import ROOT

from grug.config.loading import load

CLUSTER_FILES = ["ray-gpu.yaml", "ray-tpu.yaml"]


def read(name):
    return yaml.safe_load((ROOT / "launch" / name).read_text())


def closed(schema):
    """Refuses unknown fields, as Kubernetes does and JSON Schema does not."""
    if "items" in schema:
        return schema | {"items": closed(schema["items"])}
    if "properties" not in schema:
        return schema
    properties = {name: closed(each) for name, each in schema["properties"].items()}
    return {"additionalProperties": False, **schema, "properties": properties}


@pytest.fixture(scope="module")
def faults():
    """Gives the places where a document breaks the schema for that file."""
    cluster = json.loads(importlib.metadata.distribution("ray").read_text("../ray/autoscaler/ray-schema.json"))
    job = json.loads(lzma.decompress((ROOT / "tests/data/kuberay/rayjob-v1.json.xz").read_bytes()))
    validators = dict.fromkeys(CLUSTER_FILES, jsonschema.Draft7Validator(cluster))
    validators["rayjob.yaml"] = jsonschema.Draft4Validator(closed(job))
    return lambda name, document: [
        f"{error.json_path}: {error.message}" for error in validators[name].iter_errors(document)
    ]


@pytest.mark.parametrize("name", [*CLUSTER_FILES, "rayjob.yaml"])
def test_each_file_fits_its_published_schema(faults, name):
    assert faults(name, read(name)) == []


@pytest.mark.parametrize(
    ("name", "right", "wrong", "fault"),
    [
        ("ray-gpu.yaml", "auth_mode: token", "auth_mode: tokens", "auth_mode"),
        ("ray-gpu.yaml", "min_workers:", "min_worker:", "min_worker"),
        ("ray-tpu.yaml", "{TPU: 4}", "{TPU: four}", "resources"),
        ("rayjob.yaml", "secretKeyRef", "secretRef", "secretRef"),
        ("rayjob.yaml", "replicas: 2", "replicas: two", "replicas"),
        ("rayjob.yaml", "memory: 16Gi", "memory: 16GB", "memory"),
    ],
)
def test_a_broken_file_does_not(faults, name, right, wrong, fault):
    broken = yaml.safe_load((ROOT / "launch" / name).read_text().replace(right, wrong))
    assert fault in "\n".join(faults(name, broken))


def planned(cli, words, shell):
    """The config of `grug plan` for these words, once the real command has accepted them."""
    cli("plan", *words, env=shell)
    return load(words[0], words[1:], shell=shell).config


def submitted(cli, name):
    header = (ROOT / "launch" / name).read_text().replace("\\\n#", "")
    words = shlex.split(re.search("grug submit (.*)", header)[1])
    address = words.index("--address")
    return planned(cli, [*words[:address], *words[address + 2 :], "cluster.address=auto"], {}).cluster


def test_the_gpu_command_fills_the_gpu_cluster(cli):
    cluster, file = submitted(cli, "ray-gpu.yaml"), read("ray-gpu.yaml")
    nodes = file["available_node_types"][cluster.accelerator]
    assert cluster.nodes == nodes["min_workers"] == nodes["max_workers"] == file["max_workers"]
    assert cluster.devices_per_node == nodes["resources"]["GPU"]
    assert file["auth_mode"] == "token"


def test_the_tpu_command_fills_whole_slices_of_several_hosts(cli):
    cluster, file = submitted(cli, "ray-tpu.yaml"), read("ray-tpu.yaml")
    slices = file["available_node_types"]["slice"]
    assert cluster.slices == slices["min_workers"] == slices["max_workers"] == file["max_workers"]
    assert slices["node_config"]["acceleratorType"] == f"{cluster.accelerator}-{cluster.devices // cluster.slices}"
    assert cluster.devices_per_node == slices["resources"]["TPU"]
    assert cluster.nodes > cluster.slices
    assert file["auth_mode"] == "token"


def test_the_rayjob_fills_its_pods_and_finds_its_secrets_on_the_head(cli):
    job = read("rayjob.yaml")["spec"]
    (head,) = job["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"]
    (group,) = job["rayClusterSpec"]["workerGroupSpecs"]
    (worker,) = group["template"]["spec"]["containers"]
    secrets = {each["name"]: "hidden" for each in head["env"] if "secretKeyRef" in each["valueFrom"]}
    program, verb, *words = shlex.split(job["entrypoint"])
    config = planned(cli, words, secrets)

    assert (program, verb, config.cluster.address) == ("grug", "run", "auto")
    assert config.run.dir.startswith("gs://")
    assert set(config.env_from_shell) == set(secrets)
    assert config.cluster.nodes == group["replicas"]
    assert config.cluster.devices_per_node == worker["resources"]["limits"]["nvidia.com/gpu"]
    assert head["image"] == worker["image"]


def test_the_rayjob_has_a_token_and_names_the_ray_that_the_image_installs():
    cluster = read("rayjob.yaml")["spec"]["rayClusterSpec"]
    assert cluster["authOptions"] == {"mode": "token"}
    assert f"\nray=={cluster['rayVersion']}\n" in (ROOT / "requirements.lock").read_text()
