"""Which token ends a document. tokenizer.json does not say, but the files that come with it do."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from grug.errors import ConfigError
from grug.pretrained.base import CONFIG, GENERATION_CONFIG, SPECIAL_TOKENS, TOKENIZER, TOKENIZER_CONFIG

USUAL_NAMES = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
# An id that no tokenizer has, which stands for a text when the post-processor is asked what it adds.
_ANY_TEXT = 2**32 - 1


class Declared(NamedTuple):
    id: int
    origin: str


def declared_end_token(tokenizer: Any, files: Mapping[str, str]) -> Declared | None:
    """`tokenizer` is a `tokenizers.Tokenizer`, and `files` has the text of its files by name."""
    for token, origin in _declarations(tokenizer, files):
        if isinstance(token, list) and token:
            # The others also stop a reply, such as at the end of a turn.
            token = token[0]
        token = token.get("content") if isinstance(token, dict) else token
        if token is None or token in ("", []):
            continue
        if (found := _id_of(tokenizer, token)) is None:
            raise ConfigError(
                f"trainer.data.tokenizer: {origin} is {token!r}, which {TOKENIZER} lacks. Set trainer.data.end_token."
            )
        return Declared(found, origin)
    return None


def _declarations(tokenizer: Any, files: Mapping[str, str]) -> Iterator[tuple[Any, str]]:
    """The strongest first."""
    for key, names in (
        ("eos_token", (TOKENIZER_CONFIG, SPECIAL_TOKENS)),
        ("eos_token_id", (CONFIG, GENERATION_CONFIG)),
        ("sep_token", (TOKENIZER_CONFIG, SPECIAL_TOKENS)),
    ):
        for name in names:
            yield _settings(files, name).get(key), f"{key} in {name}"
    special = {token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special}
    if tokenizer.post_processor is not None and tokenizer.get_vocab_size():
        plain = tokenizer.encode([], is_pretokenized=True, add_special_tokens=False)
        plain.pad(1, pad_id=_ANY_TEXT)
        if (last := tokenizer.post_process(plain).ids[-1]) != _ANY_TEXT:
            yield last, f"what {TOKENIZER} puts after a text"
    if len(usual := [name for name in USUAL_NAMES if name in special]) > 1:
        raise ConfigError(
            f"trainer.data.tokenizer does not say whether {' or '.join(usual)} ends a document. "
            f"Set trainer.data.end_token, or put the model's {TOKENIZER_CONFIG} beside {TOKENIZER}."
        )
    if usual:
        yield usual[0], f"the one special token in {TOKENIZER} that is named as an end"


def _settings(files: Mapping[str, str], name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(files.get(name, "{}")))
    except (ValueError, TypeError, RecursionError) as error:
        raise ConfigError(
            f"trainer.data.tokenizer: {name} beside it is no JSON object ({error}). "
            "Get that file again, or set trainer.data.end_token."
        ) from None


def _id_of(tokenizer: Any, token: Any) -> int | None:
    if isinstance(token, str):
        return tokenizer.token_to_id(token)
    is_id = isinstance(token, int) and 0 <= token < 2**32 and tokenizer.id_to_token(token) is not None
    return token if is_id else None
