"""Other people's tokenizers, judged by transformers."""

import json
import random
import subprocess
import sys

import pytest
import transformers
from foreign import TEMPLATE, WAYS, write_foreign, write_json
from models import AWKWARD, edit_json, in_transformers, reference_model, small_tokenizer, write_rows
from support import prose, snug

from snuglm.core.errors import UserError
from snuglm.data.tokenizer.tokenizer import Tokenizer

PARTS = ["The", " ", "  ", "\n", "<s>", "</s>", "<extra>", "<|endoftext|>", "12", "e\u0301", "中", " miller"]
TEXTS = [AWKWARD, *("".join(random.Random(seed).choices(PARTS, k=8)) for seed in range(60))]
CHAT = [{"role": "user", "content": "The boat?"}, {"role": "assistant", "content": "There."}]
pytestmark = pytest.mark.usefixtures("converts_here")


def ids_in_transformers(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)(TEXTS)["input_ids"]


@pytest.mark.parametrize(
    ("way", "kind", "settings"),
    [
        *((way, "llama", {}) for way in WAYS),
        ("older tokenizer.json", "llama", {"legacy": True}),
        ("tokenizer.model", "llama", {"add_bos_token": False, "add_eos_token": True}),
        ("tokenizer.model", "llama", {"add_prefix_space": False, "additional_special_tokens": ["12"]}),
        ("vocab.json", "qwen2", {"unk_token": None}),
        ("added in the settings", "qwen2", {"unk_token": None, "pad_token": None}),
    ],
)
def test_the_ids_are_those_of_transformers_here_and_in_an_export(
    tmp_path, converts_here, way, kind, settings
):
    base = write_foreign(tmp_path / "base", way, kind, **settings)
    expected = ids_in_transformers(base)
    assert [item.ids for item in Tokenizer.load(base).backend.encode_batch(TEXTS)] == expected
    assert snug("export", base, "--out", tmp_path / "out").code == 0
    assert ids_in_transformers(tmp_path / "out") == expected
    converts_here.clear()
    assert Tokenizer.load(tmp_path / "out").fingerprint == Tokenizer.load(base).fingerprint
    assert not converts_here


def test_a_real_conversion_leaves_transformers_outside_and_runs_no_code_of_the_model(tmp_path):
    code = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    base = write_foreign(tmp_path / "base", "added in the settings", **code)
    (base / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    program = (
        "import sys; from snuglm.weights.locate import load_tokenizer\n"
        "print(load_tokenizer('.').encode('<extra>'), {'transformers', 'torch'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=base, capture_output=True, text=True)
    assert done.stdout.strip() == f"[{small_tokenizer().vocab_size}] set()", done.stderr
    assert not (tmp_path / "ran").exists()


def test_the_cache_follows_the_files_and_its_faults_are_harmless(tmp_path, monkeypatch, converts_here):
    monkeypatch.setenv("SNUG_CACHE", str(tmp_path / "cache"))
    base = write_foreign(tmp_path / "base", "older tokenizer.json")
    first = Tokenizer.load(base).definition
    assert Tokenizer.load(base).definition == first and len(converts_here) == 1
    (entry,) = (tmp_path / "cache/tokenizers").iterdir()
    for damaged in ("", "[]", entry.read_text().replace("<0x41>", "<0x4Z>")):
        entry.write_text(damaged)
        assert Tokenizer.load(base).definition == first
    monkeypatch.setenv("SNUG_CACHE", str(entry))
    assert Tokenizer.load(base).definition == first and len(converts_here) == 5
    monkeypatch.setenv("SNUG_CACHE", str(tmp_path / "cache"))
    edit_json(base / "tokenizer_config.json", legacy=True)
    assert Tokenizer.load(base).definition != first


def test_our_own_needs_no_conversion_until_somebody_adds_a_token(tmp_path, converts_here):
    small_tokenizer().save(tmp_path)
    assert Tokenizer.load(tmp_path).definition == small_tokenizer().definition and not converts_here
    edit_json(tmp_path / "tokenizer_config.json", pad_token="<extra>")
    assert Tokenizer.load(tmp_path).special_ids["<extra>"] == small_tokenizer().vocab_size


def test_files_saved_with_a_byte_order_mark_and_a_list_of_templates(tmp_path):
    templates = [{"name": "default", "template": TEMPLATE}, {"name": "../rag", "template": "é"}]
    base = write_foreign(tmp_path / "base", "older tokenizer.json", chat_template=templates)
    for path in base.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())
    Tokenizer.load(base).with_chat_template("new").save(tmp_path / "saved")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert theirs.chat_template == {"default": "new", "../rag": "é"}


@pytest.mark.parametrize(
    ("way", "file", "content"),
    [
        ("tokenizer.model", "tokenizer.model", "version https://git-lfs.github.com/spec/v1"),
        ("tokenizer.model", "added_tokens.json", "{"),
        ("tokenizer.model", "tokenizer_config.json", '{"chat_template": [1]}'),
        ("older tokenizer.json", "tokenizer.json", '{"model":'),
        ("vocab.json", "tokenizer_config.json", '{"tokenizer_class": "LlamaTokenizer"}'),
    ],
)
def test_a_damaged_file_is_named(tmp_path, way, file, content):
    (write_foreign(tmp_path, way) / file).write_text(content)
    with pytest.raises(UserError, match=file):
        Tokenizer.load(tmp_path)


def test_tokens_without_a_row_are_never_produced(tmp_path):
    base, size = tmp_path / "base", small_tokenizer().vocab_size
    reference_model(base, "llama")
    edit_json(base / "tokenizer_config.json", pad_token="[PAD]", chat_template=TEMPLATE)
    write_json(base / "added_tokens.json", {"[PAD]": size, "<late>": size + 1})
    assert max(Tokenizer.load(base).encode("[PAD] <late>")) < size
    for text in ("[PAD] <late>", "The miller sleeps."):
        assert Tokenizer.load(base).encode_once(text) == Tokenizer.load(base).encode(text)
    data = write_rows(tmp_path / "chat.jsonl", [{"prompt": "[PAD]", "response": "<late>"}])
    flags = ("--steps", 1, "--batch-size", 1, "--no-compile", "--json")
    assert snug("sft", "--init", base, "--data", data, "--out", tmp_path / "run", *flags).json
    assert snug("export", tmp_path / "run", "--out", tmp_path / "out").code == 0
    assert in_transformers(tmp_path / "out").generation_config.pad_token_id < size
    assert ids_in_transformers(tmp_path / "out") == ids_in_transformers(base)
    assert snug("export", tmp_path / "run", "--out", tmp_path / "m.gguf").code == 0

    for change in ({"chat_template": "<late>" + TEMPLATE}, {"chat_template": None, "eos_token": "<late>"}):
        edit_json(base / "tokenizer_config.json", **change)
        outcome = snug("generate", base)
        assert outcome.code == 2 and "none for '<late>'" in outcome.err


def as_the_release_read(base):
    """Make the folder give the ids of its tokenizer.json alone. Returns what undoes that."""
    settings = (base / "tokenizer_config.json").read_text()
    Tokenizer.load(base).as_written.save(base)
    return lambda: (base / "tokenizer_config.json").write_text(settings)


def test_a_run_goes_on_with_the_tokenizer_that_it_stored(tmp_path):
    base = write_foreign(tmp_path / "base", "older tokenizer.json")
    data = write_rows(tmp_path / "chat.jsonl", [{"messages": CHAT * 2}])
    sft = ("sft", "--init", base, "--data", data, "--steps", 3, "--batch-size", 1, "--no-compile", "--json")
    undo = as_the_release_read(base)
    assert snug(*sft, "--out", tmp_path / "run", "--until-step", 1, "--hub", tmp_path / "hub").json
    undo()
    assert Tokenizer.load(base).fingerprint != Tokenizer.load(tmp_path / "run/tokenizer").fingerprint
    here = snug(*sft, "--out", tmp_path / "run").json
    there = snug(*sft, "--out", tmp_path / "elsewhere", "--hub", tmp_path / "hub").json
    assert here["step"] == there["step"] == 3


def test_data_is_accepted_by_its_ids_not_by_its_tokenizers_definition(tmp_path):
    base = write_foreign(tmp_path / "base", "older tokenizer.json")
    (tmp_path / "text.txt").write_text(prose(3, 200))
    prepare = ("prepare", tmp_path / "text.txt", "--tokenizer", base, "--out", tmp_path / "data", "--json")
    train = ("train", "--data", tmp_path / "data", "--steps", 1, "--batch-size", 1, "--no-compile")
    undo = as_the_release_read(base)
    assert snug(*prepare).json
    undo()
    assert snug(*prepare).json["reused"]
    assert snug("export", base, "--out", tmp_path / "copy").code == 0
    outcome = snug(*train, "--init", tmp_path / "copy", "--out", tmp_path / "same")
    assert outcome.code == 0 and "differently" not in outcome.err

    edit_json(base / "tokenizer_config.json", add_prefix_space=False)
    outcome = snug(*train, "--init", base, "--out", tmp_path / "warned")
    assert outcome.code == 0 and "differently" in outcome.err
    definition = json.loads((base / "tokenizer.json").read_text(encoding="utf-8"))
    write_json(base / "tokenizer.json", definition | {"normalizer": None})
    assert "another tokenizer" in snug(*train, "--init", base, "--out", tmp_path / "refused").err
