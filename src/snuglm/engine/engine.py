"""The training step. `train`, `bench`, `profile` and `plan` all run this one."""

import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snuglm.config.adapter import is_adapter
from snuglm.config.execution import Execution
from snuglm.config.recipe import Recipe
from snuglm.config.spec import ModelSpec
from snuglm.core.events import Reporter, silent
from snuglm.core.seeds import derive
from snuglm.data.batches import Example
from snuglm.engine import parallel, sampled_softmax, side_by_side
from snuglm.engine.build import build_model
from snuglm.engine.dealer import Deal, Dealer
from snuglm.engine.early_updates import EarlyUpdates
from snuglm.engine.microbatch import MicroBatch, PassLimits
from snuglm.engine.objectives import Objective
from snuglm.engine.optimizers import build_optimizers
from snuglm.engine.subtotals import Subtotals
from snuglm.engine.trimming import Trimmer
from snuglm.engine.trunk import Trunk
from snuglm.model.prefix_cache import PrefixCache
from snuglm.model.transformer import Transformer
from snuglm.model.weights import WeightSource
from snuglm.optim.base import Update, local
from snuglm.optim.scaler import LossScaler
from snuglm.runtime import policy
from snuglm.runtime.device import activate
from snuglm.runtime.group import Group
from snuglm.runtime.hardware import Hardware
from snuglm.runtime.host import tune_allocator
from snuglm.runtime.lanes import in_lanes
from snuglm.runtime.meter import StepMeter
from snuglm.store.checkpoint import STATE, Checkpoint
from snuglm.weights.stored import StoredModel

Phase = Callable[[str], contextlib.AbstractContextManager[Any]]
SCALER, METHOD = f"{STATE}loss_scaler/", f"{STATE}method/"


@dataclass(frozen=True)
class Batch:
    """A batch on its way to the device. The counts are of the whole batch, over all processes."""

    deal: Deal
    divisor: int
    tokens: int

    @property
    def parts(self) -> list[MicroBatch]:
        return self.deal.parts

    @property
    def lanes(self) -> side_by_side.Passes:
        """The parts again, if they run side by side."""
        return self.deal.lanes if len(self.deal.lanes) > 1 else ()


@dataclass(frozen=True)
class StepResult:
    """Still on the device: reading any of these waits for the step."""

    loss: Tensor
    grad_norm: Tensor
    applied: Tensor  # 1, or 0 if a gradient was not finite.
    known: Tensor  # 1 if the loss was under the recipe's `known_nats`. The norm is then 0.


class Engine:
    """A model on its devices with its optimizers. With several processes, all must make the same calls."""

    def __init__(
        self,
        spec: ModelSpec,
        recipe: Recipe,
        execution: Execution,
        hardware: Hardware,
        group: Group = Group(),  # noqa: B008
        weights: WeightSource | None = None,
        report: Reporter = silent,
        objective: Objective = Objective(),  # noqa: B008
        base: StoredModel | None = None,
        spare_bytes: float = math.inf,
    ) -> None:
        self.recipe, self.group, self.objective, self.hardware = recipe, group, objective, hardware
        self.device = activate(hardware, execution.memory_limit)
        keeps_freed = policy.keeps_freed_memory(spec, recipe, execution, hardware)
        if hardware.is_cpu:
            tune_allocator(keeps_freed, policy.reused_bytes(execution, spare_bytes))
        shard = execution.shard and group.size > 1 and hardware.collectives
        execution = dataclasses.replace(execution, nproc=group.size, shard=shard)
        self.model = build_model(spec, recipe, execution, hardware, self.device, group, weights, report, base)
        if hardware.is_cpu and not keeps_freed:
            Trimmer().watch(self.model, recipe)
        self.execution = dataclasses.replace(execution, compile=self.model.compiled)
        self.lanes = policy.lanes(spec, recipe, self.execution, hardware)
        self.prefix_cost = policy.prefix_cost(spec, recipe, self.execution, hardware)
        self.parameters = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self.optimizers = build_optimizers(
            self.parameters, spec, recipe, execution, hardware, self.lanes, group, self.model.kernels.fused
        )
        self.scaler = LossScaler(execution.precision == "fp16", self.device)
        # What a method adds to the checkpoints: on the CPU, and the same in every process.
        self.method_state: dict[str, Tensor] = {}
        # Entered with "forward", "backward" and "optimizer"; meters and profilers replace it.
        self.phase: Phase = contextlib.nullcontext
        replicated = group.size > 1 and not execution.shard
        self._forward = parallel.replicate(self.model) if replicated else self.model
        self._early = EarlyUpdates(self.optimizers, self.scaler, group) if execution.in_backward else None
        self.trunk: Trunk | None = None
        self.usual_rows = execution.micro_batch  # The examples in a pass.

    def expect(self, batches: Iterable[Sequence[Example]]) -> None:
        """Examples that will come again. What no step can change of their passes is then kept."""
        model, adapter = self.model, self.recipe.adapter
        room = policy.trunk_tokens(model.spec, self.recipe, self.execution, self.hardware)
        if room and adapter and isinstance(model, Transformer):
            self.trunk = Trunk(model, adapter.blocks_skipped(model.spec.matrices()), room, self._dealer)
            self.trunk.expect(batches)

    def expect_lengths(self, usual_share: float) -> None:
        """That the mean example has this share of the longest one's tokens."""
        # Processes on unlike cards would disagree, and so on the number of their collective calls.
        if self.group.size == 1 and policy.packs_on_gpu(
            self.model.spec, self.execution.precision, self.hardware
        ):
            self.usual_rows = policy.usual_rows(self.recipe, self.execution, usual_share)
        if isinstance(self.model, Transformer):
            blocks = self.model.replayed
            blocks.most_tokens = policy.usually_replayed(blocks.most_tokens, self.recipe, usual_share)

    def _begun(self, deal: Deal) -> tuple[side_by_side.Passes, PrefixCache | None]:
        """Each lane's passes, with what is computed once for them all."""
        passes: side_by_side.Passes = [*deal.lanes, [deal.prefix] if deal.prefix else []]
        *lanes, apart = self.trunk.under(passes) if self.trunk else passes
        if not apart:
            return lanes, None
        assert isinstance(self.model, Transformer)
        with self.phase("forward") if torch.is_grad_enabled() else contextlib.nullcontext():
            cache = self.model.prefix_cache(apart[0].tokens, apart[0].entry)
        return [[dataclasses.replace(part, prefix=cache) for part in lane] for lane in lanes], cache

    def load(self, examples: Sequence[Example], step: int, negatives: int = 0) -> Batch:
        """Send a step's batch to the device. It does not wait, so it can overlap the step before."""
        is_noisy = self.recipe.dropout or self.model.draws_errors
        noise_seed = derive(self.recipe.seed, "noise", step) if is_noisy else None
        listed = None
        if negatives:
            seed = derive(self.recipe.seed, "negatives", step)
            listed = sampled_softmax.draw(examples, self.model.spec.vocab_size, negatives, seed)
        deal = self._dealer.deal(self.objective.needed(examples), noise_seed, listed)
        tokens = sum(len(example.tokens) - 1 for example in examples)
        return Batch(deal, max(1, self.objective.count(examples)), tokens)

    def step(self, batch: Batch, step: int, rate: float = 1.0) -> StepResult:
        """One optimizer step at `rate` times the peak rates. No I/O, no clock and no wait for a GPU."""
        if self._early:
            assert len(batch.parts) == 1, "Updating in backward cannot accumulate."
            self._early.begin(step, rate)
        # DDP and FSDP2 average over the processes, and the whole batch's count is the one divisor.
        weight = self.scaler.scale * (self.group.size / batch.divisor)
        total, norm = self._gradients(batch.deal, weight)
        total = self.group.sum(total)
        loss, known = total / batch.divisor, self._is_known(total)
        if self._looks_at_loss and known:
            self._drop_gradients()
            return StepResult(loss, torch.zeros(()), torch.ones(()), known.float())
        with self.phase("optimizer"):
            if self._early:
                norm = self._early.norm()
            else:
                norm = self._update(step, rate, loss, norm, batch.lanes, known)
            applied = norm.isfinite().float()
            self.scaler.update(applied)
        return StepResult(loss, norm.masked_fill(known, 0), applied, known.float())

    @property
    def _looks_at_loss(self) -> bool:
        """Whether a step stops short for a known batch. A GPU would have to be waited for."""
        return bool(self.recipe.known_nats) and self.hardware.is_cpu

    def _is_known(self, total: Tensor) -> Tensor:
        """By the whole batch's summed loss. Other objectives have no `known_nats`, and can be negative."""
        return total < (self.recipe.known_nats * self.recipe.batch_size or -math.inf)

    def _forwards_first(self, lanes: side_by_side.Passes) -> dict[int, Tensor]:
        """Each pass's loss by its `id`, where all are held at once anyway and may spare the backward."""
        if not self._looks_at_loss or self.group.size > 1 or max(map(len, lanes)) > 1:
            return {}
        parts = [part for lane in lanes for part in lane]
        with self.phase("forward"):
            losses = (
                in_lanes(len(lanes), self._loss_of, parts) if len(lanes) > 1 else map(self._loss_of, parts)
            )
            return dict(zip(map(id, parts), losses, strict=True))

    def _gradients(self, deal: Deal, weight: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns the summed loss, and the gradients' norm if that came with them.

        A batch that is known may get no gradients.
        """
        (lanes, cache), norm = self._begun(deal), None
        ready = self._forwards_first(lanes)
        if ready and self._is_known(total := torch.stack([*ready.values()]).detach().sum()):
            return total, None

        def loss_of(part: MicroBatch) -> Tensor:
            return ready.pop(id(part)) if id(part) in ready else self._loss_of(part)

        if len(lanes) > 1:
            with self.phase("backward"):
                leaves = [*self.parameters.values(), *(cache.leaves if cache else ())]
                total, norm = side_by_side.backward(lanes, loss_of, weight, leaves)
        else:
            total = self._backward(lanes[0], weight, loss_of)
        if cache is None:
            return total, norm
        with self.phase("backward"):
            cache.backward()
        return total, None

    def _loss_of(self, part: MicroBatch) -> Tensor:
        return self._forward(self.objective.loss, part)

    def _backward(self, parts: Sequence[MicroBatch], weight: Tensor, loss_of: side_by_side.Loss) -> Tensor:
        total = torch.zeros((), device=self.device)
        subtotals = Subtotals(self.parameters.values(), len(parts))
        for done, part in enumerate(parts):
            subtotals.before_pass(done)
            with parallel.syncing(self._forward, last=part is parts[-1]):
                with self.phase("forward"):
                    loss = loss_of(part)
                with self.phase("backward"):
                    (loss * weight).backward()
            total += loss.detach()
        return total

    def _update(
        self,
        step: int,
        rate: float,
        loss: Tensor,
        norm: Tensor | None,
        lanes: side_by_side.Passes,
        known: Tensor,
    ) -> Tensor:
        if norm is None:
            for parameter in self.parameters.values():
                if parameter.grad is None:  # Such as an expert that no token chose.
                    parameter.grad = torch.zeros_like(parameter)
            grads = [local(p.grad) for p in self.parameters.values() if p.grad is not None]
            norm = parallel.gradient_norm(grads, self.group if self.execution.shard else Group())
            del grads
        norm, divisor = norm / self.scaler.scale, self.scaler.scale
        if self.recipe.clip:
            divisor = divisor * (norm / self.recipe.clip).nan_to_num_(1.0, 1.0).clamp_(min=1.0)
        keep = (norm.isfinite() & ~known).float()
        update = Update(step, rate, keep, divisor, loss, self.scaler.scale / divisor)
        if lanes:
            side_by_side.update(len(lanes), self.optimizers, update)
        else:
            for optimizer in self.optimizers:
                optimizer.step(update)
        self._drop_gradients()
        return norm

    def _drop_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    @torch.no_grad()
    def loss(self, examples: Sequence[Example]) -> float:
        """The objective's summed loss, in passes no larger than training's."""
        lanes = self._begun(self._dealer.deal(examples))[0]
        if len(lanes) > 1:
            return side_by_side.summed(lanes, self._loss_of)
        total = torch.zeros((), device=self.device)
        for part in lanes[0]:
            total += self.model(self.objective.loss, part)
        if self.execution.shard:
            self.model.reshard()  # type: ignore[operator]
        return float(self.group.sum(total))

    @torch.no_grad()
    def log_probs(self, examples: Sequence[Example], temperature: float = 1.0) -> list[np.ndarray]:
        """Of each example's targets. The processes share the work, and all get the whole result."""
        examples = [copy.copy(example) for example in examples]  # Told apart by identity.
        ends = np.cumsum([example.targets for example in examples])
        starts = {id(example): end - example.targets for example, end in zip(examples, ends, strict=True)}
        whole = torch.zeros(int(ends[-1]))

        @torch.no_grad()
        def score(parts: Sequence[MicroBatch]) -> None:
            for part in parts:
                found = self.model(part.log_probs, temperature).cpu()
                for example in filter(lambda each: each.targets, part.examples):
                    whole[starts[id(example)] :][: example.targets] = found[: example.targets]
                    found = found[example.targets :]

        lanes = self._begun(self._dealer.deal(examples))[0]
        if len(lanes) > 1:
            in_lanes(len(lanes), score, lanes)
        else:
            score(lanes[0])
        if self.execution.shard:
            self.model.reshard()  # type: ignore[operator]
        return np.split(self.group.sum(whole).numpy(), ends[:-1])

    def peak_memory(self, meter: StepMeter) -> int:
        """Of the process that took the most, and like a plan's with a GPU's context."""
        counted = int(self.group.largest(meter.peak_memory_bytes)[0])
        return counted + policy.uncounted_memory(self.hardware, self.group.size)

    def state(self) -> Iterator[tuple[str, Tensor]]:
        """Whole CPU tensors, one at a time, on the leader. The others get none, but must iterate too."""
        for name, own, shape in self._saved_tensors():
            whole = parallel.gather(own, shape, self.group, self.execution.shard)
            if whole is not None:
                yield name, whole
        if self.group.leads:
            yield from ((METHOD + name, tensor) for name, tensor in self.method_state.items())

    def load_state(self, checkpoint: Checkpoint | None) -> None:
        """Take up the adapter, the optimizers' state and the loss scale from the leader's checkpoint."""

        def read(name: str, own: Tensor) -> Tensor:
            assert checkpoint is not None
            if name.startswith(SCALER) and name not in checkpoint.names:  # It was saved in another precision.
                return own.cpu()
            return checkpoint.tensor(name)

        for name, own, shape in self._saved_tensors():
            if name.startswith(STATE) or is_adapter(name):
                parallel.fill(
                    own, shape, functools.partial(read, name, own), self.group, self.execution.shard
                )
        for name, own in self.method_state.items():
            parallel.fill(own, own.shape, functools.partial(read, METHOD + name, own), self.group, False)

    def _saved_tensors(self) -> Iterator[tuple[str, Tensor, torch.Size]]:
        """Each with this process's part of it, and the shape of the whole."""
        # Without an adapter the checkpoint is the whole model, with any weights that are never trained.
        for name, parameter in (
            self.parameters.items() if self.recipe.adapter else self.model.named_parameters()
        ):
            yield name, local(parameter), parameter.shape
        for optimizer in self.optimizers:
            for name, trainable in optimizer.trainables.items():
                for key, own in optimizer.state[name].items():
                    yield f"{STATE}{name}/{key}", own, trainable.parameter.shape if own.ndim else own.shape
        for key, own in self.scaler.state.items():
            yield SCALER + key, own, own.shape

    @property
    def _dealer(self) -> Dealer:
        rows, one_pass = self.execution.micro_batch, self.execution.in_backward
        limits = PassLimits.of(self.model, rows, self.recipe.context, one_pass, self.objective.together)
        return Dealer(limits, self.lanes, self.prefix_cost, self.group, self.device)
