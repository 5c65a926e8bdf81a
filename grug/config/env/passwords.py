"""Finds the passwords in URLs, which reach the workers as they are and are masked wherever text is shown or stored."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from grug.config.env.secrets import MASK

T = TypeVar("T")

_LOGIN = re.compile(
    r"""
    (?P<user>
        (?P<scheme>://) [^\s/:"\[]{0,256}
        # Without a scheme, as curl takes a proxy.
        | (?<![\w.%+:/@-]) (?!mailto:) [A-Za-z][\w.%+-]{0,63}
    ) :
    # A reference to a variable, or a placeholder, only stands for a password.
    (?! (?: \$[A-Z_][A-Z0-9_]* | \$?\{[\w.]+\} ) @ )
    (?P<password>
        (?(scheme)
            # Digits before a delimiter are a port. People leave a password's @ and / unescaped, so both count.
            (?! \d*/ | \d+[?\#,] ) (?: [^\s/"]{1,4096} | [A-Za-z0-9+/=]{16,4096} )
            | [^\s/",]{1,128}
        )
    )
    # An image's `name:tag@sha256:digest` is no login.
    @ (?! sha256: ) (?P<host> (?(scheme) [\w.:\[\]-]* | [\w.-]+ (?: :\d{1,5} | \.[a-z]{2,} ) \b ) )
    """,
    re.VERBOSE,
)


def mask_passwords(data: T) -> T:
    """A text, or JSON data, with the password of each URL in it masked."""
    return replace_passwords(data, lambda login, password: MASK)


def replace_passwords(data: Any, replacement: Callable[[str, str], str]) -> Any:
    """`replacement` is given each URL's `user@host` and its password, in order, and returns what stands for that."""

    def replace(match: re.Match[str]) -> str:
        login = f"{match['user'].removeprefix('://')}@{match['host']}"
        return f"{match['user']}:{replacement(login, match['password'])}@{match['host']}"

    def walk(value: Any) -> Any:
        if isinstance(value, str):
            return _LOGIN.sub(replace, value) if "@" in value else value
        if isinstance(value, Mapping):
            return {name: walk(child) for name, child in value.items()}
        return [walk(child) for child in value] if isinstance(value, list | tuple) else value

    return walk(data)


def find_passwords(data: Any) -> list[tuple[str, str]]:
    """The `user@host` and the password, which may be the mask, of each URL in a text or in JSON data."""
    found = []

    def note(login: str, password: str) -> str:
        found.append((login, password))
        return password

    replace_passwords(data, note)
    return found


def restore_passwords(data: T, texts: Iterable[str]) -> T:
    """Fills in each masked password from the first of `texts` that has a URL with the same user and host."""
    known = {login: password for login, password in reversed(find_passwords(list(texts))) if password != MASK}
    return replace_passwords(data, lambda login, password: known.get(login, MASK) if password == MASK else password)
