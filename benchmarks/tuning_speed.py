"""How much of a LoRA step's speed is left when the frozen weights are streamed, or in 4 bits?

    python benchmarks/tuning_speed.py [--shape 8b] [--precision fp32] [--device cuda] [--folder KEPT]

The variants take their steps in turns, and each ratio is the median of its rounds. "cold" drops the
model's files from the page cache before forward and again before backward, so all is read from the disk.
Targets, from 512 tokens a pass: streamed at 0.85 of resident, and NF4 at 0.8 of dense.
"""

import argparse
import contextlib
import dataclasses
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from random_models import LLAMA_8B, write_model
from running import verdict

from snuglm.config.execution import Execution
from snuglm.config.recipe import Recipe
from snuglm.data.batches import SyntheticBatches
from snuglm.engine.engine import Engine
from snuglm.runtime import policy
from snuglm.runtime.detect import detect
from snuglm.runtime.device import synchronise
from snuglm.runtime.host import prepare_environment
from snuglm.weights.locate import open_model

# A few of the blocks, with the head cut to the share of the step that it has in the whole model.
SHAPES = {
    "8b": LLAMA_8B | {"num_hidden_layers": 2, "vocab_size": 8192},
    "1.7b": LLAMA_8B
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 32}
    | {"num_hidden_layers": 4, "vocab_size": 8192},
    "135m": LLAMA_8B
    | {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    | {"num_hidden_layers": 5, "vocab_size": 8192},
}
STREAMED_TARGET, NF4_TARGET = 0.85, 0.8
# By name: NF4 or not, where the weights wait, what it is compared with, and the target.
VARIANTS = {
    "resident": (False, "none", "resident", None),
    "host": (False, "host", "resident", STREAMED_TARGET),
    "disk": (False, "disk", "resident", STREAMED_TARGET),
    "disk, cold": (False, "disk", "resident", STREAMED_TARGET),
    "nf4": (True, "none", "resident", NF4_TARGET),
    "nf4, host": (True, "host", "nf4", STREAMED_TARGET),
    "nf4, disk": (True, "disk", "nf4", STREAMED_TARGET),
    "nf4, disk, cold": (True, "disk", "nf4", STREAMED_TARGET),
}


@contextlib.contextmanager
def cold(files: list[Path]) -> Iterator[None]:
    for file in files:
        with file.open("rb") as opened:
            os.fsync(opened.fileno())  # Pages that are not yet written would stay.
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    yield


def seconds_of_step(engine: Engine, tokens: int, step: int) -> tuple[float, float]:
    """By the clock, and of the processor in all threads."""
    batch = engine.load(SyntheticBatches(engine.model.spec.vocab_size, 1, tokens, 0).batch(step), step)
    began, used = time.perf_counter(), time.process_time()
    engine.step(batch, step)
    synchronise(engine.device)
    return time.perf_counter() - began, time.process_time() - used


def compare(folder: Path, options: argparse.Namespace) -> None:
    os.environ["SNUG_CACHE"] = str(folder / "cache")
    base = open_model(str(write_model(folder / options.shape, SHAPES[options.shape])))
    hardware = detect(options.device)
    precision = policy.precision(hardware, options.precision)[0]
    engines, files = {}, []
    for name, (nf4, offload, *_) in VARIANTS.items():
        if (offload == "host" and hardware.is_cpu) or ("cold" in name and not hasattr(os, "posix_fadvise")):
            continue
        recipe = Recipe(1, options.tokens, steps=100, optimizer="adamw", lora_rank=16)
        recipe = dataclasses.replace(recipe, base_dtype="nf4" if nf4 else precision)
        execution = Execution(1, hardware.device, precision, precision, offload=offload)
        engines[name] = Engine(base.spec, recipe, execution, hardware, weights=base.weight, base=base)
        if "cold" in name:
            engines[name].phase = lambda phase: cold([] if phase == "optimizer" else files)
    files += [*base.folder.glob("*.safetensors"), *(folder / "cache").rglob("*.bin")]

    rounds = []
    for step in range(1, options.rounds + 2):
        rounds.append({})
        for name, engine in engines.items():
            if engine.execution.offload == "disk" and "cold" not in name:
                for file in files:
                    file.read_bytes()  # Back into the page cache.
            rounds[-1][name] = seconds_of_step(engine, options.tokens, step)
    del rounds[0]  # It learns the order of the pieces, and prepares the kernels.

    print(f"{options.shape} in {precision}, {options.tokens} tokens a pass, on {hardware.name}")
    for name in engines:
        *_, against, target = VARIANTS[name]
        line = f"{name:16}{statistics.median(each[name][0] for each in rounds):7.3f} s"
        clock, used = (
            statistics.median(each[against][at] / each[name][at] for each in rounds) for at in (0, 1)
        )
        if target:
            line += f"  {clock:.2f} of {against} ({used:.2f} by processor time): {verdict(clock >= target)}"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", default="1.7b", choices=SHAPES)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--precision", default="auto", choices=("auto", "fp32", "bf16", "fp16"))
    parser.add_argument("--device", default="auto")
    parser.add_argument("--folder", type=Path, help="Keep the random model here. Not on a RAM disk.")
    options = parser.parse_args()
    prepare_environment()
    with tempfile.TemporaryDirectory() as scratch:
        compare(options.folder or Path(scratch), options)


if __name__ == "__main__":
    main()
