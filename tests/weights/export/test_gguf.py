"""GGUF files, judged by the real llama.cpp."""

import json

import gguf
import pytest
import tokenizers
import transformers
from llama_cpp import llama_ids, llama_logits, llama_reply
from models import (
    AWKWARD,
    SMOL,
    assert_close,
    edit_json,
    logits_of,
    reference_model,
    small_tokenizer,
    smol_folder,
)
from support import prose, snug
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers

from snuglm.data.chat.renderer import chat_tokenizer
from snuglm.data.tokenizer.bpe import SPLIT_PATTERN
from snuglm.data.tokenizer.tokenizer import Tokenizer
from snuglm.infer.model import load

TEXT = prose(2, 5).strip()


def exported(tmp_path, *flags, name="m.gguf"):
    outcome = snug("export", tmp_path / "model", "--out", tmp_path / name, *flags)
    assert outcome.code == 0, outcome.err
    return tmp_path / name


@pytest.mark.parametrize("kind", ["qwen3", "qwen3-tied", "qwen2", "llama", "llama-scaled"])
def test_llama_cpp_gives_the_logits_of_transformers(tmp_path, kind):
    # Qwen's embeddings have more rows than its tokenizer has tokens.
    reference = reference_model(tmp_path / "model", kind, vocab_size=400)
    ids, logits = llama_logits(exported(tmp_path), TEXT)
    assert ids == small_tokenizer().encode(TEXT)
    assert_close(logits, logits_of(reference, ids)[-1], 1e-3)


@pytest.mark.parametrize(("dtype", "mlp"), [("fp16", 96), ("bf16", 96), ("q8_0", 96), ("q8_0", 80)])
def test_smaller_types(tmp_path, dtype, mlp):
    reference = reference_model(tmp_path / "model", "llama", intermediate_size=mlp)
    path = exported(tmp_path, "--dtype", dtype)
    stored = sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors)
    assert stored / reference.num_parameters() < (1.25 if dtype == "q8_0" else 2.05)
    ids, logits = llama_logits(path, TEXT)
    assert_close(logits, logits_of(reference, ids)[-1], 0.02 if dtype == "fp16" else 0.15)


def byte_level(split, **options):
    backend = tokenizers.Tokenizer(models.BPE(**options))
    backend.pre_tokenizer = pre_tokenizers.Sequence(split)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, special_tokens=["<s>", "</s>"])
    backend.train_from_iterator([prose(1), AWKWARD * 9], trainer)
    return backend


def llama3_style():
    pattern = tokenizers.Regex(SPLIT_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"))
    split = [pre_tokenizers.Split(pattern, "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    return byte_level(split, ignore_merges=True)


def gpt2_style():
    return byte_level([pre_tokenizers.ByteLevel(add_prefix_space=False)])


def llama2_style():
    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    learner.train_from_iterator(
        prose(1).split("\n"), trainers.BpeTrainer(vocab_size=400, special_tokens=first)
    )
    learned = json.loads(learner.to_str())["model"]
    merges = [tuple(pair) for pair in learned["merges"]]
    backend = tokenizers.Tokenizer(models.BPE(learned["vocab"], merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.add_special_tokens(first[:3])
    return backend


@pytest.mark.parametrize("style", [None, llama3_style, gpt2_style, llama2_style])
def test_llama_cpp_gives_the_same_ids(tmp_path, style):
    tokenizer = small_tokenizer()
    if style:
        backend = style()
        start = [("<s>", backend.token_to_id("<s>"))]
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=start)
        tokenizer = Tokenizer(backend.to_str(), {"bos_token": "<s>", "eos_token": "</s>"})
    reference_model(tmp_path / "model", "llama", tokenizer)
    text = AWKWARD + TEXT
    assert llama_ids(exported(tmp_path), text) == tokenizer.backend.encode(text).ids


def test_a_tokenizer_that_llama_cpp_would_split_differently_is_refused(tmp_path):
    backend = byte_level([pre_tokenizers.Punctuation(), pre_tokenizers.ByteLevel(add_prefix_space=False)])
    reference_model(tmp_path / "model", "llama", Tokenizer(backend.to_str(), {"eos_token": "</s>"}))
    outcome = snug("export", tmp_path / "model", "--out", tmp_path / "m.gguf")
    assert outcome.code == 2 and "split pattern" in outcome.err
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_windowed_model_is_limited_to_its_window(tmp_path):
    reference = reference_model(tmp_path / "model", "qwen3-windowed")
    outcome = snug("export", tmp_path / "model", "--out", tmp_path / "m.gguf")
    assert "limited to the window" in outcome.err
    assert gguf.GGUFReader(tmp_path / "m.gguf").fields["qwen3.context_length"].contents() == 8
    assert "PARAMETER num_ctx 8\n" in (tmp_path / "Modelfile").read_text()
    ids, logits = llama_logits(
        tmp_path / "m.gguf", small_tokenizer().decode(small_tokenizer().encode(TEXT)[:8])
    )
    assert_close(logits, logits_of(reference, ids)[-1], 1e-3)


def test_smollm2_has_the_same_ids_and_logits_and_answers_and_stops(tmp_path):
    tokenizer, path = transformers.AutoTokenizer.from_pretrained(smol_folder()), tmp_path / "m.gguf"
    assert snug("export", SMOL, "--out", path, "--dtype", "fp16").code == 0
    assert llama_ids(path, AWKWARD) == tokenizer(AWKWARD)["input_ids"]
    ids, logits = llama_logits(path, "The capital of France is")
    assert_close(logits, load(SMOL, device="cpu").logits(ids)[-1], 0.05)
    assert (
        llama_reply(path, "What is the capital of France?") == "The capital of France is Paris. [end of text]"
    )


def test_each_gguf_gets_a_modelfile_and_nobody_elses_is_touched(tmp_path):
    reference_model(tmp_path / "model", tokenizer=chat_tokenizer(small_tokenizer()))
    exported(tmp_path)
    first = (tmp_path / "Modelfile").read_text()
    assert first.startswith("FROM ./m.gguf\n") and 'PARAMETER stop "<|im_end|>"' in first
    exported(tmp_path, "--dtype", "q8_0", name="small one.gguf")
    assert (tmp_path / "small one.Modelfile").read_text().startswith('FROM "./small one.gguf"\n')
    assert (tmp_path / "Modelfile").read_text() == first

    (tmp_path / "theirs.gguf").write_text("theirs")
    assert snug("export", tmp_path / "model", "--out", tmp_path / "theirs.gguf").code == 2
    assert (tmp_path / "theirs.gguf").read_text() == "theirs"
    inside = snug(
        "export", tmp_path / "model", "--out", tmp_path / "folder", "--format", "gguf", "--json"
    ).json
    assert inside["path"] == str(tmp_path / "folder/model.gguf") and (tmp_path / "folder/Modelfile").exists()


def test_text_in_a_template_cannot_act_in_the_modelfile(tmp_path):
    reference_model(tmp_path / "model")
    template = (
        '{% raw %}"""\nFROM other\n{{ .Bad }}{% endraw %}' + chat_tokenizer(small_tokenizer()).chat_template
    )
    edit_json(tmp_path / "model/tokenizer_config.json", chat_template=template)
    exported(tmp_path)
    lines = (tmp_path / "Modelfile").read_text().splitlines()
    assert [line.split()[0] for line in lines] == ["FROM", "TEMPLATE", *["PARAMETER"] * 4]
    assert lines[1].count('"""') == 2
