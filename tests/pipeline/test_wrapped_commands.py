"""Each command on a family that transformers runs: a hybrid of convolutions and attention, with experts."""

import pytest
import tiny_families as tiny
import torch
import torch.nn.functional as F
import transformers
from models import in_transformers, logits_of, small_tokenizer
from runs import FP32
from support import prose, snug

GREEDY = ["--temperature", 0, "--max-tokens", 8, "--device", "cpu", "--json"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wrapped") / "model"
    tiny.tiny_model(folder, "lfm2_moe", eos_token_id=small_tokenizer().eos_id, tie_word_embeddings=False)
    return folder


def continued(folder, ids, **options):
    made = in_transformers(folder).generate(torch.tensor([ids]), do_sample=False, max_new_tokens=8, **options)
    reply = made[0, len(ids) :].tolist()
    assert len(set(reply)) > 1
    return small_tokenizer().decode(reply)


def test_generate_and_chat_give_the_greedy_text_of_transformers(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    found = snug("generate", folder, "--prompt", "The miller", *GREEDY).json
    assert found["text"] == continued(folder, tokenizer("The miller")["input_ids"])
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "Who?"}], add_generation_prompt=True)
    ends = [tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids("<|im_end|>")]
    expected = continued(folder, ids["input_ids"], eos_token_id=ends)
    assert snug("chat", folder, "--prompt", "Who?", *GREEDY).json["text"] == expected


def test_eval_gives_the_loss_of_transformers(folder, tmp_path):
    reference, total = in_transformers(folder), 0.0
    for number in (1, 2, 3):
        (tmp_path / f"{number}.txt").write_text(prose(number, number))
        ids = [small_tokenizer().start_id, *small_tokenizer().encode(prose(number, number))]
        total += F.cross_entropy(logits_of(reference, ids[:-1]), torch.tensor(ids[1:]), reduction="sum")
    found = snug("eval", folder, "--text", tmp_path, "--device", "cpu", "--json").json
    assert found["loss"] == pytest.approx(float(total) / found["tokens"], rel=1e-4)


def test_info_describes_it_and_grow_refuses_it(folder, tmp_path):
    info = snug("info", folder, "--json").json
    assert (info["architecture"], info["parameters"]) == (
        "lfm2_moe",
        in_transformers(folder).num_parameters(),
    )
    outcome = snug("grow", folder, "--layers", 8, "--out", tmp_path / "grown")
    assert outcome.code == 2 and "not this lfm2_moe" in outcome.err
    assert not (tmp_path / "grown").exists()


def test_train_goes_on_from_it(folder, prose_folder, tmp_path):
    assert snug("prepare", prose_folder, "--tokenizer", folder, "--out", tmp_path / "data").code == 0
    train = ["train", "--init", folder, "--data", tmp_path / "data", "--out", tmp_path / "run", *FP32]
    train += ["--steps", 4, "--context", 16, "--batch-size", 4, "--device", "cpu", "--json"]
    refused = snug(*train, "--dropout", 0.1)
    assert refused.code == 2 and "--dropout" in refused.err
    assert snug(*train).code == 0
    text = ["--text", prose_folder / "0.txt", "--context", 64, "--json"]
    assert snug("eval", tmp_path / "run", *text).json["loss"] < snug("eval", folder, *text).json["loss"]
