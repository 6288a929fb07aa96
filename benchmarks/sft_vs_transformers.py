"""Is a LoRA step 1.5 times as fast as peft's, and 3 times under a long system message?
A family that transformers runs must be no slower.

    python benchmarks/sft_vs_transformers.py CONVERSATIONS [--precision bf16] [--their-micro-batches 1 4]
    python benchmarks/sft_vs_transformers.py [CONVERSATIONS] --shared

Each side runs in its own process, on the same batches, in one precision, with AdamW and adapters
on every projection. They take turns step by step, and the first step is left out. `snug sft` chooses its own
settings. transformers gets padded micro-batches of like length, of each size, and computes logits for the
replies only; its fastest counts. --unsloth names an interpreter that has Unsloth, tried at the first size.
"""

import argparse
import contextlib
import json
import resource
import runpy
import sys
import tempfile
import time
from pathlib import Path

from running import GIB, verdict
from turns import end_turn, side, wait_for_turn

RATE, SEED = 1e-3, 0
TASKS = runpy.run_path(str(Path(__file__).parents[1] / "examples/tasks.py"))


def write_shared(path: Path, data: str | None) -> str:
    """The rows of a JSONL file, or short tickets, under a system message of about 250 tokens."""
    teams = [f"{team}: {about.replace('|', ', ')}." for team, (about, _) in TASKS["TEAMS"].items()]
    system = " ".join(
        ["Name the team that should get the ticket.", *(f"Choose {each} Say nothing else." for each in teams)]
    )
    rows = [{"prompt": text, "reply": team} for text, team in TASKS["rows_of"]("tickets", 300, 0)]
    if data:
        rows = list(map(json.loads, Path(data).read_bytes().splitlines()))
    path.write_text("".join(json.dumps(row | {"system": system}) + "\n" for row in rows))
    return str(path)


def write_batches(options: argparse.Namespace) -> list[int]:
    """For the peers. Returns each one's tokens."""
    from snuglm.data.chat.batches import ChatBatches, default_context, load_chat_data
    from snuglm.data.chat.encoding import Encoding
    from snuglm.data.chat.renderer import chat_tokenizer
    from snuglm.weights.locate import open_model

    stored = open_model(options.model)
    encoding = Encoding(default_context(stored.spec))
    data = load_chat_data([options.data], [], chat_tokenizer(stored.tokenizer), encoding)
    batches = [ChatBatches(data, options.batch_size, SEED).batch(step + 1) for step in range(options.steps)]
    plain = [[(each.tokens.tolist(), each.trained.tolist()) for each in batch] for batch in batches]
    (options.scratch / "batches.json").write_text(json.dumps(plain))
    return [sum(len(each.tokens) - 1 for each in batch) for batch in batches]


def peak_memory(device: str) -> int:
    """Without snuglm, which Unsloth's interpreter need not have."""
    import torch

    if device in ("cuda", "xpu"):
        return torch.accelerator.max_memory_reserved()
    if device == "mps":
        return torch.mps.driver_allocated_memory()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def with_snuglm(options: argparse.Namespace) -> None:
    import snuglm
    from snuglm.core.events import silent
    from snuglm.runtime.host import prepare_environment

    prepare_environment()
    from snuglm.training.loop import Loop

    step = Loop._step

    def in_turn(loop: Loop) -> dict:
        began, row = time.perf_counter(), step(loop)
        end_turn(time.perf_counter() - began, row["loss"], peak_memory(options.device))
        wait_for_turn()
        return row

    Loop._step = in_turn
    flags = {"steps": 1000, "batch_size": options.batch_size, "lr": RATE, "seed": SEED, "eval_every": 0}
    flags |= {
        "device": options.device,
        "nproc": 1,
        "precision": options.precision,
        "base_dtype": options.precision,
    }
    flags |= {"lora_rank": options.rank, "lora_tokens": ["none"], "out": options.scratch / "run"}
    Loop._score = lambda loop, final: None  # The peers score nothing before they begin.
    snuglm.sft(options.model, options.data, report=silent, **flags)


def peer_model(options: argparse.Namespace, library: str) -> object:
    if library == "unsloth":
        from unsloth import FastLanguageModel  # Before transformers, which it patches.
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    dtype = torch.bfloat16 if options.precision == "bf16" else torch.float32
    sizes = {"r": options.rank, "lora_alpha": 2 * options.rank}
    if library == "unsloth":
        base = FastLanguageModel.from_pretrained(options.model, dtype=dtype, load_in_4bit=False)[0]
        return FastLanguageModel.get_peft_model(base, **sizes, use_gradient_checkpointing=False)
    base = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    return peft.get_peft_model(base, peft.LoraConfig(**sizes, target_modules="all-linear"))


def with_peer(options: argparse.Namespace, library: str, size: int) -> None:
    model = peer_model(options, library).to(options.device).train(library == "unsloth")  # Without dropout.
    import torch
    import torch.nn.functional as F
    from torch.nn.utils.rnn import pad_sequence

    base, weights = model.get_base_model(), [weight for weight in model.parameters() if weight.requires_grad]
    scaling = getattr(base.config, "logits_scaling", 1)  # Granite's.
    optimizer = torch.optim.AdamW(weights, lr=RATE, fused=True)
    for batch in json.loads((options.scratch / "batches.json").read_text()):
        began, targets, total = time.perf_counter(), sum(sum(marks[1:]) for _, marks in batch), 0.0
        batch.sort(key=lambda example: len(example[0]))
        for part in (batch[start : start + size] for start in range(0, len(batch), size)):
            ids, marks = (pad_sequence([*map(torch.tensor, each)], True) for each in zip(*part, strict=True))
            ids, marks = ids.to(options.device), marks.to(options.device)
            with torch.autocast(options.device, torch.bfloat16, enabled=options.precision == "bf16"):
                # Padding comes last, so the causal mask is all that it needs.
                hidden = base.base_model(ids[:, :-1], use_cache=False).last_hidden_state
                logits = base.get_output_embeddings()(hidden[marks[:, 1:]] / scaling)
            loss = F.cross_entropy(logits.float(), ids[:, 1:][marks[:, 1:]], reduction="sum") / targets
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        total = float(total)
        torch.zeros(1, device=options.device).item()  # Waits for the update.
        end_turn(time.perf_counter() - began, total, peak_memory(options.device))
        wait_for_turn()


def compare(options: argparse.Namespace) -> None:
    from snuglm.weights.locate import open_model

    tokens = write_batches(options)
    pythons = {"snuglm": sys.executable} | {
        f"peft {rows}": sys.executable for rows in options.their_micro_batches
    }
    if options.unsloth:
        pythons |= {f"unsloth {rows}": options.unsloth for rows in options.their_micro_batches[:1]}
    with contextlib.ExitStack() as stack:
        sides = {
            name: stack.enter_context(
                side(
                    [python, *sys.argv, "--side", name, "--scratch", options.scratch],
                    {"TORCHDYNAMO_DISABLE": "1"},
                )
            )
            for name, python in pythons.items()
        }
        turns = [{name: step() for name, step in sides.items()} for _ in tokens]
    speeds = {name: sum(tokens[1:]) / sum(turn[name][0] for turn in turns[1:]) for name in sides}
    peaks = {name: turns[-1][name][2] for name in sides}
    for name in sides:
        size, loss = peaks[name] / GIB, turns[0][name][1]
        print(f"{name:12}{speeds[name]:6.0f} tokens/s, {size:.2f} GiB, first loss {loss:.4f}")
    lead = 1 if open_model(options.model).spec.foreign else 3 if options.shared else 1.5
    for library, aim in (("peft", lead), ("unsloth", 1)):
        if names := [name for name in sides if name.startswith(library)]:
            speed = speeds["snuglm"] / max(speeds[name] for name in names)
            memory = peaks["snuglm"] / min(peaks[name] for name in names)
            met = verdict(speed >= aim and memory < 1)
            print(f"{speed:.2f} times the speed of {library}, in {memory:.0%} of its least memory: {met}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", nargs="?", help="Conversations, such as GSM8K's test.jsonl.")
    parser.add_argument("--shared", action="store_true", help="Puts a long system message on the rows.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", choices=("cpu", "cuda", "mps", "xpu"), default="cpu")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--their-micro-batches", type=int, nargs="+", default=(2, 1, 4, 8))
    parser.add_argument("--unsloth", metavar="PYTHON", help="It gets the first of their micro-batches.")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not (options.data or options.shared):
        parser.error("Give a file of conversations, or --shared.")
    if not options.side:
        with tempfile.TemporaryDirectory() as scratch:
            options.scratch = Path(scratch)
            if options.shared:
                options.data = write_shared(Path(scratch, "rows.jsonl"), options.data)
            return compare(options)
    options.data = options.scratch / "rows.jsonl" if options.shared else options.data
    wait_for_turn()
    library, _, rows = options.side.partition(" ")
    return with_peer(options, library, int(rows)) if rows else with_snuglm(options)


if __name__ == "__main__":
    main()
