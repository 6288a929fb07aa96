"""The peer: a transformers Qwen3 under fused AdamW, on snuglm's prepared data. Prints one JSON object.

    python benchmarks/baseline.py DATA --seconds 60 [--layers 2 --width 64 --lr 2e-3 ...]

It gets the same warm-up, hold and decay, and the same clipping. Its start-up is not counted against it.
"""

import argparse
import json
import math
import statistics
import time
from collections.abc import Sequence

import numpy as np
import torch
import transformers

from snuglm.config.shape import Shape
from snuglm.config.spec import ModelSpec
from snuglm.data.batches import Example
from snuglm.data.text.batches import TextBatches
from snuglm.data.text.shards import Dataset
from snuglm.runtime import policy
from snuglm.runtime.detect import detect
from snuglm.runtime.device import DTYPES, activate
from snuglm.runtime.hardware import Hardware
from snuglm.runtime.meter import StepMeter


def build(spec: ModelSpec) -> torch.nn.Module:
    config = transformers.Qwen3Config(
        vocab_size=spec.vocab_size,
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


class Baseline:
    def __init__(
        self, spec: ModelSpec, hardware: Hardware, compiled: bool = False, precision: str = "auto"
    ) -> None:
        self.device, self.precision = activate(hardware), policy.precision(hardware, precision)[0]
        self.model = build(spec).to(self.device)
        self.forward = torch.compile(self.model) if compiled else self.model
        parameters = self.model.parameters()
        self.optimizer = torch.optim.AdamW(parameters, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.precision == "fp16")
        self.meter = StepMeter(self.device)

    def step(self, examples: Sequence[Example], lr: float) -> float:
        """Returns the step's seconds."""
        self.optimizer.param_groups[0]["lr"] = lr
        tokens = torch.from_numpy(np.stack([example.tokens for example in examples])).to(self.device)
        inputs, targets = tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
        with self.meter.step() as reading:
            with torch.autocast(self.device.type, DTYPES[self.precision], enabled=self.precision != "fp32"):
                loss = self.forward(inputs, labels=inputs, shift_labels=targets).loss
            self.scaler.scale(loss).backward()
            self.scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.scaler.step(self.optimizer), self.scaler.update(), self.optimizer.zero_grad()
        return reading.step_ms / 1000


def main(options: argparse.Namespace) -> dict:
    dataset = Dataset.open(options.data)
    shape = Shape(layers=options.layers, width=options.width, context=options.context)
    peer = Baseline(shape.resolve(dataset.vocab_size), detect(options.device), options.compile)
    batches = TextBatches(dataset, options.batch_size, options.context, 0)
    seconds, progress = [], 0.0
    while progress < 1:
        step = len(seconds) + 1
        lr = options.lr * min(1, step / 50) * min(1, (1 - progress) / 0.65)
        seconds.append(peer.step(batches.batch(step), lr))
        if step == 1:
            began = time.perf_counter()
        progress = (time.perf_counter() - began) / options.seconds
    return {
        "step": len(seconds),
        "parameters": peer.model.num_parameters(),
        "tokens_per_second": options.batch_size * options.context / statistics.median(seconds[1:]),
        "peak_memory_bytes": peer.meter.peak_memory_bytes,
        "val_bpb": bits_per_byte(peer.model, batches, peer.device),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--lr", type=float, default=2e-3)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--compile", action="store_true")
    print(json.dumps(main(parser.parse_args())))
