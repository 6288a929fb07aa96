"""Tokens of a chat template that the model has never learned, and other choices of what to adapt."""

import peft
import pytest
import torch
import transformers
from frozen_support import small_pieces
from models import (
    assert_close,
    in_transformers,
    logits_of,
    reference_model,
    small_tokenizer,
    some_ids,
    write_rows,
)
from support import prose, snug

import snuglm
from snuglm.weights.locate import open_model
from snuglm.weights.new_tokens import untrained_tokens

TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<stop>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
FIRST = small_tokenizer().vocab_size
TURN, STOP, SPARE = range(FIRST, FIRST + 3)


def with_template(folder, kind, rows):
    model = reference_model(folder, kind, vocab_size=rows)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<turn>", "<stop>", "<spare>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return model


def sft(folder, *flags):
    rows = write_rows(folder / "rows.jsonl", [{"prompt": f"{n}?", "response": prose(n, 1)} for n in range(8)])
    line = ["sft", "--init", folder / "model", "--data", rows, "--out", folder / "run", "--device", "cpu"]
    return snug(
        *line, "--steps", 3, "--batch-size", 2, "--lora-rank", 2, "--lr", 0.02, "--precision", "fp32", *flags
    )


def test_a_row_is_untrained_if_it_is_zero_or_like_an_unused_one(tmp_path):
    model = with_template(tmp_path, "llama", SPARE + 1)
    assert untrained_tokens(open_model(str(tmp_path))) == ()
    model.get_input_embeddings().weight[TURN] = 0
    model.lm_head.weight[STOP] = model.lm_head.weight[SPARE]
    model.save_pretrained(tmp_path)
    assert untrained_tokens(open_model(str(tmp_path))) == (TURN, STOP)


@pytest.mark.parametrize(("kind", "offload"), [("llama", "disk"), ("qwen3-tied", "none")])
def test_new_tokens_are_learned_and_exported_as_peft_would(tmp_path, kind, offload):
    with_template(tmp_path / "model", kind, FIRST)
    with small_pieces():
        outcome = sft(
            tmp_path, "--offload", offload, "--lora-alpha", 3, "--lora-targets", "q_proj", "down_proj"
        )
    assert outcome.code == 0 and "<turn> <stop>" in outcome.err, outcome.err
    for format in ("hf", "peft"):
        line = ["export", tmp_path / "run", "--out", tmp_path / format, "--format", format, "--dtype", "fp32"]
        assert snug(*line).code == 0
    ids, merged = [TURN, *some_ids(10), STOP], in_transformers(tmp_path / "hf")
    base = in_transformers(tmp_path / "model")
    for table in ("get_input_embeddings", "get_output_embeddings"):
        old, new = getattr(base, table)().weight, getattr(merged, table)().weight
        assert torch.equal(new[:FIRST], old) and len(new) == STOP + 1
        assert (new[FIRST:] - old.mean(0)).abs().amax(1).min() > 1e-3
    base.resize_token_embeddings(STOP + 1, mean_resizing=False)
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "peft").requires_grad_(False)
    config = adapted.peft_config["default"]
    assert (config.lora_alpha, config.target_modules) == (3, {"q_proj", "down_proj"})
    assert_close(logits_of(adapted, ids), logits_of(merged, ids))
    streamed = snuglm.load(tmp_path / "run", device="cpu", dtype="fp32", offload="disk")
    assert_close(streamed.logits(ids), logits_of(merged, ids))


def test_plan_knows_that_learned_tokens_take_backward_through_every_block(tmp_path):
    def plan(name, *flags):
        line = ["plan", "--init", tmp_path / name, "--gpu", "T4", "--context", 32, "--batch-size", 8]
        return snug(*line, "--lora-rank", 2, "--json", *flags).json

    with_template(tmp_path / "new", "llama", FIRST)
    with_template(tmp_path / "known", "llama", SPARE + 1)
    last = ("--lora-layers", 1)
    new, known, declined = (
        plan("new", *last),
        plan("known", *last),
        plan("new", *last, "--lora-tokens", "none"),
    )
    assert new["memory"]["activations"] == plan("new")["memory"]["activations"]
    assert "<turn> <stop>" in new["reasons"]["lora_tokens"]
    assert new["recipe"]["lora_token_ids"] == [TURN, STOP]
    for shallow in (known, declined):
        assert shallow["memory"]["activations"] < new["memory"]["activations"]
        assert "lora_tokens" not in shallow["reasons"]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (("--lora-tokens", "two words"), "is not one token"),
        (("--lora-targets", "query"), "Choose from: q_proj"),
    ],
)
def test_a_name_that_the_model_lacks_is_refused(tmp_path, flags, said):
    reference_model(tmp_path / "model", "llama")
    outcome = sft(tmp_path, *flags)
    assert outcome.code == 2 and said in outcome.err
