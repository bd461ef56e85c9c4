"""Reading a store's URL as people write it."""

import re


def split_url(url: str) -> tuple[str, str]:
    """The scheme in lower case, and what follows "://". The scheme is "" if there is none."""
    match = re.fullmatch(r"([A-Za-z][A-Za-z0-9+]*)://(.*)", url.strip(), re.DOTALL)
    return (match[1].lower(), match[2]) if match else ("", url.strip())
