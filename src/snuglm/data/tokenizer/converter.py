"""A program: `converter.py FOLDER RESULT` writes the tokenizer that transformers makes of a folder.

It has a process to itself, so that the memory of transformers is given back when it ends.
"""

import json
import sys
from pathlib import Path
from typing import Any

# What transformers takes from tokenizer_config.json and does not put into tokenizer.json.
KEPT_SETTINGS = (
    *("add_prefix_space", "clean_up_tokenization_spaces", "model_max_length", "padding_side"),
    *("truncation_side", "split_special_tokens"),
)
NO_LENGTH_LIMIT = 1e20


def convert(folder: Path) -> dict[str, Any]:
    from transformers import AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(
        folder, trust_remote_code=False, local_files_only=True, mistral_format=False
    )
    if not hasattr(loaded, "backend_tokenizer"):
        raise ValueError(f"{type(loaded).__name__} is written in Python and has no tokenizer.json form")
    backend = loaded.backend_tokenizer
    # A class that does not find its own files makes up a vocabulary of little more than its special tokens.
    if len(backend.get_vocab().keys() - loaded.get_added_vocab().keys()) < 2:
        raise ValueError(f"{type(loaded).__name__} finds no vocabulary of its kind")
    roles = {role: text for role, text in loaded.special_tokens_map.items() if isinstance(text, str)}
    settings = {name: getattr(loaded, name) for name in KEPT_SETTINGS if hasattr(loaded, name)}
    if loaded.model_max_length > NO_LENGTH_LIMIT:
        del settings["model_max_length"]
    if others := [text for text in loaded.all_special_tokens if text not in roles.values()]:
        settings["additional_special_tokens"] = others
    return {"definition": backend.to_str(), "roles": roles, "settings": settings}


def main(folder: str, result: str) -> None:
    try:
        outcome = convert(Path(folder))
    except Exception as error:  # Each class fails in its own way, and tokenizers raises nothing narrower.
        outcome = {"fault": f"{type(error).__name__}: {' '.join(str(error).split())}"}
    Path(result).write_text(json.dumps(outcome), encoding="utf-8")


if __name__ == "__main__":
    # transformers then takes torch for absent, which spares most of the time and memory of importing it.
    sys.modules["torch"] = None  # type: ignore[assignment]
    main(*sys.argv[1:])
