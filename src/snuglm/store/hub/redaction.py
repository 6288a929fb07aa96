"""Keeps credentials out of everything that is printed."""

import os
import re
from urllib.parse import unquote

_SECRET_NAME = re.compile(r"TOKEN(?!IZ)|SECRET|PASSWORD|_KEY|CONNECTION_STRING", re.IGNORECASE)
# A password may itself hold "/" or "@", so with a colon everything up to the last "@" goes.
_LOGIN = re.compile(r"(?<=://)([^/:]*:.*|[^/]*)@", re.DOTALL)
_IN_TEXT = re.compile(r"(?<=://)[^\s/]+(?=@)|(?<=\S\?)[^\s'\"]*=[^\s'\"]*|hf_\w{16,}|(?<=Bearer )\S+")


def printable(location: str) -> str:
    """A location without its login and query string."""
    if "://" not in location:
        return location
    return _LOGIN.sub("", location).partition("?")[0]


def redact(text: str, location: str) -> str:
    """A library's message without the location's credentials, the environment's, or signed URLs."""
    secrets = {value for name, value in os.environ.items() if _SECRET_NAME.search(name) and len(value) >= 8}
    if login := _LOGIN.search(location):
        secrets |= {login[1], login[1].split(":", 1)[-1]}
    if "://" in location:
        values = (pair.partition("=")[2] for pair in location.partition("?")[2].split("&"))
        secrets |= {value for value in values if len(value) >= 8}
    for secret in sorted((secrets | set(map(unquote, secrets))) - {""}, key=len, reverse=True):
        text = text.replace(secret, "***")
    return _IN_TEXT.sub("***", text)
