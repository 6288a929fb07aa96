"""Train a model of your own with snuglm's step meter and checkpoint store.

    python examples/own_model.py --steps 100
    python examples/own_model.py --steps 200    # continues at step 101

Stop it at any moment: the same command picks up from the last checkpoint.
"""

import argparse
import sys

import torch
import torch.nn.functional as F
from torch import nn

from snuglm import CheckpointStore, StepMeter


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    best = str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    parser.add_argument("--steps", type=positive, default=100, help="train up to this step")
    parser.add_argument("--batch-size", type=positive, default=128, help="examples per step")
    parser.add_argument("--inputs", type=positive, default=64, help="features of an example")
    parser.add_argument("--hidden", type=positive, default=256, help="width of the hidden layers")
    parser.add_argument("--classes", type=positive, default=10, help="classes to tell apart")
    parser.add_argument("--lr", type=float, default=0.001, help="AdamW's learning rate")
    parser.add_argument("--checkpoint", default="runs/own-model", help="folder of checkpoints")
    parser.add_argument("--save-every", type=positive, default=50, help="steps between checkpoints")
    parser.add_argument("--device", default=best, choices=sorted({best, "cpu"}), help="where to train")
    flags = parser.parse_args()
    if not flags.lr >= 0:
        parser.error("--lr must be at least 0")
    return flags


def batch(step: int, flags: argparse.Namespace) -> tuple[torch.Tensor, torch.Tensor]:
    """Random points, labelled by a fixed rule that the model has to find.

    The batch depends on the step alone, so a resumed run sees the same data with no loader state to save.
    """
    rule = torch.randn(flags.inputs, flags.classes, generator=torch.Generator().manual_seed(0))
    points = torch.randn(flags.batch_size, flags.inputs, generator=torch.Generator().manual_seed(step))
    return points.to(flags.device), (points @ rule).argmax(dim=1).to(flags.device)


def main() -> None:
    flags = parse_flags()
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(flags.inputs, flags.hidden),
        nn.GELU(),
        nn.Linear(flags.hidden, flags.hidden),
        nn.GELU(),
        nn.Linear(flags.hidden, flags.classes),
    ).to(flags.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=flags.lr)

    # load() restores the weights and AdamW's moments in place, and returns their step: 0 for a new folder.
    try:
        store = CheckpointStore(flags.checkpoint, model, optimizer)
        done = store.load()
    except Exception as error:  # Such as a checkpoint of other sizes. The message names the remedy.
        sys.exit(f"error: {error}")
    if done:
        print(f"Resumed from step {done}.")
        # The optimizer's state includes its old rate; today's flag should win.
        optimizer.param_groups[0]["lr"] = flags.lr

    meter = StepMeter(flags.device)
    for step in range(done + 1, flags.steps + 1):
        points, labels = batch(step, flags)
        # The meter waits for the device on entry and exit, so the time is that of the work, not its launch.
        with meter.step() as reading:
            loss = F.cross_entropy(model(points), labels)
            meter.sample()  # Memory is highest here, and CPUs and Macs have no peak counter.
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        memory = reading.peak_bytes / 2**20
        print(
            f"step {step:5}  loss {loss.item():.4f}  time {reading.step_ms:6.2f} ms  memory {memory:.1f} MiB"
        )
        if step % flags.save_every == 0 or step == flags.steps:
            print(f"Saved {store.save(step)}.", flush=True)


if __name__ == "__main__":
    main()
