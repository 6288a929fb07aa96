"""The files in which a Hugging Face folder keeps its tokenizer."""

import json
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from snuglm.core.errors import UserError
from snuglm.core.units import MIB, format_size

DEFINITION, SETTINGS, MODEL_CONFIG = "tokenizer.json", "tokenizer_config.json", "config.json"
SPECIAL_TOKENS, ADDED_TOKENS = "special_tokens_map.json", "added_tokens.json"
TEMPLATE, TEMPLATE_FOLDER, DEFAULT = "chat_template.jinja", "additional_chat_templates", "default"
# transformers builds a tokenizer from these where there is no tokenizer.json.
VOCABULARIES = (
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tiktoken.model", "tekken.json"),
    *("vocab.json", "merges.txt", "vocab.txt"),
)
MOST_DEFINITION_BYTES, MOST_SETTINGS_BYTES = 512 * MIB, 64 * MIB
AGAIN = "Copy or download it again."


def deciding_files(names: Iterable[str]) -> list[str]:
    """Those of a folder's files that settle which ids a text gets."""
    names = sorted(names)
    vocabularies = (DEFINITION, "tokenizer.*.json") if DEFINITION in names else VOCABULARIES
    patterns = (*vocabularies, SETTINGS, SPECIAL_TOKENS, ADDED_TOKENS)
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def has_vocabulary(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (DEFINITION, *VOCABULARIES))


def read_text(path: Path) -> str:
    most = MOST_DEFINITION_BYTES if path.name == DEFINITION else MOST_SETTINGS_BYTES
    try:
        if path.stat().st_size > most:
            raise ValueError(f"it is over {format_size(most)}, which is the limit")
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} ({error}). {AGAIN}") from error


def read_settings(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(read_text(path))) if path.is_file() else {}
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{path} is not a JSON object ({error}). {AGAIN}") from error


def read_templates(folder: Path, settings: Mapping[str, Any]) -> dict[str, str]:
    """By name. As in transformers, any template file sets aside all the templates in the settings."""
    paths = {DEFAULT: folder / TEMPLATE}
    paths |= {path.stem: path for path in sorted((folder / TEMPLATE_FOLDER).glob("*.jinja"))}
    if found := {name: read_text(path) for name, path in paths.items() if path.is_file()}:
        return found
    given = settings.get("chat_template") or {}
    if isinstance(given, str):
        return {DEFAULT: given}
    if isinstance(given, list) and all(isinstance(item, dict) for item in given):
        given = {item.get("name"): item.get("template") for item in given}
    if not isinstance(given, dict) or not all(isinstance(text, str) for text in (*given, *given.values())):
        raise UserError(
            f"chat_template in {folder / SETTINGS} must be a text, or a list of objects that each have "
            "a name and a template."
        )
    return given
