"""The proxy for a URL, by the rules of Python's standard library, from a given environment."""

import urllib.request
from collections.abc import Mapping
from urllib.parse import urlsplit


def proxies_for(url: str, env: Mapping[str, str]) -> dict[str, str]:
    """The proxy for each scheme, or none if `no_proxy` names the URL's host."""
    named = {
        scheme: env.get(f"{scheme}_proxy", env.get(f"{scheme.upper()}_PROXY", "")) for scheme in ("http", "https", "no")
    }
    # The function is missing from the type stubs.
    if urllib.request.proxy_bypass_environment(urlsplit(url).netloc, named):  # type: ignore[attr-defined]
        return {}
    return {scheme: named[scheme] for scheme in ("http", "https") if named[scheme]}
