"""What comes with a model besides weights and tokenizer, and passes to all that is made from it.

A run keeps it beside its tokenizer, in the files of a Hugging Face folder, so it outlives the base.
"""

import json
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from snuglm.core.errors import UserError
from snuglm.core.files import write_text, written_aside
from snuglm.data.tokenizer.files import AGAIN, MODEL_CONFIG, read_settings

CARD, GENERATION_CONFIG = "README.md", "generation_config.json"
LICENCE_FILES = ("LICEN[CS]E*", "*[-_]LICEN[CS]E*", "COPYING*", "NOTICE*", "USE_POLICY*")
LICENCE_FIELDS = ("license", "license_name", "license_link")
SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# An export has its own.
NOT_INHERITED = ("bos_token_id", "eos_token_id", "pad_token_id", "transformers_version", "_from_model_config")


def is_licence(name: str) -> bool:
    matches = any(fnmatchcase(name.upper(), pattern) for pattern in LICENCE_FILES)
    return matches and "/" not in name and not name.startswith(".") and not name.endswith(".py")


@dataclass(frozen=True)
class Inherited:
    generation: dict[str, Any] = field(default_factory=dict)
    licence_fields: dict[str, Any] = field(default_factory=dict)  # Of the model card.
    licence_files: dict[str, bytes] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> "Inherited":
        if (folder / GENERATION_CONFIG).is_file():
            generation = read_settings(folder / GENERATION_CONFIG)
        else:  # Older models keep these in their config.
            config = read_settings(folder / MODEL_CONFIG)
            generation = {name: config[name] for name in SAMPLING if config.get(name) is not None}
        try:
            paths = [path for path in sorted(folder.iterdir()) if is_licence(path.name) and path.is_file()]
            files = {path.name: path.read_bytes() for path in paths}
            card = (folder / CARD).read_bytes() if (folder / CARD).is_file() else b""
        except OSError as error:
            raise UserError(f"Cannot read {error.filename} ({error.strerror}). {AGAIN}") from error
        kept = {name: value for name, value in generation.items() if name not in NOT_INHERITED}
        return cls(kept, _licence_fields(card.decode("utf-8-sig", errors="replace")), files)

    def save(self, folder: Path) -> None:
        self.save_licences(folder)
        if self.generation:
            write_text(folder / GENERATION_CONFIG, json.dumps(self.generation, indent=1) + "\n")
        if self.licence_fields:
            write_text(folder / CARD, front_matter(self.licence_fields) + "\n")

    def save_licences(self, folder: Path) -> None:
        for name, content in self.licence_files.items():
            with written_aside(folder / name) as partial:
                partial.write_bytes(content)

    def greedy(self) -> "Inherited":
        kept = {name: value for name, value in self.generation.items() if name not in SAMPLING}
        return replace(self, generation=kept | {"do_sample": False})

    @property
    def sampling(self) -> dict[str, float]:
        """The numbers among the sampling defaults, for programs that have no `do_sample`."""
        given = {name: self.generation.get(name) for name in SAMPLING}
        numbers: dict[str, Any] = {
            name: value for name, value in given.items() if type(value) in (int, float)
        }
        if "top_k" in numbers:
            numbers["top_k"] = int(numbers["top_k"])
        if given["do_sample"] is False:
            numbers["temperature"] = 0
        return numbers


def front_matter(fields: dict[str, Any]) -> str:
    return "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in fields.items()), "---"])


def _licence_fields(card: str) -> dict[str, Any]:
    lines = [line.rstrip() for line in card.lstrip().splitlines()]
    if lines[:1] != ["---"] or "---" not in lines[1:]:
        return {}
    import yaml

    header = lines[1 : lines.index("---", 1)]
    # A slip elsewhere in a header that was typed by hand should not cost the licence.
    for part in (header, [line for line in header if line.startswith(LICENCE_FIELDS)]):
        try:
            fields = yaml.load("\n".join(part), yaml.BaseLoader)  # Makes only texts, lists and mappings.
        except (yaml.YAMLError, RecursionError):
            continue
        if isinstance(fields, dict):
            return {name: fields[name] for name in LICENCE_FIELDS if _is_flat(fields.get(name))}
    return {}


def _is_flat(value: Any) -> bool:
    """Lists of YAML's aliases of lists can stand for gigabytes."""
    return bool(value) and all(
        isinstance(each, str) for each in (value if isinstance(value, list) else [value])
    )
