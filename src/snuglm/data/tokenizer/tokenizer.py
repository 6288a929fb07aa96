"""A Hugging Face tokenizer, ours or anyone's, behind the few calls that training needs."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import msgspec
import tokenizers

from snuglm.core.errors import UserError
from snuglm.core.files import write_text
from snuglm.data.tokenizer import files
from snuglm.data.tokenizer.conversion import convert
from snuglm.data.tokenizer.converter import KEPT_SETTINGS

END_OF_TEXT, TURN_START, TURN_END = RESERVED = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")
# Without the class name, AutoTokenizer picks one by the model's type and splits text its own way.
_OWN_SETTINGS = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "model_input_names": ["input_ids", "attention_mask"],
}
_KEPT_SETTINGS = (*KEPT_SETTINGS, "additional_special_tokens")

# Byte-level vocabularies spell each byte as a visible character, as GPT-2 did.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
CHAR_OF_BYTE = {byte: chr(byte) for byte in _VISIBLE} | {byte: chr(256 + n) for n, byte in enumerate(_HIDDEN)}
_BYTE_OF_CHAR = {char: byte for byte, char in CHAR_OF_BYTE.items()}


class Tokenizer:
    """`definition` is the text of tokenizer.json; `roles` maps names such as `eos_token` to token text.

    `chat_templates` holds every template by name, and `chat_template` is the one named `default`.
    `settings` are further entries of tokenizer_config.json, kept for exports.
    """

    def __init__(
        self,
        definition: str,
        roles: Mapping[str, str],
        chat_template: str | None = None,
        chat_templates: Mapping[str, str] | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.definition = definition
        self.chat_templates = dict(chat_templates or {})
        if chat_template is not None:
            self.chat_templates[files.DEFAULT] = chat_template
        self.chat_template = self.chat_templates.get(files.DEFAULT)
        self.settings = {"clean_up_tokenization_spaces": False, **(settings or {})}
        self._converted_from: Path | None = None
        self.backend = _shared(definition)
        self.roles = {
            role: text for role, text in roles.items() if self.backend.token_to_id(text) is not None
        }
        self.bos_token: str | None = self.roles.get("bos_token")
        self.eos_token: str | None = self.roles.get("eos_token")
        self._added = self.backend.get_added_tokens_decoder()
        specials = [token.content for _, token in sorted(self._added.items()) if token.special]
        self.special_ids: dict[str, int] = {
            text: token
            for text in [*specials, *self.roles.values()]
            if (token := self.backend.token_to_id(text)) is not None
        }

    @classmethod
    def load(cls, folder: Path | str) -> "Tokenizer":
        """What `save` wrote is read as it stands, and any other folder as transformers reads it."""
        folder = Path(folder)
        if not files.has_vocabulary(folder):
            raise UserError(
                f"{folder} has no tokenizer.json, tokenizer.model, tekken.json or vocab.json. "
                "Give a folder that holds a Hugging Face tokenizer."
            )
        config = files.read_settings(folder / files.SETTINGS)
        if _is_own(folder, config):
            own = cls._read(folder)
            # transformers adds a token that somebody has since named in the settings.
            named = [*_roles_in(config).values(), *(config.get("additional_special_tokens") or ())]
            if all(str(text) in own.special_ids for text in named):
                return own
        templates, converted = files.read_templates(folder, config), convert(folder)
        rows = files.read_settings(folder / files.MODEL_CONFIG).get("vocab_size")
        definition = _special_from(rows, converted.definition)
        tokenizer = cls(definition, converted.roles, None, templates, converted.settings)._with_end(folder)
        tokenizer._converted_from = folder
        return tokenizer

    @classmethod
    def _read(cls, folder: Path) -> "Tokenizer":
        path, config = folder / files.DEFINITION, files.read_settings(folder / files.SETTINGS)
        roles = _roles_in(files.read_settings(folder / files.SPECIAL_TOKENS)) | _roles_in(config)
        definition, templates = files.read_text(path), files.read_templates(folder, config)
        settings = {name: config[name] for name in _KEPT_SETTINGS if name in config}
        try:
            tokenizer = cls(definition, roles, None, templates, settings)
        except Exception as error:  # The tokenizers library raises nothing narrower.
            raise UserError(f"{path} is not a usable tokenizer ({error}). {files.AGAIN}") from error
        return tokenizer._with_end(folder)

    def _with_end(self, folder: Path) -> "Tokenizer":
        if self.eos_token is not None:
            return self
        for text in (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>"):
            if text in self.special_ids:
                roles = self.roles | {"eos_token": text}
                return Tokenizer(self.definition, roles, None, self.chat_templates, self.settings)
        raise UserError(
            f"The tokenizer in {folder} has no end token. Set eos_token in tokenizer_config.json."
        )

    @cached_property
    def as_written(self) -> "Tokenizer":
        """By its tokenizer.json alone, which is how snuglm 0.1 read it for the data and runs that it made."""
        try:
            return self._read(self._converted_from) if self._converted_from else self
        except UserError:
            return self

    def save(self, folder: Path | str) -> None:
        folder = Path(folder)
        # For some model types transformers overrules the class, and that class fills in roles left unsaid.
        config: dict[str, Any] = _OWN_SETTINGS | self.settings | dict.fromkeys(_ROLES) | self.roles
        write_text(folder / files.DEFINITION, self.definition)
        if self.chat_templates.keys() - {files.DEFAULT}:
            # No template file, since it would hide this list.
            named = self.chat_templates.items()
            config["chat_template"] = [{"name": name, "template": text} for name, text in named]
        elif self.chat_template is not None:
            config["chat_template"] = self.chat_template
            write_text(folder / files.TEMPLATE, self.chat_template)
        write_text(folder / files.SETTINGS, json.dumps(config, indent=1) + "\n")

    def with_chat_template(self, template: str | None) -> "Tokenizer":
        others = {name: text for name, text in self.chat_templates.items() if name != files.DEFAULT}
        return Tokenizer(self.definition, self.roles, template, others, self.settings)

    def encode(self, text: str) -> list[int]:
        """Text that spells a special token stays text, and no start token is added."""
        return self._literal.encode(text, add_special_tokens=False).ids

    def encode_once(self, text: str) -> list[int]:
        """As `encode`, which builds a second tokenizer, but without that if no special token turns up."""
        ids = self.backend.encode(text, add_special_tokens=False).ids
        return ids if set(self.special_ids.values()).isdisjoint(ids) else self.encode(text)

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """As `encode`, with the range of characters that each token stands for."""
        encoded = self._literal.encode(text, add_special_tokens=False)
        return encoded.ids, encoded.offsets

    def encode_many(self, texts: Sequence[str]) -> list[list[int]]:
        return [item.ids for item in self._literal.encode_batch_fast(list(texts), add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        """The text of some tokens, leaving out the special ones."""
        return self.backend.decode([int(token) for token in ids], skip_special_tokens=True)

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to the text, which may be part of a character. Special tokens add nothing."""
        text = self.backend.id_to_token(token) if 0 <= token < 2**32 else None
        if text is None or text in self.special_ids:
            return b""
        if token in self._added and not (self._byte_level and self.backend.model.token_to_id(text) == token):
            return text.encode()
        if self._byte_level:
            known = all(char in _BYTE_OF_CHAR for char in text)
            return bytes(map(_BYTE_OF_CHAR.__getitem__, text)) if known else text.encode()
        if re.fullmatch(r"<0x[0-9A-F]{2}>", text):  # SentencePiece's spelling of one byte.
            return bytes.fromhex(text[3:5])
        return text.replace("▁", " ").encode()

    @cached_property
    def vocab_size(self) -> int:
        return _size(self.backend)

    @property
    def eos_id(self) -> int:
        return self.special_ids[self.roles["eos_token"]]

    @property
    def start_id(self) -> int:
        """The token that precedes each document."""
        return self.eos_id if self.bos_token is None else self.special_ids[self.bos_token]

    @cached_property
    def spec(self) -> dict[str, Any]:
        """tokenizer.json as the installed library writes it, whichever version wrote the file."""
        return json.loads(self.backend.to_str())

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers that give text the same ids. The chat template does not count."""
        model = self.spec["model"]
        added = [(token["id"], token["content"]) for token in self.spec["added_tokens"]]
        parts = [
            model["vocab"],
            model.get("merges"),
            added,
            self.spec["normalizer"],
            self.spec["pre_tokenizer"],
        ]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    @cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        unmarked = (text for text in self.roles.values() if text not in self._marked_special)
        return _literal(self.definition, *unmarked)

    @property
    def _marked_special(self) -> set[str]:
        return {token.content for token in self._added.values() if token.special}

    @cached_property
    def _byte_level(self) -> bool:
        parts = (self.backend.decoder, self.backend.pre_tokenizer)
        return any(b'"ByteLevel"' in part.__getstate__() for part in parts if part is not None)


def _build(definition: str) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer.from_str(definition)
    backend.no_padding()
    backend.no_truncation()
    return backend


# A command opens its model several times. Nothing changes these two once they are built.
_shared = lru_cache(maxsize=1)(_build)


@lru_cache(maxsize=1)
def _size(backend: tokenizers.Tokenizer) -> int:
    return max(backend.get_vocab().values()) + 1


@lru_cache(maxsize=1)
def _literal(definition: str, *special: str) -> tokenizers.Tokenizer:
    backend = _build(definition)
    backend.add_special_tokens(list(special))
    backend.encode_special_tokens = True
    return backend


def _roles_in(config: Mapping[str, Any]) -> dict[str, str]:
    entries = {name: entry for name, entry in config.items() if name.endswith("_token")}
    texts = {
        name: entry.get("content") if isinstance(entry, dict) else entry for name, entry in entries.items()
    }
    return {name: text for name, text in texts.items() if text and isinstance(text, str)}


def _is_own(folder: Path, config: Mapping[str, Any]) -> bool:
    """Whether the folder is as `save` leaves one, with nothing that could overrule tokenizer.json."""
    known = {*_OWN_SETTINGS, *_KEPT_SETTINGS, *_ROLES, *_roles_in(config), "chat_template"}
    return (
        all(config.get(name) == value for name, value in _OWN_SETTINGS.items())
        and config.keys() <= known
        and (folder / files.DEFINITION).is_file()
        and not any((folder / name).exists() for name in (files.SPECIAL_TOKENS, files.ADDED_TOKENS))
    )


def _special_from(rows: object, definition: str) -> str:
    """Added tokens that the model has no row for become special, so that no text can produce them."""
    if not isinstance(rows, int):
        return definition
    # The vocabulary is left unparsed: as Python objects, a large one takes a hundred megabytes.
    parts = msgspec.json.decode(definition, type=dict[str, msgspec.Raw])
    added = msgspec.json.decode(parts["added_tokens"])
    marked = [token | {"special": token["special"] or token["id"] >= rows} for token in added]
    return msgspec.json.encode({**parts, "added_tokens": marked}).decode()
