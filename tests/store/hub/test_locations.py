"""Locations that are refused, and what may be printed of the others."""

import traceback

import pytest
from hub_servers import (
    WRITE_TOKEN,
)

from snuglm.core.errors import UserError
from snuglm.store.hub import Hub
from snuglm.store.hub.redaction import printable, redact


@pytest.mark.parametrize(
    ("location", "remedy"),
    [
        ("", "Give a folder"),
        ("s3://", "Give a folder"),
        ("s3:/bucket/run", "two slashes"),
        ("hf:user:hunter22@user/repo", "two slashes"),
        ("hf://model", "hf://user/repo"),
        ("hf://datasets/user/repo", "hf://user/repo"),
        ("hf://user:hunter22@user/repo", "HF_TOKEN"),
        ("s3://key:hunter22/x@bucket/run", "AWS_ACCESS_KEY_ID"),
        ("nonsense://user:hunter22@place/run", "Give a folder"),
        ("https://127.0.0.1/run?token=hunter22", "web address"),
    ],
)
def test_unusable_locations_are_refused_without_their_secrets(location, remedy):
    with pytest.raises(UserError, match=remedy) as caught:
        Hub(location)
    assert "hunter22" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("location", "shown"),
    [
        ("sftp://me:hunter22@host:22/run", "sftp://host:22/run"),
        ("ftp://me:hunter22@/x@host/run", "ftp://host/run"),
        ("webdav://hunter22@host/run", "webdav://host/run"),
        ("az://box/run?sig=hunter22&v=1", "az://box/run"),
        ("s3://bucket/me@work", "s3://bucket/me@work"),
        ("/mnt/me@work/what?", "/mnt/me@work/what?"),
    ],
)
def test_locations_and_messages_are_safe_to_print(location, shown, monkeypatch):
    monkeypatch.setenv("SOME_SECRET_KEY", "swordfish")
    assert printable(location) == shown
    text = redact(f"{location} refused swordfish, {WRITE_TOKEN} and http://x/y?Signature=abc", location)
    assert "refused" in text
    assert not any(secret in text for secret in ("hunter22", "swordfish", WRITE_TOKEN, "abc"))
