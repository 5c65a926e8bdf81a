"""The files with which `AutoTokenizer` gives the ids that a run was trained on."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from grug.config.sections.data import BYTE_VOCAB
from grug.errors import ConfigError
from grug.pretrained.base import CONFIG, SPECIAL_TOKENS, TOKENIZER, TOKENIZER_CONFIG
from grug.pretrained.end_token import declared_end_token

_ROLES = ("bos", "eos", "pad")


@dataclass(frozen=True)
class ExportedTokenizer:
    files: dict[str, bytes]
    token_ids: dict[str, Any]
    """For config.json, whose defaults are those of each family's own tokenizer."""
    positions: int
    """The context of the model that it came with, or 0."""


def exported_tokenizer(
    given: Mapping[str, str] | None, name: str, end_token: int | str | None = None
) -> ExportedTokenizer:
    """`given` has the text of tokenizer.json and of the files that came with it. None stands for bytes."""
    try:
        import tokenizers
    except ImportError:
        raise ConfigError(
            "grug export needs the tokenizers package. Run: pip install 'grug-launch[huggingface]'"
        ) from None
    files = dict(given or {})
    try:
        tokenizer = _for_bytes(tokenizers) if given is None else tokenizers.Tokenizer.from_str(files[TOKENIZER])
        model, special, settings = (
            dict(json.loads(files.pop(file, "{}"))) for file in (CONFIG, SPECIAL_TOKENS, TOKENIZER_CONFIG)
        )
    except Exception as error:  # The library raises nothing more specific.
        raise ConfigError(f"trainer.data.tokenizer={name}, or a file beside it, is damaged: {error}") from None
    # The trainer does neither.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    # A model's own class may build its steps anew. The generic one takes tokenizer.json as it is, as the trainer does.
    settings = special | settings | {"tokenizer_class": "PreTrainedTokenizerFast"}
    settings.pop("auto_map", None)
    # Otherwise transformers 4 adds token_type_ids, which `generate` refuses.
    settings["model_input_names"] = ["input_ids", "attention_mask"]
    if end_token is None and not settings.get("eos_token"):
        # Weights are worth exporting with no end token, too.
        with contextlib.suppress(ConfigError):
            declared = declared_end_token(tokenizer, given or {})
            end_token = declared.id if declared else None
    if end := tokenizer.id_to_token(end_token) if isinstance(end_token, int) else end_token:
        settings["eos_token"] = end

    def token_id(role: str) -> int | None:
        token = settings.get(f"{role}_token")
        text = token.get("content") if isinstance(token, dict) else token
        return tokenizer.token_to_id(text) if isinstance(text, str) else None

    files |= {TOKENIZER: tokenizer.to_str(), TOKENIZER_CONFIG: json.dumps(settings, indent=2) + "\n"}
    positions = model.get("max_position_embeddings")
    return ExportedTokenizer(
        {file: text.encode() for file, text in files.items()},
        {f"{role}_token_id": token_id(role) for role in _ROLES},
        positions if isinstance(positions, int) else 0,
    )


def _for_bytes(tokenizers: Any) -> Any:
    """Byte-level BPE with no merges, in which each byte's id is its value."""
    # That scheme writes a byte as itself if it is printable, and the others as the characters from 256 on.
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (character for character in alphabet if ord(character) >= BYTE_VOCAB)
    vocab = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(BYTE_VOCAB)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer
