"""Recognizes the variables that hold secrets, whose values go to the workers and are never shown or stored."""

import re

MASK = "<secret>"

_WORDS = frozenset(
    {"TOKEN", "SECRET", "SECRETS", "PASSWORD", "PASSWD", "PASS", "PASSPHRASE", "KEY", "APIKEY", "ACCESSKEY"}
    | {"SECRETKEY", "AUTHTOKEN", "PGPASSWORD", "CREDENTIAL", "CREDENTIALS", "AUTH", "AUTHORIZATION", "PAT"}
    | {"DSN", "WEBHOOK", "COOKIE"}
)
# These say where a secret is or how it is used, and are not the secret.
_HARMLESS_ENDINGS = frozenset({"FILE", "PATH", "DIR", "MODE", "SOCK", "LIMIT", "COUNT"})


def looks_secret(name: str) -> bool:
    """Matches whole words, so HF_TOKEN is a secret, and TOKENIZERS_PARALLELISM and MAX_TOKENS are not."""
    words = re.findall(r"[A-Z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).upper())
    return not _WORDS.isdisjoint(words) and words[-1] not in _HARMLESS_ENDINGS
