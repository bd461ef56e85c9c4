"""Reading a store's URL as people write it."""

import re
from collections.abc import Collection
from difflib import get_close_matches
from urllib.parse import unquote

from ..errors import SettingError

ENCODE_PASSWORD = "In a password, write & as %26, and percent-encode any of / ? # @ [ ] % = too."


def split_url(url: str) -> tuple[str, str]:
    """The scheme in lower case, and what follows "://". The scheme is "" if there is none."""
    match = re.fullmatch(r"([A-Za-z][\w+.-]*)://(.*)", url.strip(), re.DOTALL | re.ASCII)
    return (match[1].lower(), match[2]) if match else ("", url.strip())


def parameters(rest: str) -> list[tuple[str, bool]]:
    """Each "name=value" of the query, and whether it is safe to quote.

    It is not if it may be the rest of a password that has an unescaped & or ? in it.
    """
    query = rest.partition("?")[2]
    found, safe = [], "@" not in query
    for parameter in filter(None, query.split("&")):
        found.append((parameter, safe))
        safe = safe and not re.search("pass|pwd|secret", name_of(parameter), re.IGNORECASE)
    return found


def name_of(parameter: str) -> str:
    return unquote(parameter.partition("=")[0])


def unknown_parameter(scheme: str, parameter: str, safe: bool, accepted: Collection[str]) -> SettingError:
    """The error for one of `parameters` that the store does not take."""
    choices = f"It takes {', '.join(accepted) or 'none'}."
    if not safe:
        return SettingError(f"store: the {scheme}:// URL has a bad option. {ENCODE_PASSWORD} {choices}")
    # Only as far as it looks like a name: in "password:abc" the = is missing.
    name = re.split(r"[^\w.-]", name_of(parameter))[0]
    guess = "".join(f"Did you mean {match}? " for match in get_close_matches(name.lower(), accepted, 1, 0.75))
    return SettingError(f"store: the {scheme}:// URL has a bad option: {name!r} is unknown. {guess}{choices}")


def refuse_unknown_parameters(scheme: str, rest: str, accepted: Collection[str]) -> None:
    for parameter, safe in parameters(rest):
        if name_of(parameter) not in accepted:
            raise unknown_parameter(scheme, parameter, safe, accepted)
