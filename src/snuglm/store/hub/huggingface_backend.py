"""A model repository on Hugging Face. fsspec would make a commit of each file; here a change is one."""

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

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors, get_token, utils

from snuglm.core.errors import UserError
from snuglm.core.files import rename
from snuglm.store.hub.backend import NOT_A_FILE, Backend
from snuglm.store.hub.manifest import blob_name

# A push is two commits, so this makes 24 an hour; users report limits from 128 up.
SECONDS_BETWEEN_PUSHES = 300.0
# Deleted files count against the quota until they are purged. Where purging fails, pushes are
# spaced so that a day of them fills at most half of a free account's 100 GB.
UNPURGED_BYTES_PER_SECOND = 50e9 / 86400
SECONDS_OF_SILENCE = 300.0
LOG_IN = "Set HF_TOKEN to a token with write access to this repository, or run `hf auth login`."


def _response(error: BaseException | None) -> Any:
    """The HTTP response behind an error, which the client often wraps in another."""
    while error is not None and getattr(error, "response", None) is None:
        error = error.__cause__
    return getattr(error, "response", None)


@contextlib.contextmanager
def _quiet_client() -> Iterator[HfApi]:
    """The client without progress bars or its log of retries, whose upload URLs carry signatures."""
    session = utils.get_session()
    if session.timeout.read is None:  # By default a dead connection is waited on for ever.
        session.timeout = SECONDS_OF_SILENCE
    with contextlib.ExitStack() as undo:
        for name in ("huggingface_hub.utils._http", "huggingface_hub.file_download"):
            logger, silencer = logging.getLogger(name), lambda record: False
            logger.addFilter(silencer)
            undo.callback(logger.removeFilter, silencer)
        if not utils.are_progress_bars_disabled() and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
            utils.disable_progress_bars()
            undo.callback(utils.enable_progress_bars)
        yield HfApi(library_name="snuglm")


class _Head(threading.local):
    """Each thread reads from, and commits on top of, the revision that it last listed."""

    sha: str | None = None


class HuggingFaceBackend(Backend):
    latency = 10.0

    def __init__(self, location: str) -> None:
        super().__init__(location)
        match = re.fullmatch(r"hf://([\w.-]+/[\w.-]+)/?", location, re.ASCII)
        self.repo = match[1] if match else ""
        try:
            utils.validate_repo_id(self.repo)
        except errors.HFValidationError:
            raise UserError(
                f"{self.location} does not name a Hugging Face model repository. "
                "Write hf://user/repo, and put the token in HF_TOKEN."
            ) from None
        self._purging_works = True
        self._head = _Head()

    def prepare(self) -> str | None:
        if not get_token():
            raise UserError(f"{self.location} needs a Hugging Face token. {LOG_IN}")
        with _quiet_client() as api:
            api.create_repo(self.repo, private=True, exist_ok=True)
            # The first half of a commit needs write access, and spends none of the commit allowance.
            api.preupload_lfs_files(self.repo, [CommitOperationAdd("probe.json", b"{}")])
            if api.repo_info(self.repo).private:
                return None
        return f"{self.location} is public, so anyone can read it. Its settings page can make it private."

    def sizes(self, folder: str) -> dict[str, int]:
        try:
            with _quiet_client() as api:
                self._head.sha = api.repo_info(self.repo).sha
                entries = list(api.list_repo_tree(self.repo, folder or None, revision=self._head.sha))
        except (errors.RepositoryNotFoundError, errors.RemoteEntryNotFoundError) as error:
            if error.response.status_code != 404:  # The 401 that hides a private repository proves nothing.
                raise
            return {}
        return {posixpath.basename(entry.path): getattr(entry, "size", NOT_A_FILE) for entry in entries}

    def read(self, path: str) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            target = Path(folder, "file")
            self.download(path, target)
            return target.read_bytes()

    def download(self, path: str, target: Path) -> None:
        # Not through the shared cache, which would keep a second copy.
        with _quiet_client() as api, tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            file = api.hf_hub_download(
                self.repo, path, revision=self._head.sha, local_dir=scratch, force_download=True
            )
            rename(file, target)

    def commit(self, put: Mapping[str, Path | bytes] = {}, delete: Collection[str] = ()) -> None:
        if not put and not delete:
            return
        deletions = [CommitOperationDelete(path, is_folder=False) for path in delete if path not in put]
        additions = [CommitOperationAdd(path, source) for path, source in put.items()]
        message = f"Add {list(put)[-1]}" if put else "Remove old files"
        with _quiet_client() as api:
            # Given several files the client starts a thread pool, which Python waits for at exit:
            # a process could not leave in the middle of an upload to keep its deadline.
            for addition in additions:
                api.preupload_lfs_files(self.repo, [addition])
            # A failed commit may have landed, so it is not repeated here: callers list again first.
            self._head.sha = api.create_commit(
                self.repo, [*deletions, *additions], commit_message=message, parent_commit=self._head.sha
            ).oid

    def free_space(self, folder: str) -> None:
        """Purge the contents of this folder's dropped snapshots from history, where they hold quota."""
        try:
            with _quiet_client() as api:
                stored = list(api.list_lfs_files(self.repo))
                ours = [file for file in stored if file.filename == f"{folder}/{blob_name(file.file_oid)}"]
                tree = api.list_repo_tree(self.repo, recursive=True)
                in_use = {lfs.sha256 for entry in tree if (lfs := getattr(entry, "lfs", None))}
                dropped = [file for file in ours if file.file_oid not in in_use]
                api.permanently_delete_lfs_files(self.repo, dropped, rewrite_history=False)
        except Exception:
            self._purging_works = False
            raise
        self._purging_works = True

    def min_interval(self, snapshot_bytes: int) -> float:
        for_quota = 0.0 if self._purging_works else snapshot_bytes / UNPURGED_BYTES_PER_SECOND
        return max(SECONDS_BETWEEN_PUSHES, for_quota)

    def remedy(self, error: BaseException) -> str | None:
        if isinstance(error, errors.OfflineModeIsEnabled):
            return "Unset HF_HUB_OFFLINE."
        if (response := _response(error)) is None:
            return super().remedy(error)
        # The service has no code for a full account: only its words tell one from a bad token or request.
        says_full = re.search(r"storage (limit|quota|space)", self.describe(error), re.IGNORECASE)
        if response.status_code in (402, 413) or (response.status_code in (400, 403) and says_full):
            return "Free some of the account's storage, or choose another location."
        return LOG_IN if response.status_code in (401, 403) else None

    def retry_after(self, error: BaseException) -> float:
        headers = getattr(_response(error), "headers", {})
        asked = re.fullmatch(r"(\d+)", headers.get("Retry-After", ""))
        asked = asked or re.search(r"\br=0;\s*t=(\d+)", headers.get("RateLimit", ""))
        return min(float(asked[1]), 3600.0) if asked else 0.0

    def describe(self, error: BaseException) -> str:
        if (response := _response(error)) is None:
            return super().describe(error.__cause__ or error)
        detail = getattr(error, "server_message", None) or response.reason_phrase
        return super().describe(OSError(f"HTTP {response.status_code}, {detail}"))
