"""A Hugging Face tokenizer, ours or anyone's, behind the few calls that training needs."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from snuglm.core.errors import UserError
from snuglm.core.files import write_text

END_OF_TEXT, TURN_START, TURN_END = RESERVED = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")

# Byte-level vocabularies spell each byte as a visible character, as GPT-2 did.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
CHAR_OF_BYTE = {byte: chr(byte) for byte in _VISIBLE} | {byte: chr(256 + n) for n, byte in enumerate(_HIDDEN)}
_BYTE_OF_CHAR = {char: byte for byte, char in CHAR_OF_BYTE.items()}


class Tokenizer:
    """`definition` is the text of tokenizer.json; `roles` maps names such as `eos_token` to token text."""

    def __init__(self, definition: str, roles: Mapping[str, str], chat_template: str | None = None) -> None:
        self.definition = definition
        self.chat_template = chat_template
        self.backend = _build(definition)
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
        folder = Path(folder)
        path = folder / "tokenizer.json"
        if not path.is_file():
            raise UserError(
                f"{folder} has no tokenizer.json. Give a folder that holds a Hugging Face tokenizer."
            )
        config = _read_settings(folder / "tokenizer_config.json")
        fallback = _read_settings(folder / "special_tokens_map.json")
        roles = {role: _token_text(config.get(role) or fallback.get(role)) for role in _ROLES}
        definition, template = _read_text(path), _chat_template(folder, config)
        try:
            tokenizer = cls(definition, {role: text for role, text in roles.items() if text}, template)
        except Exception as error:  # The tokenizers library raises nothing narrower.
            raise UserError(
                f"{path} is not a usable tokenizer ({error}). Copy or download it again."
            ) from error
        if tokenizer.eos_token is not None:
            return tokenizer
        # Older folders, such as GPT-2's, leave the end token to the tokenizer's Python class.
        for text in (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>"):
            if text in tokenizer.special_ids:
                return cls(definition, tokenizer.roles | {"eos_token": text}, template)
        raise UserError(
            f"The tokenizer in {folder} has no end token. Set eos_token in tokenizer_config.json."
        )

    def save(self, folder: Path | str) -> None:
        folder = Path(folder)
        # Without the class name, AutoTokenizer picks one by the model's type and splits text its own way.
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
        config |= {"model_input_names": ["input_ids", "attention_mask"]} | self.roles
        write_text(folder / "tokenizer.json", self.definition)
        if self.chat_template is not None:
            config["chat_template"] = self.chat_template
            write_text(folder / "chat_template.jinja", self.chat_template)
        write_text(folder / "tokenizer_config.json", json.dumps(config, indent=1) + "\n")

    def with_chat_template(self, template: str | None) -> "Tokenizer":
        return Tokenizer(self.definition, self.roles, template)

    def encode(self, text: str) -> list[int]:
        """Text that spells a special token stays text, and no start token is added."""
        return self._literal.encode(text, add_special_tokens=False).ids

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
        return self._bytes[token] if 0 <= token < len(self._bytes) else b""

    @cached_property
    def vocab_size(self) -> int:
        return max(self.backend.get_vocab().values()) + 1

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
        backend = _build(self.definition)
        backend.add_special_tokens([text for text in self.roles.values() if text not in self._marked_special])
        backend.encode_special_tokens = True
        return backend

    @property
    def _marked_special(self) -> set[str]:
        return {token.content for token in self._added.values() if token.special}

    @cached_property
    def _bytes(self) -> list[bytes]:
        byte_level = '"ByteLevel"' in json.dumps([self.spec["decoder"], self.spec["pre_tokenizer"]])
        table = [b""] * self.vocab_size
        for text, token in self.backend.get_vocab().items():
            if text in self.special_ids:
                continue
            if token in self._added and not (byte_level and self.backend.model.token_to_id(text) == token):
                table[token] = text.encode()
            elif byte_level:
                known = all(char in _BYTE_OF_CHAR for char in text)
                table[token] = bytes(map(_BYTE_OF_CHAR.__getitem__, text)) if known else text.encode()
            elif re.fullmatch(r"<0x[0-9A-F]{2}>", text):  # SentencePiece's spelling of one byte.
                table[token] = bytes.fromhex(text[3:5])
            else:
                table[token] = text.replace("▁", " ").encode()
        return table


def _build(definition: str) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer.from_str(definition)
    backend.no_padding()
    backend.no_truncation()
    return backend


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} ({error}). Copy or download it again.") from error


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(_read_text(path))) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object ({error}). Copy or download it again.") from error


def _token_text(entry: Any) -> str | None:
    return entry.get("content") if isinstance(entry, dict) else entry


def _chat_template(folder: Path, config: Mapping[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").is_file():
        return _read_text(path)
    template = config.get("chat_template")
    if isinstance(template, list):
        return next((item.get("template") for item in template if item.get("name") == "default"), None)
    return template
