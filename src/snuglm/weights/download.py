"""Fetching a model from the Hugging Face Hub: its settings, tokenizer, licence and safetensors."""

import errno
import os
import re
from pathlib import Path

from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

from snuglm.core.checksums import remembered_sha256
from snuglm.core.errors import UserError
from snuglm.core.events import Notice, Reporter, silent
from snuglm.data.tokenizer.files import DEFINITION, SETTINGS
from snuglm.weights.companions import fetch_companions
from snuglm.weights.hf_config import read_spec
from snuglm.weights.hf_folder import CONFIG, INDEX, WEIGHTS, read_json, shard_names
from snuglm.weights.stored import MARKER


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


class _Repository:
    """Every file comes from one commit. A cached one is kept, so that a base never changes under a run."""

    def __init__(self, name: str, first: str, report: Reporter, alternatives: tuple[str, ...] = ()) -> None:
        self.name, self.report = name, report
        self.commit: str | None = None
        files = (first, *alternatives)
        cached = [file for file in files if isinstance(try_to_load_from_cache(name, file), str)]
        path = next(filter(None, map(self.fetch, cached or files)), None)
        if path is None:
            raise UserError(
                f"{name} is not a folder here, and the Hugging Face Hub has no {first} for it. "
                "Check the name, and that it is a transformers model."
            )
        self.folder, self.commit = path.parent, path.parent.name

    def fetch(self, file: str, again: bool = False) -> Path | None:
        cached = None if again else try_to_load_from_cache(self.name, file, revision=self.commit)
        if cached is not None:
            # Anything but a path records that the commit has no such file.
            return Path(cached) if isinstance(cached, str) else None
        if file == WEIGHTS:
            self.report(Notice(f"Downloading the weights of {self.name}."))
        try:
            return Path(hf_hub_download(self.name, file, revision=self.commit, force_download=again))
        except errors.LocalEntryNotFoundError as error:
            # A mirror's plain 404 lacks the header by which the client knows a missing file.
            if _status(error.__cause__) == 404:
                return None
            raise self._unreachable(error.__cause__ or error) from error
        except errors.EntryNotFoundError:
            return None
        except errors.GatedRepoError as error:
            raise UserError(
                f"{self.name} is a gated model. Accept its terms on its Hugging Face page, "
                "then run `hf auth login` or set HF_TOKEN."
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise UserError(
                f"{self.name} is not a folder here, and the Hugging Face Hub has no such model. "
                "Check the spelling; for a private model, run `hf auth login` or set HF_TOKEN."
            ) from error
        except Exception as error:  # The client lets its HTTP library's own errors through.
            raise self._unreachable(error) from error

    def _unreachable(self, cause: BaseException) -> UserError:
        # The client's Rust part gives only a text.
        if any(os.strerror(number) in str(cause) for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)):
            return UserError(
                f"The disk has no room for {self.name} in {constants.HF_HUB_CACHE}. "
                "Free some space, or set HF_HOME to another disk, then run the same command again."
            )
        if status := _status(cause):
            why = f"the Hugging Face Hub answered {status}"
        elif isinstance(cause, errors.OfflineModeIsEnabled):
            why = "HF_HUB_OFFLINE is set"
        else:
            why = getattr(cause, "strerror", None) or f"no connection to the Hub ({type(cause).__name__})"
        return UserError(
            f"{self.name} is not a folder here and could not be downloaded: {why}. "
            "Check the name and the network, or give a folder that holds the model."
        )


def download_tokenizer(name: str, report: Reporter) -> Path:
    repository = _Repository(name, DEFINITION, report, alternatives=(SETTINGS, CONFIG))
    fetch_companions(name, repository.folder, repository.fetch)
    return repository.folder


def download_config(name: str, report: Reporter) -> Path:
    return _Repository(name, CONFIG, report).folder


def _is_damaged(path: Path) -> bool:
    """The download cache names each large file by its SHA-256."""
    name = path.resolve().name
    return bool(re.fullmatch(r"[0-9a-f]{64}", name)) and remembered_sha256(path) != name


def download_model(name: str, report: Reporter) -> Path:
    repository = _Repository(name, CONFIG, report)
    folder = repository.folder
    # An unsupported model is refused before its weights are fetched.
    read_spec(read_json(folder / CONFIG), f"{name}/{CONFIG}", silent)
    fetch_companions(name, folder, repository.fetch)
    # The weights come last, so a model that has them needs no network.
    if not (folder / WEIGHTS).exists() and not (folder / INDEX).exists():
        repository.fetch(MARKER)
        if not repository.fetch(WEIGHTS) and not repository.fetch(INDEX):
            raise UserError(
                f"{name} has no safetensors weights, and snuglm never loads pickled ones, which can run "
                "code. If you trust the model, load it in transformers and call save_pretrained."
            )
    for shard in [WEIGHTS] if (folder / WEIGHTS).exists() else shard_names(folder):
        if (path := repository.fetch(shard)) and _is_damaged(path):
            report(Notice(f"{path} does not match its checksum, so it is downloaded again.", warning=True))
            repository.fetch(shard, again=True)
    return folder
