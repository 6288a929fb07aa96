"""Models trained and tuned here, taken elsewhere."""

import shutil

import peft
import pytest
import transformers
from llama_cpp import llama_ids, llama_logits, llama_reply
from models import AWKWARD, assert_close, in_transformers, logits_of, reference_model, some_ids, write_rows
from support import prose, snug

from snuglm.infer.model import load
from snuglm.weights.locate import load_tokenizer, open_model

QUICK = ("--device", "cpu", "--precision", "fp32", "--no-compile", "--eval-every", 0, "--json")
HI = [{"role": "user", "content": "hi"}]


def tune(base, out, *flags):
    data = write_rows(out.with_suffix(".jsonl"), [{"prompt": "hi", "response": "ok"}])
    assert snug("sft", "--init", base, "--data", data, "--out", out, "--batch-size", 1, *flags, *QUICK).json
    return out


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    (folder / "text.txt").write_text(prose(0, 600).replace("A sailor", "ok"), encoding="utf-8")
    assert snug("prepare", folder / "text.txt", "--out", folder / "data", "--vocab-size", 320).code == 0
    shape = ("--preset", "tiny", "--layers", 2, "--context", 64, "--batch-size", 4, "--steps", 60)
    assert snug("train", "--data", folder / "data", "--out", folder / "base", *shape, *QUICK).json
    return folder / "base"


@pytest.fixture(scope="module")
def tuned(base):
    return tune(base, base.with_name("tuned"), "--steps", 40)


@pytest.fixture(scope="module")
def adapted(base):
    return tune(base, base.with_name("adapted"), "--steps", 80, "--lora-rank", 8)


def test_a_trained_model_is_the_same_in_transformers(base, tmp_path):
    assert snug("export", base, "--out", tmp_path / "out").code == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    ids = tokenizer(AWKWARD[:40])["input_ids"]
    assert ids == load_tokenizer(str(base)).encode(AWKWARD[:40]) and tokenizer.eos_token == "<|endoftext|>"
    reference = in_transformers(tmp_path / "out")
    assert reference.config.max_position_embeddings == 64
    assert_close(load(base, "cpu").logits(ids), logits_of(reference, ids))
    (stage,) = snug("info", base, "--json").json["stages"]
    assert stage["status"] == "done" and open_model(str(tmp_path / "out")).native
    assert f"{stage['position']['val_bpb']:.4f}" in (tmp_path / "out/README.md").read_text()


def test_a_trained_model_is_the_same_in_llama_cpp(base, tmp_path):
    assert snug("export", base, "--out", tmp_path / "m.gguf").code == 0
    assert llama_ids(tmp_path / "m.gguf", AWKWARD) == load_tokenizer(str(base)).encode(AWKWARD)
    ids, logits = llama_logits(tmp_path / "m.gguf", "The miller paints 12 green")
    assert_close(logits, load(base, "cpu").logits(ids)[-1], 1e-3)


@pytest.mark.parametrize("run", ["tuned", "adapted"])
def test_a_tuned_model_answers_and_stops_here_and_in_transformers(run, request, tmp_path):
    run = request.getfixturevalue(run)
    for seed in range(3):
        reply = snug("chat", run, "--prompt", "hi", "--seed", seed, "--temperature", 0.5, "--json").json
        assert (reply["text"], reply["stopped"]) == ("ok", True)
    snug("export", run, "--out", tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    inputs = tokenizer.apply_chat_template(HI, add_generation_prompt=True, return_tensors="pt")
    said = in_transformers(tmp_path / "out").generate(**inputs, max_new_tokens=20, do_sample=False)
    assert tokenizer.decode(said[0]).endswith("assistant\nok<|im_end|>")


@pytest.mark.parametrize("dtype", ["fp32", "q8_0", "q4_k_m"])
def test_a_tuned_model_answers_and_stops_in_llama_cpp(tuned, tmp_path, dtype):
    snug("export", tuned, "--out", tmp_path / "m.gguf", "--dtype", dtype)
    assert llama_reply(tmp_path / "m.gguf", "hi") == "ok [end of text]"


@pytest.mark.parametrize("kind", ["qwen2", "qwen3"])
def test_peft_loads_the_adapter_and_matches_the_merged_export(tmp_path, kind):
    untuned = logits_of(reference_model(tmp_path / "base", kind), some_ids())
    run = tune(tmp_path / "base", tmp_path / "run", "--steps", 4, "--lora-rank", 4)
    assert snug("export", run, "--out", tmp_path / "adapter", "--format", "peft").code == 0
    assert snug("export", run, "--out", tmp_path / "merged").code == 0
    merged = logits_of(in_transformers(tmp_path / "merged"), some_ids())
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert_close(logits_of(adapted, some_ids()), merged)
    assert (merged - untuned).abs().max() > 0.1
    assert "adapter without its base" in snug("chat", tmp_path / "adapter").err


def test_adapters_find_a_base_that_moved_with_them_and_refuse_one_that_changed(tmp_path):
    reference_model(tmp_path / "here/base")
    expected = load(tune(tmp_path / "here/base", tmp_path / "here/run", "--steps", 2, "--lora-rank", 2))
    shutil.move(tmp_path / "here", tmp_path / "there")
    assert load(tmp_path / "there/run").logits(some_ids()).equal(expected.logits(some_ids()))
    reference_model(tmp_path / "there/base", "qwen3-tied")
    outcome = snug("generate", tmp_path / "there/run")
    assert outcome.code == 2 and str(tmp_path / "here/base") in outcome.err


def test_a_run_stands_for_its_chat_stage_and_its_export_follows(base, tmp_path):
    run = shutil.copytree(base, tmp_path / "run")
    assert snug("export", run, "--out", run / "export").code == 0
    tune(run, run / "chat", "--steps", 2, "--lora-rank", 2)
    assert snug("export", run, "--out", run / "export").code == 0
    assert load_tokenizer(str(run / "export")).chat_template == load_tokenizer(str(run)).chat_template
    assert load(run).logits("The").equal(load(run / "export").logits("The"))
    assert not load(run).logits("The").equal(load(base).logits("The"))
    assert [stage["stage"] for stage in snug("info", run, "--json").json["stages"]] == ["pretrain", "chat"]
    assert "Chat tuning" in snug("info", run).out


def test_a_grown_run_trains_on_from_where_it_was(base, tmp_path):
    assert snug("grow", base, "--out", tmp_path / "big", "--layers", 3, "--width", 96).code == 0
    assert_close(load(tmp_path / "big", "cpu").logits("The miller"), load(base, "cpu").logits("The miller"))
    flags = ("--data", base.with_name("data"), "--steps", 30, "--batch-size", 4, *QUICK)
    result = snug("train", "--init", tmp_path / "big", "--out", tmp_path / "run", *flags).json
    assert result["val_loss"] < snug("info", base, "--json").json["stages"][0]["position"]["val_loss"]
    assert open_model(str(tmp_path / "run")).weight("model.layers.2.mlp.down_proj.weight").std(0).all()
