"""`trainer.model.from`: the settings that a Hugging Face model gives, and where they go among the layers.

Its architecture goes just under the layer that names it: over a preset that describes another model, and under what
is written beside it. How it was trained, and its tokenizer, only replace defaults.
"""

import re
from collections.abc import Mapping, Sequence

from grug.config.sections.data import BYTE_TOKENIZER
from grug.config.tree import DEFAULT, Leaf, Tree
from grug.errors import ConfigError, GrugError
from grug.pretrained.base import CONFIG, TOKENIZER, Folder
from grug.pretrained.families import describe
from grug.pretrained.folders import open_folder


def settings_from_model(trainer: Tree, layers: Sequence[Tree], env: Mapping[str, str]) -> Tree:
    """What to lay over `trainer`, which has `layers` merged in. The strongest of those that name a model counts."""
    models = [layer.get("trainer", {}).get("model", {}) for layer in layers]
    position = max(index for index, model in enumerate(models) if "from" in model)
    kept = {name for model in models[position:] for name, leaf in model.items() if _is_given(leaf)}
    source = trainer["model"]["from"]
    try:
        folder = open_folder(source.value, env)
        content = folder.read_json(CONFIG)
        if content is None:
            raise ConfigError(
                f"{folder.path(CONFIG)} does not exist. Give a Hugging Face model's folder, or its OWNER/NAME on the "
                "Hub. `grug resume` continues a run without it."
            )
        described = describe(content, folder.path(CONFIG), trainer["data"]["sequence"].value)
        tokenizer = _tokenizer(folder) if _is_open(trainer["data"]["tokenizer"]) else None
    except GrugError as error:
        lines = str(error).splitlines()
        raise ConfigError(*(f"{source.origin}: trainer.model.from: {line}" for line in lines)) from None
    origin = _origin(folder)
    model = {name: value for name, value in described.architecture.items() if name not in kept}
    model |= {name: value for name, value in described.training.items() if _is_open(trainer["model"][name])}
    data = {"tokenizer": tokenizer} if tokenizer else {}
    return {"model": {name: Leaf(value, origin) for name, value in model.items()}, "data": data}


def _tokenizer(folder: Folder) -> Leaf:
    return Leaf(folder.tokenizer_name(), _origin(folder)) if folder.has(TOKENIZER) else Leaf(BYTE_TOKENIZER, DEFAULT)


def _origin(folder: Folder) -> str:
    # Origins are stored with the run, and a URL's user may come with a password.
    return re.sub(r"^(https?://)[^/]*@", r"\1", folder.path(CONFIG))


def _is_given(setting: Leaf | Tree) -> bool:
    return isinstance(setting, Leaf) and setting.origin != DEFAULT


def _is_open(leaf: Leaf) -> bool:
    """Whether nobody chose the value. A config that was resolved before may have it from another model."""
    return leaf.origin == DEFAULT or leaf.origin.endswith(f"/{CONFIG}")
