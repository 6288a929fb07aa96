"""A tokenizer in GGUF's terms. llama.cpp has its split patterns compiled in, so ours must be one it knows."""

import re
from typing import Any, NoReturn

from gguf import GGUFWriter, TokenType

from snuglm.core.errors import UserError
from snuglm.core.events import Notice, Reporter
from snuglm.data.chat.renderer import leading_ids
from snuglm.data.tokenizer.bpe import SPLIT_PATTERN
from snuglm.data.tokenizer.tokenizer import Tokenizer
from snuglm.weights.stored import StoredModel

BYTES, BYTES_AND_GPT2_SPLIT, SINGLE_DIGITS = "bytes", "bytes, split as GPT-2", "single digits"
THREE_DIGITS_PATTERN = SPLIT_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
MARKS_PATTERN = SPLIT_PATTERN.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = (rf"[^\r\n\p{{L}}\p{{N}}]?{word}" for word in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*"))
TEKKEN_PATTERN = "|".join(_WORDS) + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
O200K_PATTERN = (
    TEKKEN_PATTERN.replace(f"{_LOWER}+|", f"{_LOWER}+{_CONTRACTION}|")
    .replace(f"{_LOWER}*|", f"{_LOWER}*{_CONTRACTION}|")
    .replace(r"|\p{N}|", r"|\p{N}{1,3}|")
)
# A pre-tokenizer's steps, and llama.cpp's name for them.
KNOWN_SPLITS: dict[tuple[str, ...], str] = {
    (SPLIT_PATTERN, BYTES): "qwen2",
    (THREE_DIGITS_PATTERN, BYTES): "dbrx",
    (MARKS_PATTERN, BYTES): "qwen35",
    (O200K_PATTERN, BYTES): "gpt-4o",
    (SINGLE_DIGITS, BYTES_AND_GPT2_SPLIT): "smollm",
    (BYTES_AND_GPT2_SPLIT,): "gpt-2",
}
# Only under these names does llama.cpp take a word that is a token whole, without merging.
WHOLE_WORD_SPLITS: dict[tuple[str, ...], str] = {
    (THREE_DIGITS_PATTERN, BYTES): "llama-bpe",
    (TEKKEN_PATTERN, BYTES): "tekken",
}
SPACE = "▁"
# llama.cpp hides special tokens, but must see these of Gemma 4 to tell thoughts and tool calls from a reply.
GEMMA4_MARKUP = {
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
    '<|"|>',
}
# In a model with such a name, llama.cpp drops the spaces after every added token but these.
PHI3_NAME, PHI3_KEEPS_SPACES = re.compile("(phi)-?(3)", re.IGNORECASE), {"<unk>", "<s>", "<|endoftext|>"}


def model_name(stem: str, tokenizer: Tokenizer) -> str:
    """The file's own name, unless llama.cpp would then read text wrongly."""
    if not _strips_as_phi3(tokenizer):
        return PHI3_NAME.sub(r"\1 \2", stem)
    return stem if PHI3_NAME.search(stem) else f"{stem} (phi3)"


def _strips_as_phi3(tokenizer: Tokenizer) -> bool:
    added = {token["content"]: token for token in tokenizer.spec["added_tokens"]}
    return added.keys() >= {"</s>", *PHI3_KEEPS_SPACES} and all(
        token["rstrip"] != (text in PHI3_KEEPS_SPACES) and not token["lstrip"] and not token["single_word"]
        for text, token in added.items()
    )


def _is_gemma4(stored: StoredModel) -> bool:
    return stored.spec.family.startswith("gemma4") and bool(
        stored.tokenizer.spec["model"].get("byte_fallback")
    )


def add_tokenizer(writer: GGUFWriter, stored: StoredModel, report: Reporter) -> None:
    tokenizer, definition = stored.tokenizer, stored.tokenizer.spec
    model = definition["model"]
    if model["type"] != "BPE":
        _refuse(stored, f"it is {model['type']}, not BPE")
    merges = [tuple(pair.split(" ") if isinstance(pair, str) else pair) for pair in model["merges"]]
    tokens, types = _vocabulary(stored)
    if model.get("byte_fallback"):
        _add_sentencepiece(writer, stored, tokens, merges, report)
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_split_name(stored, report))
        # llama.cpp insists on a list of merges; a pair that is in no text stands in for an empty one.
        writer.add_token_merges([" ".join(pair) for pair in merges] or [f"{SPACE} {SPACE}"])
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    _warn_of_stripping(stored, report)

    leading = leading_ids(tokenizer)
    # For Gemma 4, llama.cpp adds it whatever the file says, and Ollama's chat would have it twice.
    writer.add_add_bos_token(bool(leading) and not (_is_gemma4(stored) and tokenizer.chat_template))
    if tokenizer.backend.encode("").ids[len(leading) :] == [stored.stop_ids[0]]:
        writer.add_add_eos_token(True)
    writer.add_bos_token_id(leading[0] if leading else tokenizer.start_id)
    # GGUF has three places for a token that ends generation.
    places = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, token in zip(places, stored.stop_ids, strict=False):
        add(token)
    for role, add in (("pad_token", writer.add_pad_token_id), ("unk_token", writer.add_unk_token_id)):
        if role in tokenizer.roles and tokenizer.special_ids[tokenizer.roles[role]] < len(tokens):
            add(tokenizer.special_ids[tokenizer.roles[role]])
    if templates := tokenizer.chat_templates:
        writer.add_chat_template([{"name": name, "template": text} for name, text in templates.items()])


def _warn_of_stripping(stored: StoredModel, report: Reporter) -> None:
    added = stored.tokenizer.spec["added_tokens"]
    picky = [
        token["content"] for token in added if token["lstrip"] or token["rstrip"] or token["single_word"]
    ]
    if picky and not _strips_as_phi3(stored.tokenizer):
        text = (
            f"In transformers, the token {picky[0]!r} depends on the spaces around it. GGUF cannot say so, "
            "and llama.cpp may give other ids there; --format hf keeps them."
        )
        report(Notice(text, warning=True))


def _refuse(stored: StoredModel, why: str) -> NoReturn:
    raise UserError(
        f"The tokenizer of {stored.name} cannot be written to GGUF: {why}, so llama.cpp would read text "
        "differently. Export with --format hf."
    )


def _vocabulary(stored: StoredModel) -> tuple[list[str], list[TokenType]]:
    """One entry for each row of the embedding, which may have more or fewer rows than there are tokens."""
    tokenizer, size = stored.tokenizer, stored.spec.vocab_size
    tokens, types = [f"[PAD{row}]" for row in range(size)], [TokenType.UNUSED] * size
    added = tokenizer.backend.get_added_tokens_decoder()
    spells_bytes = tokenizer.spec["model"].get("byte_fallback")
    shown = GEMMA4_MARKUP if _is_gemma4(stored) else ()
    for text, token in tokenizer.backend.get_vocab().items():
        if token >= size:
            continue
        tokens[token], types[token] = text, TokenType.NORMAL
        if text in tokenizer.special_ids and text not in shown:
            types[token] = TokenType.CONTROL
        # Gemma lists its runs of spaces as added tokens, which llama.cpp would print as they are spelled.
        elif token in added and not (spells_bytes and set(text) == {SPACE}):
            types[token] = TokenType.USER_DEFINED
        elif spells_bytes and len(text) == 6 and text.startswith("<0x") and text.endswith(">"):
            types[token] = TokenType.BYTE
    return tokens, types


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    if stage is None:
        return []
    return stage.get("pretokenizers", stage.get("normalizers", [stage]))


def _describe(step: dict[str, Any]) -> str:
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return BYTES_AND_GPT2_SPLIT if step["use_regex"] else BYTES
    if step["type"] == "Digits" and step["individual_digits"]:
        return SINGLE_DIGITS
    # The known patterns match every character, so keeping only the matches is the same as isolating them.
    if step["type"] == "Split" and (step["behavior"], step["invert"]) in (
        ("Isolated", False),
        ("Removed", True),
    ):
        return step["pattern"].get("Regex", "")
    return step["type"]


def _split_name(stored: StoredModel, report: Reporter) -> str:
    definition = stored.tokenizer.spec
    known = WHOLE_WORD_SPLITS if definition["model"].get("ignore_merges") else KNOWN_SPLITS
    name = known.get(tuple(map(_describe, _steps(definition["pre_tokenizer"]))))
    if name is None:
        _refuse(stored, "llama.cpp does not have its split pattern")
    if name in ("tekken", "gpt-4o"):
        text = (
            "llama.cpp only approximates this tokenizer's split pattern. Words with combining marks, as in "
            "Hindi or Thai, or with a capital from outside ASCII within them, may get other ids there."
        )
        report(Notice(text))
    normalisers = [step["type"] for step in _steps(definition["normalizer"])]
    if normalisers == ["NFC"]:
        report(Notice("llama.cpp does not normalise Unicode; give it NFC text, as nearly all text is."))
    elif normalisers:
        _refuse(stored, f"it normalises text ({', '.join(normalisers)})")
    return name


def _add_sentencepiece(
    writer: GGUFWriter,
    stored: StoredModel,
    tokens: list[str],
    merges: list[tuple[str, ...]],
    report: Reporter,
) -> None:
    """Llama 2's kind. llama.cpp merges by each token's score, so an earlier merge gets a higher one."""
    definition = stored.tokenizer.spec
    steps = _steps(definition["normalizer"]) + _steps(definition["pre_tokenizer"])
    if any(step["type"] == "Replace" and step["pattern"] == {"String": " "} for step in steps):
        # Gemma splits at spaces when none is left.
        steps = [step for step in steps if step["type"] != "Split" or step["pattern"] != {"String": " "}]
    if not steps or any(
        step["type"] not in ("Prepend", "Replace", "Metaspace") or step.get("split") for step in steps
    ):
        _refuse(stored, "it prepares text in another way than SentencePiece")
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    writer.add_tokenizer_model("gemma4" if _is_gemma4(stored) else "llama")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    if _is_gemma4(stored):
        writer.add_token_merges([" ".join(pair) for pair in merges])
    prepends = any(step["type"] == "Prepend" for step in steps)
    scheme = next((step["prepend_scheme"] for step in steps if step["type"] == "Metaspace"), "never")
    writer.add_add_space_prefix(prepends or scheme != "never")
    if _is_gemma4(stored) and (prepends or scheme != "never"):
        _refuse(stored, "it puts a space before the text, unlike Gemma 4's")
    # llama.cpp puts a space before every stretch of text, or before none.
    places = []
    if scheme == "first" or (prepends and any(token["normalized"] for token in definition["added_tokens"])):
        places.append(f"after a token such as {stored.tokenizer.eos_token}")
    if scheme != "never":
        places.append("before text that begins with a space")
    if places:
        text = (
            f"llama.cpp will give other ids than transformers: it adds a space {' and '.join(places)}, and "
            "GGUF cannot say otherwise. Replies may differ a little; --format hf keeps the exact ids."
        )
        report(Notice(text, warning=True))
