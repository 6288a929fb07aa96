"""What came with a base model reaches every export."""

import shutil

import gguf
import pytest
import transformers
from foreign import LICENCE, SAMPLING, TEMPLATE, TOOL_TEMPLATE, with_extras, write_foreign
from huggingface_hub import ModelCard
from llama_cpp import llama_ids
from models import edit_json, write_rows
from support import snug

from snuglm.weights.inherited import Inherited

pytestmark = pytest.mark.usefixtures("converts_here")


@pytest.fixture
def base(tmp_path):
    return with_extras(write_foreign(tmp_path / "base", "tokenizer.model"))


def tune(base, out, *flags):
    data = write_rows(base.with_name("chat.jsonl"), [{"prompt": "hi", "response": "ok"}])
    quick = ("--steps", 1, "--batch-size", 1, "--no-compile", "--json")
    assert snug("sft", "--init", base, "--data", data, "--out", out, *quick, *flags).json
    return out


def assert_inherits(model, out, *flags):
    outcome = snug("export", model, "--out", out, *flags)
    assert outcome.code == 0, outcome.err
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert tokenizer.chat_template == {"default": TEMPLATE, "tool_use": TOOL_TEMPLATE}
    assert tokenizer.get_added_vocab()["<extra>"] == 340
    assert SAMPLING.items() <= transformers.GenerationConfig.from_pretrained(out).to_dict().items()
    assert (out / "LICENSE.txt").read_bytes() == LICENCE and (out / "USE_POLICY.md").exists()
    card = ModelCard.load(out / "README.md").data
    assert (card.license, card.license_name) == ("other", "kind-1.0")


def test_through_an_adapter_and_through_a_hub_after_the_base_is_gone(tmp_path, base):
    assert_inherits(tune(base, tmp_path / "lora", "--lora-rank", 2), tmp_path / "peft", "--format", "peft")
    tune(base, tmp_path / "run", "--hub", tmp_path / "hub")
    shutil.rmtree(base)
    shutil.rmtree(tmp_path / "run")
    assert_inherits(tune(base, tmp_path / "restored", "--hub", tmp_path / "hub"), tmp_path / "out")


def test_an_export_follows_its_base_and_keeps_what_the_user_added(tmp_path, base):
    out = tmp_path / "out"
    assert_inherits(base, out)
    (base / "NOTICE").write_text("theirs")
    (out / "NOTICE").write_text("mine")
    assert "NOTICE was added" in snug("export", base, "--out", out).err
    (out / "additional_chat_templates").mkdir()
    (out / "additional_chat_templates/old.jinja").write_text("would hide the others")
    assert_inherits(base, out, "--overwrite")
    assert (out / "NOTICE").read_text() == "theirs"


def test_gguf_and_its_modelfile(tmp_path, base):
    assert snug("export", base, "--out", tmp_path / "m.gguf").code == 0
    fields = {name: field.contents() for name, field in gguf.GGUFReader(tmp_path / "m.gguf").fields.items()}
    expected = {
        "tokenizer.chat_template": TEMPLATE,
        "tokenizer.chat_template.tool_use": TOOL_TEMPLATE,
        "general.sampling.temp": 0.5,
        "general.sampling.top_k": 7,
        "general.sampling.top_p": 0.75,
        "general.sampling.penalty_repeat": 1.25,
        "general.license": "other",
        "general.license.name": "kind-1.0",
    }
    assert {name: fields[name] for name in expected} == expected
    outside = "".join((tmp_path / "Modelfile").read_text(encoding="utf-8").split('"""')[::2])
    assert "PARAMETER temperature 0.5\n" in outside and "PARAMETER repeat_penalty 1.25\n" in outside
    assert outside.count("LICENSE") == 2 and outside.count("FROM") == 1


@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_llama_cpp_gives_other_ids_exactly_where_the_export_says(tmp_path, settings):
    base, path = write_foreign(tmp_path / "base", "tokenizer.model", **settings), tmp_path / "m.gguf"
    warning = " ".join(snug("export", base, "--out", path).err.split())
    theirs = transformers.AutoTokenizer.from_pretrained(base)
    places = {"The miller, 12 é": None, "The</s>old": "after a token", " The": "begins with a space"}
    for text, place in places.items():
        assert (llama_ids(path, text) != theirs(text)["input_ids"]) == bool(place and place in warning)


def test_a_token_that_swallows_spaces_is_warned_of(tmp_path):
    added = {384: {"content": "</s>", "special": True, "rstrip": True}}
    base = write_foreign(tmp_path / "base", "added in the settings", added_tokens_decoder=added)
    assert "'</s>' depends on the spaces" in snug("export", base, "--out", tmp_path / "m.gguf").err


def test_older_and_untidy_folders(base):
    (base / "generation_config.json").unlink()
    edit_json(base / "config.json", do_sample=False, temperature=0.5, top_k=None)
    (base / "README.md").write_bytes(b"\xef\xbb\xbf---\ntitle: a: b\nlicense:  mit\n---\n\xff")
    inherited = Inherited.read(base)
    assert inherited.sampling == {"temperature": 0} and inherited.licence_fields == {"license": "mit"}
