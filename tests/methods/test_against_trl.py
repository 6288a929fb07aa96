"""A step of a real run, taken again by TRL's trainers from the same weights and on the same batch."""

from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
import trl
from datasets import Dataset
from feedback import write_pairs, write_prompts
from runs import FP32, metrics
from support import snug

from snuglm.engine.engine import Engine

pytestmark = [pytest.mark.usefixtures("in_this_process"), pytest.mark.filterwarnings("ignore")]
# By then the adapter is no longer zero.
STEP = 3
ON_CPU = {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False}


@pytest.fixture
def last_step(monkeypatch, tmp_path):
    """Runs `tune`, and gives the examples, the weights, the gradients and the loss of its last step."""
    seen, load, update = SimpleNamespace(), Engine.load, Engine._update

    def loading(engine, examples, *others):
        seen.examples = examples
        return load(engine, examples, *others)

    def updating(engine, *others):
        seen.weights = {name: each.detach().clone() for name, each in engine.parameters.items()}
        seen.grads = {name: each.grad.clone() for name, each in engine.parameters.items()}
        return update(engine, *others)

    monkeypatch.setattr(Engine, "load", loading)
    monkeypatch.setattr(Engine, "_update", updating)

    def run(*arguments):
        flags = ["--out", tmp_path / "run", "--steps", 10, "--until-step", STEP, "--lr", 0.01, *FP32]
        found = snug("tune", *arguments, *flags)
        assert found.code == 0, found.err
        seen.loss = metrics(tmp_path / "run")[-1]["loss"]
        return seen

    return run


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def adapter():
    return peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")


def trained(model):
    """By our names."""
    found = {name: each for name, each in model.named_parameters() if each.requires_grad}
    renamed = {"base_model.model.": "", "lora_A.default.weight": "lora_a", "lora_B.default.weight": "lora_b"}
    for theirs, ours in renamed.items():
        found = {name.replace(theirs, ours): each for name, each in found.items()}
    return found


def assert_same_step(trainer, seen, loss_of):
    theirs = trained(trainer.model)
    assert theirs.keys() == seen.weights.keys()
    for name, parameter in theirs.items():
        parameter.data.copy_(seen.weights[name])
    trainer.model.train()
    loss = loss_of()
    loss.backward()
    assert seen.loss == pytest.approx(loss.item(), abs=2e-5)
    for name, parameter in theirs.items():
        assert (seen.grads[name] - parameter.grad).norm() < 2e-4 * parameter.grad.norm(), name


def parted(example):
    return example.tokens[~example.trained].tolist(), example.tokens[example.trained].tolist()


@pytest.mark.parametrize(
    ("flags", "beta", "likelihood"),
    [
        (["--likelihood-weight", 0], 0.1, 0),
        (["--beta", 0.3, "--likelihood-weight", 0.5, "--micro-batch", 1], 0.3, 0.5),
        (["--full", "--micro-batch", 3], 0.1, 0.2),
    ],
)
def test_dpo(chat_model, last_step, tmp_path, flags, beta, likelihood):
    seen = last_step(chat_model, write_pairs(tmp_path), *flags)
    losses = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, likelihood]}
    trainer = trl.DPOTrainer(
        load(chat_model),
        load(chat_model) if "--full" in flags else None,
        args=trl.DPOConfig(tmp_path / "trl", beta=beta, **losses, **ON_CPU),
        train_dataset=Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}]),
        processing_class=transformers.AutoTokenizer.from_pretrained(chat_model),
        peft_config=None if "--full" in flags else adapter(),
    )
    sides = list(map(parted, seen.examples))
    batch = trainer.data_collator(
        [
            {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}
            for (prompt, chosen), (_, rejected) in zip(sides[::2], sides[1::2], strict=True)
        ]
    )
    assert_same_step(trainer, seen, lambda: trainer.compute_loss(trainer.model, batch))


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ([], {}),
        (["--beta", 0.2, "--temperature", 1.3, "--micro-batch", 2], {"beta": 0.2, "temperature": 1.3}),
        (["--full"], {}),
    ],
)
def test_grpo(chat_model, last_step, tmp_path, flags, options):
    prompts, rewards = write_prompts(tmp_path)
    named = ["--reward", f"{rewards}:vowels", "--reward", f"{rewards}:short", "--reward-weights", 1, 0.5]
    sizes = ["--group-size", 4, "--batch-size", 12, "--max-tokens", 9]
    seen = last_step(chat_model, prompts, *named, *sizes, *flags)
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_model)
    asked, replies = zip(*map(parted, seen.examples), strict=True)
    texts = [tokenizer.decode(reply, skip_special_tokens=True) for reply in replies]

    def vowels(**_):
        return [sum(letter in "aeiou" for letter in text) / 8 for text in texts]

    def short(**_):
        return [-len(text.encode("ascii", "ignore")) / 40 for text in texts]

    trainer = trl.GRPOTrainer(
        load(chat_model),
        [vowels, short],
        args=trl.GRPOConfig(
            tmp_path / "trl",
            num_generations=4,
            per_device_train_batch_size=12,
            reward_weights=[1, 0.5],
            **options,
            **ON_CPU,
        ),
        train_dataset=Dataset.from_list([{"prompt": "a"}]),
        processing_class=tokenizer,
        peft_config=None if "--full" in flags else adapter(),
    )
    trainer._generate_single_turn = lambda *_, **__: (list(replies), None, None)
    trainer.current_gradient_accumulation_steps = 1

    def loss():
        batch = trainer._generate_and_score_completions([{"prompt": tokenizer.decode(ids)} for ids in asked])
        kept = zip(batch["prompt_ids"], batch["prompt_mask"].bool(), strict=True)
        assert [ids[mask].tolist() for ids, mask in kept] == list(asked)
        return trainer.compute_loss(trainer.model, batch)

    assert_same_step(trainer, seen, loss)
