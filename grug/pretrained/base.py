"""What every kind of model folder offers."""

import json
from abc import ABC, abstractmethod
from typing import Any

from grug.errors import ConfigError

CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
GENERATION_CONFIG = "generation_config.json"
BESIDE_TOKENIZER = (TOKENIZER_CONFIG, SPECIAL_TOKENS, "chat_template.jinja", GENERATION_CONFIG, CONFIG)


class Folder(ABC):
    """The files of one model, to read. Safe to share between threads. An outage raises StorageError."""

    url: str
    """Opens the same files again, from any working directory and at any later time."""

    def path(self, name: str) -> str:
        return f"{self.url}/{name}"

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """A small file, or None if it is absent."""

    @abstractmethod
    def read_into(self, name: str, start: int, buffer: memoryview) -> int | None:
        """Fill the buffer from that offset. Returns how many bytes the file had for it, or None if it is absent."""

    def has(self, name: str) -> bool:
        return self.read_into(name, 0, memoryview(bytearray(1))) is not None

    def reaches(self, name: str, size: int) -> bool:
        """Whether a file has at least that many bytes."""
        return self.read_into(name, size - 1, memoryview(bytearray(1))) == 1

    def read_json(self, name: str) -> dict[str, Any] | None:
        data = self.read(name)
        if data is None:
            return None
        try:
            content = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{self.path(name)} is not valid JSON: {error}. Get that file again.") from None
        if not isinstance(content, dict):
            raise ConfigError(f"{self.path(name)} holds no JSON object. Get that file again.")
        return content

    def tokenizer_name(self) -> str:
        """What `trainer.data.tokenizer` calls this model's tokenizer."""
        return self.path(TOKENIZER)
