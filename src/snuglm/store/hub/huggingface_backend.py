"""A model repository on Hugging Face. Each change is one commit, so it lands whole or not at all."""

import contextlib
import logging
import os
import posixpath
import re
import tempfile
import threading
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from snuglm.config.errors import UserError
from snuglm.config.files import partial_path, remove, rename
from snuglm.store.hub.backend import FOLDER, Backend
from snuglm.store.hub.manifest import blob_name

# A push is two commits, so this makes 24 an hour; users report limits from 128 up.
SECONDS_BETWEEN_PUSHES = 300.0
# Deleted files count against the quota until they are purged. Where purging fails, pushes are
# spaced so that a day of them fills at most half of a free account's 100 GB.
UNPURGED_BYTES_PER_SECOND = 50e9 / 86400
SECONDS_OF_SILENCE = 300.0

_REPOSITORY = re.compile(r"hf://(\w[\w.-]*/\w[\w.-]*)/?", re.ASCII)
_LOG_IN = "Set HF_TOKEN to a token with write access to this repository, or run `hf auth login`."


def _response(error: BaseException | None) -> Any:
    """The HTTP response behind an error, which the client often wraps in another."""
    while error is not None and getattr(error, "response", None) is None:
        error = error.__cause__
    return getattr(error, "response", None)


class HuggingFaceBackend(Backend):
    latency = 10.0

    def __init__(self, location: str) -> None:
        super().__init__(location)
        match = _REPOSITORY.fullmatch(location)
        if not match or re.search(r"--|\.\.|[.-](/|$)|\.git$|[^/]{97}", match[1]):
            raise UserError(
                f"{self.location} does not name a Hugging Face model repository. "
                "Write hf://user/repo, and put the token in HF_TOKEN."
            )
        self.repository = match[1]
        self._purging_works = True
        # Each thread reads from, and commits on top of, the revision that it last listed.
        self._seen = threading.local()

    @contextlib.contextmanager
    def _api(self) -> Iterator[Any]:
        from huggingface_hub import HfApi, get_session, utils

        session = get_session()
        if session.timeout.read is None:  # By default a dead connection is waited on for ever.
            session.timeout = SECONDS_OF_SILENCE

        def drop(record: logging.LogRecord) -> bool:
            return False

        # The client logs every retry with its URL, and upload URLs carry signatures.
        loggers = [logging.getLogger(f"huggingface_hub.{name}") for name in ("utils._http", "file_download")]
        for logger in loggers:
            logger.addFilter(drop)
        had_bars = not utils.are_progress_bars_disabled() and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ
        if had_bars:
            utils.disable_progress_bars()
        try:
            yield HfApi(library_name="snuglm")
        finally:
            if had_bars:
                utils.enable_progress_bars()
            for logger in loggers:
                logger.removeFilter(drop)

    @property
    def _head(self) -> str | None:
        return getattr(self._seen, "head", None)

    def prepare(self) -> str | None:
        from huggingface_hub import CommitOperationAdd, get_token

        if not get_token():
            raise UserError(f"{self.location} needs a Hugging Face token. {_LOG_IN}")
        with self._api() as api:
            api.create_repo(self.repository, private=True, exist_ok=True)
            # The first half of a commit needs write access, and spends none of the commit allowance.
            api.preupload_lfs_files(self.repository, [CommitOperationAdd("probe.json", b"{}")])
            if api.repo_info(self.repository).private:
                return None
        return f"{self.location} is public, so anyone can read it. Its settings page can make it private."

    def sizes(self, folder: str) -> dict[str, int]:
        with self._api() as api:
            try:
                self._seen.head = api.repo_info(self.repository).sha
                entries = list(api.list_repo_tree(self.repository, folder or None, revision=self._head))
            except Exception as error:
                # A proxy's bare 404, or the 401 that hides a private repository, proves nothing.
                response = _response(error)
                code = (
                    response is not None
                    and response.status_code == 404
                    and response.headers.get("X-Error-Code")
                )
                if code in ("RepoNotFound", "EntryNotFound"):
                    return {}
                raise
        return {posixpath.basename(entry.path): getattr(entry, "size", FOLDER) for entry in entries}

    def read(self, path: str) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            target = Path(folder, "file")
            self.download(path, target)
            return target.read_bytes()

    def download(self, path: str, target: Path) -> None:
        scratch = partial_path(target)  # Not the shared cache, which would keep a second copy.
        try:
            with self._api() as api:
                file = api.hf_hub_download(
                    self.repository, path, revision=self._head, local_dir=scratch, force_download=True
                )
            rename(file, target)
        finally:
            remove(scratch)

    def change(self, put: Mapping[str, Path | bytes], delete: Collection[str] = ()) -> None:
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        if not put and not delete:
            return
        deletions = [CommitOperationDelete(path, is_folder=False) for path in delete if path not in put]
        additions = [CommitOperationAdd(path, source) for path, source in put.items()]
        message = f"Add {list(put)[-1]}" if put else "Remove old files"
        with self._api() as api:
            # Given several files the client starts a thread pool, which Python waits for at exit:
            # a process could not leave in the middle of an upload to keep its deadline.
            for addition in additions:
                api.preupload_lfs_files(self.repository, [addition])
            # A failed commit may have landed, so it is not repeated here: callers list again first.
            self._seen.head = api.create_commit(
                self.repository, [*deletions, *additions], commit_message=message, parent_commit=self._head
            ).oid

    def tidy(self, folder: str) -> None:
        """Purge the contents of this folder's dropped snapshots from history, where they hold quota."""
        try:
            with self._api() as api:
                stored = list(api.list_lfs_files(self.repository))
                tree = api.list_repo_tree(self.repository, recursive=True)
                in_use = {entry.lfs.sha256 for entry in tree if getattr(entry, "lfs", None)}
                dropped = [
                    file
                    for file in stored
                    if file.filename == f"{folder}/{blob_name(file.file_oid)}" and file.file_oid not in in_use
                ]
                api.permanently_delete_lfs_files(self.repository, dropped, rewrite_history=False)
        except Exception:
            self._purging_works = False
            raise
        self._purging_works = True

    def min_interval(self, snapshot_bytes: int) -> float:
        for_quota = 0.0 if self._purging_works else snapshot_bytes / UNPURGED_BYTES_PER_SECOND
        return max(SECONDS_BETWEEN_PUSHES, for_quota)

    def remedy(self, error: BaseException) -> str | None:
        if type(error).__name__ == "OfflineModeIsEnabled":
            return "Unset HF_HUB_OFFLINE."
        response = _response(error)
        if response is None:
            return super().remedy(error)
        says_full = re.search(r"storage (limit|quota|space)", self.describe(error), re.IGNORECASE)
        if response.status_code in (402, 413) or (response.status_code in (400, 403) and says_full):
            return "Free some of the account's storage, or choose another location."
        return _LOG_IN if response.status_code in (401, 403) else None

    def wait_asked(self, error: BaseException) -> float:
        headers = getattr(_response(error), "headers", {})
        asked = re.fullmatch(r"(\d+)", headers.get("Retry-After", ""))
        asked = asked or re.search(r"\br=0;\s*t=(\d+)", headers.get("RateLimit", ""))
        return min(float(asked[1]), 3600.0) if asked else 0.0

    def describe(self, error: BaseException) -> str:
        response = _response(error)
        if response is None:
            return super().describe(error.__cause__ or error)
        detail = getattr(error, "server_message", None) or response.reason_phrase
        return super().describe(OSError(f"HTTP {response.status_code}, {detail}"))
