"""Does `snug tune`, with no flags, reach a held-out score in a third of the time of TRL's SFTTrainer?

    python benchmarks/tune_vs_trl.py [TASK...] [--sweep 1e-3x4 2e-3x8 ...] [--device cuda] [--model MODEL]

snuglm's time is the whole command's, scoring and export included. The score to reach is its export's on
fresh rows, judged by transformers, or 95% if that is less. TRL tunes the same adapters in the same precision
on all 300 rows, at each RATExBATCH of the sweep. It is stopped the moment that it has the score on those
same rows, which no user could do, and the looking is not counted. Its start-up is.
"""

import argparse
import json
import os
import runpy
import sys
import tempfile
import time
from pathlib import Path

import psutil
from running import measured, snug, verdict

TASKS = runpy.run_path(str(Path(__file__).parents[1] / "examples/tasks.py"))
MODEL, ROWS, FRESH, ENOUGH = "HuggingFaceTB/SmolLM2-135M-Instruct", 300, 60, 0.95
ROWS_BETWEEN_LOOKS, JUDGED_AT_ONCE = 32, 6


def conversations(rows: list[tuple[str, str]]) -> list[dict]:
    return [
        {
            "prompt": [{"role": "user", "content": prompt}],
            "completion": [{"role": "assistant", "content": reply}],
        }
        for prompt, reply in rows
    ]


def share_right(model: object, name: str, task: str, least: float = 0.0) -> float:
    """A greedy reply is right if each of its tokens is the likeliest. 0 once `least` is out of reach."""
    import torch
    from transformers import AutoTokenizer

    tokenizer, seen, wrong = AutoTokenizer.from_pretrained(name), dict(TASKS["rows_of"](task, ROWS, 0)), 0
    fresh = conversations([row for row in TASKS["rows_of"](task, 3 * FRESH, 1) if row[0] not in seen][:FRESH])
    for first in range(0, FRESH, JUDGED_AT_ONCE):
        rows = fresh[first : first + JUDGED_AT_ONCE]
        asked = tokenizer.apply_chat_template([row["prompt"] for row in rows], add_generation_prompt=True)
        replies = [
            [*tokenizer.encode(row["completion"][0]["content"]), tokenizer.eos_token_id] for row in rows
        ]
        whole = [torch.tensor(a + b) for a, b in zip(asked["input_ids"], replies, strict=True)]
        with torch.no_grad():
            hidden = model.model(
                torch.nn.utils.rnn.pad_sequence(whole, True).to(model.device)
            ).last_hidden_state
            for states, ids, reply in zip(hidden, whole, replies, strict=True):
                wrong += model.lm_head(states[: len(ids) - 1][-len(reply) :]).argmax(-1).tolist() != reply
        if FRESH - wrong < round(least * FRESH):
            return 0.0
    return 1 - wrong / FRESH


def with_trl(
    name: str,
    task: str,
    rate: float,
    batch: int,
    score: float,
    most_seconds: float,
    narrow: bool,
    device: str,
) -> dict:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    origin, found = psutil.Process().create_time(), {"reached": False}

    class Judge(transformers.TrainerCallback):
        def on_step_end(
            self, args: object, state: object, control: object, model: object, **more: object
        ) -> None:
            nonlocal origin
            found.update(took=time.time() - origin, steps=state.global_step)
            if state.global_step * batch % ROWS_BETWEEN_LOOKS == 0 or found["took"] > most_seconds:
                with torch.autocast(device, torch.bfloat16, enabled=narrow):
                    found["reached"] = share_right(model.get_base_model(), name, task, score) > 0
                origin = time.time() - found["took"]
            control.should_training_stop = found["reached"] or found["took"] > most_seconds

    settings = {
        "use_cpu": device == "cpu",
        "bf16": narrow,
        "gradient_checkpointing": False,
        "report_to": "none",
    }
    settings |= {"save_strategy": "no", "disable_tqdm": True, "optim": "adamw_torch_fused"}
    settings |= {"max_steps": 2400 // batch, "warmup_steps": 3, "learning_rate": rate}
    with tempfile.TemporaryDirectory() as scratch:
        trainer = trl.SFTTrainer(
            transformers.AutoModelForCausalLM.from_pretrained(
                name, dtype=torch.bfloat16 if narrow else torch.float32
            ),
            trl.SFTConfig(scratch, per_device_train_batch_size=batch, **settings),
            train_dataset=datasets.Dataset.from_list(conversations(TASKS["rows_of"](task, ROWS, 0))),
            peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
            callbacks=[Judge()],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return found


def compare(name: str, task: str, sweep: list[str], device: str) -> None:
    from transformers import AutoModelForCausalLM

    with tempfile.TemporaryDirectory() as scratch:
        data = TASKS["write_task"](task, Path(scratch, "rows.csv"), ROWS)
        run = snug("tune", name, data, "--out", Path(scratch, "run"), "--device", device)
        score = share_right(AutoModelForCausalLM.from_pretrained(run["export"]).to(device), name, task)
    text = run["ordinary_text"]
    print(
        f"{task}: snuglm has {score:.0%} in {run['seconds']:.0f} s and {run['step']} steps; "
        f"ordinary text {text['before']:.2f} to {text['after']:.2f}",
        flush=True,
    )
    least = 3 * run["seconds"]  # Beyond that the aim is met, and nothing more is learned by waiting.
    for setting in sweep:
        rate, batch = setting.split("x")
        order = [
            name,
            task,
            float(rate),
            int(batch),
            min(score, ENOUGH),
            least,
            run["execution"]["precision"] == "bf16",
            device,
        ]
        found = measured(sys.executable, __file__, "--their-side", json.dumps(order))
        word = "reaches it in" if found["reached"] else "has not reached it after"
        print(f"  TRL at {setting} {word} {found['took']:.0f} s and {found['steps']} steps", flush=True)
        least = min(least, found["took"]) if found["reached"] else least
    met = least >= 3 * run["seconds"]
    print(f"  {'Under ' * met}{run['seconds'] / least:.2f} of TRL's time: {verdict(met)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=["tickets", "queues", "badges"], metavar="TASK")
    parser.add_argument("--sweep", nargs="+", default=["1e-3x4", "2e-3x8", "1e-3x8", "5e-4x4", "5e-4x2"])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--model", default=MODEL, help="A chat model whose replies end with its EOS token.")
    parser.add_argument("--their-side", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.their_side:
        print(json.dumps(with_trl(*options.their_side)))
        return
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # For TRL. snuglm asks for huge pages by itself.
    for task in options.tasks:
        compare(options.model, task, options.sweep, options.device)


if __name__ == "__main__":
    main()
