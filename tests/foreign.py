"""Tiny models whose tokenizers are kept in the ways that other people keep them."""

import base64
import functools
import io
import json

import sentencepiece
import tokenizers
from models import edit_json, reference_model, small_tokenizer
from support import prose
from tokenizers import decoders, models, normalizers, processors

from snuglm.data.tokenizer.bpe import SPLIT_PATTERN

ROWS = 400
TEMPLATE = (
    "{% for m in messages %}{{ m.role + ': ' + m.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
TOOL_TEMPLATE = "Tools. " + TEMPLATE
SAMPLING = {"do_sample": True, "temperature": 0.5, "top_k": 7, "top_p": 0.75, "repetition_penalty": 1.25}
LICENCE = 'The "Modèle" is yours.\n"""\nFROM other\n'.encode()


def write_json(path, content):
    path.write_text(json.dumps(content))


@functools.cache
def sentencepiece_model():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose(1).splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=340,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    return model.getvalue()


def _sentencepiece(folder):
    (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    write_json(folder / "added_tokens.json", {"<extra>": 340})
    return {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}


def _older_json(folder):
    """Its normaliser puts a space after each special token, and its class overrules that."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "T", "▁T"]
    vocab = {piece: token for token, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocab, [("▁", "T")], byte_fallback=True))
    backend.add_special_tokens(pieces[:3])
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.save(str(folder / "tokenizer.json"))
    return {"tokenizer_class": "LlamaTokenizer", "legacy": False, "bos_token": "<s>", "eos_token": "</s>"}


def _vocabulary_and_merges(folder):
    small_tokenizer().backend.model.save(str(folder))
    write_json(folder / "special_tokens_map.json", {"eos_token": {"content": "</s>"}, "sep_token": "<extra>"})
    return {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}


def _added_in_settings(folder):
    (folder / "tokenizer.json").write_text(small_tokenizer().definition, encoding="utf-8")
    first = small_tokenizer().vocab_size
    added = {first: {"content": "<extra>", "special": False}, first + 1: {"content": "</s>", "special": True}}
    return {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "added_tokens_decoder": added}


def _tekken(folder):
    tokens = [*(bytes([byte]) for byte in range(256)), b"he", b"The"]
    specials = ["<unk>", "<s>", "</s>", "<pad>", "<extra>"]
    content = {
        "config": {"pattern": SPLIT_PATTERN, "default_vocab_size": 263, "default_num_special_tokens": 5},
        "vocab": [{"rank": n, "token_bytes": base64.b64encode(t).decode()} for n, t in enumerate(tokens)],
        "special_tokens": [{"rank": n, "token_str": t, "is_control": True} for n, t in enumerate(specials)],
    }
    write_json(folder / "tekken.json", content)
    return {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}


WAYS = {
    "tokenizer.model": _sentencepiece,
    "older tokenizer.json": _older_json,
    "vocab.json": _vocabulary_and_merges,
    "added in the settings": _added_in_settings,
    "tekken.json": _tekken,
}


def write_foreign(folder, way, kind="llama", rows=ROWS, **settings):
    reference_model(folder, kind, vocab_size=rows, eos_token_id=None)
    (folder / "tokenizer.json").unlink()
    write_json(folder / "tokenizer_config.json", WAYS[way](folder) | {"chat_template": TEMPLATE} | settings)
    return folder


def with_extras(folder):
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(TOOL_TEMPLATE)
    edit_json(folder / "generation_config.json", **SAMPLING)
    (folder / "LICENSE.txt").write_bytes(LICENCE)
    (folder / "USE_POLICY.md").write_text("Be kind.")
    (folder / "README.md").write_bytes(b"---\r\nlicense: other\r\nlicense_name: kind-1.0\r\n---\r\n# Hello")
    return folder
