"""The peer: a transformers Qwen3 under fused AdamW, on snuglm's prepared data. Prints one JSON object.

    python benchmarks/baseline.py DATA --seconds 60 [--layers 2 --width 64 --lr 2e-3 ...]

It gets the same warm-up, hold and decay, and the same clipping. Its start-up is not counted against it.
"""

import argparse
import json
import math
import statistics
import time

import numpy as np
import torch
import transformers

from snuglm.config.shape import Shape
from snuglm.data.batches import TextBatches
from snuglm.data.shards import Dataset
from snuglm.runtime import policy
from snuglm.runtime.detect import detect
from snuglm.runtime.device import DTYPES, activate
from snuglm.runtime.meter import StepMeter


def build(options: argparse.Namespace, vocab_size: int) -> torch.nn.Module:
    shape = Shape(preset=options.preset, layers=options.layers, width=options.width, context=options.context)
    spec = shape.resolve(vocab_size)
    config = transformers.Qwen3Config(
        vocab_size=vocab_size,
        hidden_size=spec.width,
        intermediate_size=spec.mlp,
        num_hidden_layers=spec.layers,
        num_attention_heads=spec.heads,
        num_key_value_heads=spec.kv_heads,
        head_dim=spec.head_dim,
        max_position_embeddings=spec.context,
        tie_word_embeddings=spec.tie,
        use_cache=False,
    )
    torch.manual_seed(0)
    return transformers.Qwen3ForCausalLM(config).train()


@torch.no_grad()
def bits_per_byte(model: torch.nn.Module, batches: TextBatches, device: torch.device) -> float:
    nats, size, tokenizer = 0.0, 0, batches.dataset.tokenizer
    for example in batches.validation(batches.dataset.val.tokens):
        tokens, scored = torch.from_numpy(example.tokens).to(device), example.trained[1:]
        losses = torch.nn.functional.cross_entropy(
            model(tokens[None, :-1]).logits[0], tokens[1:], reduction="none"
        )
        nats += losses.cpu()[scored].sum().item()
        size += sum(len(tokenizer.token_bytes(token)) for token in example.tokens[1:].tolist())
    return nats / math.log(2) / size


def main(options: argparse.Namespace) -> dict:
    hardware, dataset = detect(options.device), Dataset.open(options.data)
    device, precision = activate(hardware), policy.precision(hardware)[0]
    model = build(options, dataset.vocab_size).to(device)
    forward = torch.compile(model) if options.compile else model
    optimizer = torch.optim.AdamW(model.parameters(), options.lr, (0.9, 0.95), weight_decay=0.1, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")
    batches = TextBatches(dataset, options.batch_size, options.context, 0)
    meter, seconds, progress = StepMeter(device), [], 0.0
    while progress < 1:
        step = len(seconds) + 1
        optimizer.param_groups[0]["lr"] = options.lr * min(1, step / 50) * min(1, (1 - progress) / 0.65)
        with meter.step() as reading:
            tokens = torch.from_numpy(np.stack([example.tokens for example in batches.batch(step)])).to(
                device
            )
            inputs, targets = tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
            with torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32"):
                loss = forward(inputs, labels=inputs, shift_labels=targets).loss
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        seconds.append(reading.step_ms / 1000)
        if step == 1:
            began = time.perf_counter()
        progress = step / options.steps if options.steps else (time.perf_counter() - began) / options.seconds
    return {
        "step": len(seconds),
        "parameters": model.num_parameters(),
        "tokens_per_second": options.batch_size * options.context / statistics.median(seconds[1:]),
        "peak_memory_bytes": meter.peak_memory_bytes,
        "val_bpb": None if options.steps else bits_per_byte(model, batches, device),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    length = parser.add_mutually_exclusive_group(required=True)
    length.add_argument("--seconds", type=float)
    length.add_argument("--steps", type=int, help="Only time the step.")
    parser.add_argument("--preset")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--width", type=int)
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--lr", type=float, default=2e-3)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--compile", action="store_true")
    print(json.dumps(main(parser.parse_args())))
