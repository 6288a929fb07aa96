"""A step's time: counted work over the device's rates."""

import math
from dataclasses import dataclass

from snuglm.config.execution import BYTES, FROZEN_BYTES, Execution
from snuglm.config.recipe import Recipe
from snuglm.config.spec import BLOCK_ROLES, ModelSpec
from snuglm.core.units import MIB
from snuglm.optim import orthogonal
from snuglm.plan.memory import blocks_skipped, stored_bytes
from snuglm.plan.pretraining import scored_tokens
from snuglm.runtime import policy
from snuglm.runtime.hardware import Hardware
from snuglm.runtime.host import LARGEST_KEPT
from snuglm.runtime.policy import (
    keeps_freed_memory,
    lanes,
    product_attention,
    replayed_decoding,
    replayed_tokens,
    reused_bytes,
    rollouts_at_once,
)
from snuglm.runtime.rates import OPERATORS_PER_BLOCK, moved_in_block, nominal_rates, operators_in_block

OPERATORS_PER_BUCKETED_UPDATE = 500
# Of an operator's launch, what is left in compiled code and in a CUDA graph.
COMPILED_LAUNCH, REPLAYED_LAUNCH = 0.6, 0.05
# What an operator in a graph takes of the device, however little it has to do.
REPLAYED_SECONDS = 1e-6
# A step's rollouts launch so many passes one by one: for the prompts, and before and while they are recorded.
UNREPLAYED_PASSES = 10
# Bytes per second between cards with no link of their own.
BUS_BANDWIDTH = 8e9
# Bytes per second, where freed memory goes back to the system and is faulted in again. That is if only
# the room of tensors under 1 MiB is reused; with those under 16 MiB, half as much is faulted in.
PAGE_FAULT_RATE = 1e9
# With the own products, fresh tables in huge pages cost less than the head's traffic, at this rate.
HEAD_RATE = 25e9
# Bytes per second from a file: out of the page cache, and off an ordinary SSD.
# AMD's processors with AVX-512 read the cache twice as fast.
CACHED_READ_RATE, DISK_RATE = 4e9, 1e9
# Bytes that are moved to decode one 4-bit weight.
DECODING_TRAFFIC, FUSED_DECODING_TRAFFIC = 12, 2.6
# A CPU decodes within its cache, and one core takes so long for a weight.
DECODING_SECONDS, FUSED_DECODING_SECONDS = 1.1e-9, 3e-10
# Bytes for each number of a token's state, where the head's backward goes through drawn tokens.
DRAWS_TRAFFIC = 64
# Of the time that the same passes take in turn, when every operator is divided among the cores.
TIME_IN_LANES = 0.8
# A CPU's fused attention gains little from half precision, so it costs so much more beside the products.
NARROW_ATTENTION = 1.8
# What snuglm's own kernel takes of the time of PyTorch's: a third with AVX-512, and two with AVX2.
OWN_ATTENTION = 0.5
# For each product of an expert: choosing its rows, and in half precision building a kernel for their number.
EXPERT_SECONDS, NEW_KERNEL_SECONDS = 3e-4, 5e-4
OWN_EXPERT_SECONDS = 1e-4  # For both, with the own products.


@dataclass(frozen=True)
class SpeedModel:
    """How many times longer than the count says the passes and the update take on this device.

    On a GPU that is of the device's own work, and `launches` is the same for its host.
    """

    hardware: Hardware
    passes: float = 1.0
    update: float = 1.0
    targets: float = 1.0  # For each token that is computed.
    # A CPU's products, timed apart: the wider a model, the more of its step they are. The first two
    # ratios are then of the rest.
    products: float | None = None
    own_work: float = 0.0  # Seconds for each token that a wrapped family's block takes beyond its count.
    decoding: float | None = None  # Seconds for a 4-bit weight, if a CPU was timed.
    launches: float = 1.0
    upload_rate: float = CACHED_READ_RATE  # From locked pages. Until it is timed, it counts as no faster.
    reach: int | None = None  # The context whose attention a token takes, if not the recipe's.
    lean: bool = False  # Whether freed memory is returned however small the step, for longer rows' sake.
    replayed: bool = False  # Whether the passes are known to be graphs, and have their padded size.

    def passes_seconds(
        self, spec: ModelSpec, recipe: Recipe, execution: Execution, later_launches: float = 0.0
    ) -> float:
        """With the seconds of `later_launches`, as far as a GPU's host has not made them by then."""
        abreast = lanes(spec, recipe, execution, self.hardware)
        count = execution.accumulation(recipe.batch_size) * abreast
        work, exchange = self.work_seconds(spec, recipe, execution), 0.0
        if execution.nproc > 1:
            gathered = spec.parameters * (2 * BYTES[execution.precision] + 4) * count
            exchange = (gathered if execution.shard else stored_bytes(spec, recipe)[0]) / BUS_BANDWIDTH / 2
        copying, waiting = self.streaming_seconds(spec, recipe, execution)
        if self.hardware.is_cpu:  # The cores that compute also copy, but need not wait for the disk.
            share = TIME_IN_LANES if abreast > 1 else 1
            operators = count * _blocks(spec, recipe, execution) * OPERATORS_PER_BLOCK
            launches = operators * self._operator_seconds * (0.3 if execution.compile else 1)
            products = self._product_seconds(spec, recipe, execution)
            seconds = self._corrected(products, work - products + launches + exchange, share * self.passes)
            tokens = math.ceil(recipe.batch_size / execution.nproc) * recipe.context
            seconds += self.own_work * tokens * _blocks(spec, recipe, execution)
            # `own_work` may be negative, and was timed under other settings.
            seconds = max(seconds, self._corrected(products, 0, share * self.passes))
            seconds += count * _expert_seconds(spec, recipe, execution, self.hardware)
            seconds += self.fault_seconds(spec, recipe, execution)
            if recipe.frozen_dtype not in BYTES:
                decoded = count * spec.count(*BLOCK_ROLES) * _uses(spec, recipe, execution)
                is_fused = policy.fused(spec, execution.precision, self.hardware)
                each = FUSED_DECODING_SECONDS if is_fused else DECODING_SECONDS
                seconds += decoded * (self.decoding or each / self.hardware.threads**0.9)
            return math.hypot(seconds + copying, waiting)
        work *= self.passes
        if self._is_replayed(spec, recipe, execution):
            operators = count * _blocks(spec, recipe, execution) * operators_in_block(recipe, self.hardware)
            work += operators * REPLAYED_SECONDS
        launches = self.launch_seconds(spec, recipe, execution) + later_launches
        # A GPU works while the host launches and fetches.
        return math.hypot(overlapped(work, launches), max(copying, waiting)) + exchange

    def launch_seconds(self, spec: ModelSpec, recipe: Recipe, execution: Execution) -> float:
        """What the passes take of a GPU's host. The embedding and the loss count as a block."""
        share = COMPILED_LAUNCH if execution.compile else 1
        share = REPLAYED_LAUNCH if self._is_replayed(spec, recipe, execution) else share
        blocks = execution.accumulation(recipe.batch_size) * (1 + share * _blocks(spec, recipe, execution))
        return blocks * operators_in_block(recipe, self.hardware) * self._operator_seconds

    def _is_replayed(self, spec: ModelSpec, recipe: Recipe, execution: Execution) -> bool:
        tokens = execution.rows(recipe.batch_size) * recipe.context
        return self.replayed or tokens <= replayed_tokens(spec, recipe, execution, self.hardware)

    @property
    def _operator_seconds(self) -> float:
        return nominal_rates(self.hardware).operator_seconds * self.launches

    def _decoding_traffic(self, spec: ModelSpec, recipe: Recipe, execution: Execution) -> float:
        """No fused kernel converts weights that are not quantized."""
        is_fused = recipe.frozen_dtype not in BYTES and policy.fused(spec, execution.precision, self.hardware)
        return FUSED_DECODING_TRAFFIC if is_fused else DECODING_TRAFFIC

    def _corrected(self, products: float, rest: float, ratio: float) -> float:
        return products * (ratio if self.products is None else self.products) + rest * ratio

    def streaming_seconds(self, spec: ModelSpec, recipe: Recipe, execution: Execution) -> tuple[float, float]:
        """Copying a step's streamed weights, and reading them if the page cache cannot hold them."""
        hardware = self.hardware
        if execution.offload == "none" or (execution.offload == "host" and hardware.unified):
            return 0.0, 0.0
        size = spec.parameters * FROZEN_BYTES[recipe.frozen_dtype]
        # Of the embedding only some rows are read, and the loss takes its gradient as the head passes.
        read = spec.count(*BLOCK_ROLES) * _uses(spec, recipe, execution) + spec.vocab_size * spec.width
        fetched = read * FROZEN_BYTES[recipe.frozen_dtype] * execution.accumulation(recipe.batch_size)
        cached = execution.offload == "host" or size <= (
            hardware.memory if hardware.unified else hardware.host_memory
        )
        return fetched / self._streaming_rate(execution), 0.0 if cached else fetched / DISK_RATE

    def _streaming_rate(self, execution: Execution) -> float:
        """Unless its pages are locked, a piece is first copied into pinned memory, from the host too."""
        is_direct = execution.offload == "host" and self.hardware.locks_pages
        return self.upload_rate if is_direct else CACHED_READ_RATE * (2 if self.hardware.slow_blas else 1)

    def _product_seconds(self, spec: ModelSpec, recipe: Recipe, execution: Execution) -> float:
        """The passes' arithmetic, attention's included."""
        rates = nominal_rates(self.hardware)
        count = execution.accumulation(recipe.batch_size) * lanes(spec, recipe, execution, self.hardware)
        tokens = math.ceil(recipe.batch_size / execution.nproc) * recipe.context
        share, reached = 2 / 3 if recipe.adapter else 1, 1 - blocks_skipped(spec, recipe) / spec.layers
        again = _recomputed(spec, recipe, execution) / spec.layers
        blocks = ((1 + again) / 3 + (share - 1 / 3) * reached) * (
            spec.matmul_parameters - spec.vocab_size * spec.width
        )
        head = scored_tokens(spec, recipe) * self.targets * spec.width
        head *= 1 / 3 if self._draws_errors(spec, recipe, execution) else share
        flops = rates.products(execution.precision, spec.width, tokens // count)
        attention = self.attention_seconds(spec, recipe, execution) * _blocks(spec, recipe, execution)
        return tokens * (6 * (blocks + head) / flops + attention)

    def _draws_errors(self, spec: ModelSpec, recipe: Recipe, execution: Execution) -> bool:
        return recipe.draws_errors and policy.can_draw_errors(spec, execution.precision, self.hardware)

    def attention_seconds(self, spec: ModelSpec, recipe: Recipe, execution: Execution) -> float:
        """For a token in one block, as counted."""
        rates = nominal_rates(self.hardware)
        count = execution.accumulation(recipe.batch_size) * lanes(spec, recipe, execution, self.hardware)
        tokens = math.ceil(recipe.batch_size / execution.nproc) * recipe.context
        work = (spec.flops_per_token(self.reach or recipe.context) - 6 * spec.matmul_parameters) / spec.layers
        fused = not product_attention(spec, recipe, execution, self.hardware)
        if self.hardware.is_cpu and execution.precision != "fp32" and fused:
            work *= NARROW_ATTENTION
        if fused and policy.fused_attention(spec, recipe.context, execution, self.hardware):
            work *= OWN_ATTENTION
        return work * rates.attention_cost / rates.products(execution.precision, spec.width, tokens // count)

    def work_seconds(self, spec: ModelSpec, recipe: Recipe, execution: Execution) -> float:
        """The passes' arithmetic and memory traffic, as counted."""
        rates = nominal_rates(self.hardware)
        count = execution.accumulation(recipe.batch_size) * lanes(spec, recipe, execution, self.hardware)
        tokens = math.ceil(recipe.batch_size / execution.nproc) * recipe.context
        blocks = _blocks(spec, recipe, execution)
        scored = scored_tokens(spec, recipe) * self.targets
        seconds = self._product_seconds(spec, recipe, execution)

        fused = policy.fused(spec, execution.precision, self.hardware)
        moved = blocks * moved_in_block(
            spec, execution.precision, fused and not (execution.compile or spec.foreign)
        )
        moved = moved * (0.4 if execution.compile else 1) + (12 if fused else 28) * scored
        moved += DRAWS_TRAFFIC * spec.width * self._draws_errors(spec, recipe, execution)
        is_own = policy.own_products(spec, execution.precision, self.hardware) and not execution.compile
        casts = 2 * (execution.precision != recipe.frozen_dtype and not is_own)
        # A pass reads every expert, though a token is multiplied by few.
        read = max(spec.matmul_parameters, spec.layers * spec.block_parameters + spec.vocab_size * spec.width)
        weights = read * 4.0 * (count * (3 + casts) + 2 * (count - 1))
        if recipe.adapter and (is_own or not self.hardware.is_cpu):  # Frozen ones are only read.
            size = BYTES[execution.precision] * (1 + casts)
            # As they are held, but for fp16, which is cast first.
            if is_own and recipe.frozen_dtype in BYTES:
                size = BYTES[recipe.frozen_dtype] + 2 * size * (recipe.frozen_dtype == "fp16")
            weights = read * size * count * _uses(spec, recipe, execution)
        if recipe.frozen_dtype not in BYTES and not self.hardware.is_cpu:
            traffic = self._decoding_traffic(spec, recipe, execution)
            weights += read * traffic * count * _uses(spec, recipe, execution)
        return seconds + (tokens * moved + weights) / rates.bandwidth

    def fault_seconds(self, spec: ModelSpec, recipe: Recipe, execution: Execution) -> float:
        """What a CPU's passes take to fault in what the step before returned, or for a large head."""
        rate, table = PAGE_FAULT_RATE * (reused_bytes(execution) / MIB) ** 0.25, spec.vocab_size * spec.width
        # Each pass makes both tables' gradients, and in half precision a copy of the head and a product.
        made = [4, 4] if execution.precision == "fp32" else [4, 4, 2, 2]
        is_own = policy.own_products(spec, execution.precision, self.hardware)
        made = made[:3] if is_own else made
        tables = sum(size * table for size in made if size * table > LARGEST_KEPT and not recipe.adapter)
        tables *= execution.accumulation(recipe.batch_size)
        kept = self._head_seconds(spec, recipe, execution) if tables and is_own else tables / rate
        if not self.lean and keeps_freed_memory(spec, recipe, execution, self.hardware):
            return kept
        tokens = math.ceil(recipe.batch_size / execution.nproc) * recipe.context
        is_fused = policy.fused(spec, execution.precision, self.hardware)
        fresh = (1 if is_own else 2 if is_fused else 4) * (8 * spec.width + 2 * spec.mlp)
        if spec.foreign:  # Autograd makes a gradient for each tensor that forward made.
            fresh = 2 * (spec.foreign.saved_per_token + spec.foreign.temporary_per_token)
        activations = tokens * _blocks(spec, recipe, execution) * fresh
        seconds = (max(tables, stored_bytes(spec, recipe)[0]) + activations) / rate
        return max(seconds, kept)

    def _head_seconds(self, spec: ModelSpec, recipe: Recipe, execution: Execution) -> float:
        """Each chunk of the loss goes through a head beyond the cache, and through its gradient."""
        tokens = execution.rows(recipe.batch_size) * recipe.context * self.targets
        chunks = math.ceil(tokens / policy.loss_rows(self.hardware, spec.vocab_size))
        each = (2 if self._draws_errors(spec, recipe, execution) else 12) * scored_tokens(spec, recipe)
        moved = (chunks * each + 4 * spec.vocab_size) * spec.width
        return execution.accumulation(recipe.batch_size) * moved / HEAD_RATE

    def update_seconds(self, spec: ModelSpec, recipe: Recipe, execution: Execution) -> float:
        rates = nominal_rates(self.hardware)
        products = 0.0
        trained = stored_bytes(spec, recipe)[0] / (4 if recipe.adapter else BYTES[recipe.weights_dtype])
        passes = {"adamw": 9, "muon": 20, "lion": 18}[recipe.optimizer] + 8 * (recipe.weights_dtype == "bf16")
        is_fused = recipe.optimizer == "muon" and policy.fused_muon(spec, recipe, execution, self.hardware)
        passes = 9 if is_fused else passes
        seconds = 4 * trained * passes / rates.bandwidth / (execution.nproc if execution.shard else 1)
        if recipe.optimizer == "muon" and not recipe.adapter:
            for rows, columns in spec.block_matrices().values():
                work = orthogonal.flops(rows, columns, execution.muon_precision == "fp32" and not is_fused)
                short = min(rows, columns)
                rate = rates.products(execution.muon_precision, short, 8 * short)
                products += spec.layers * work / rate / execution.nproc
        launches = self._update_launches(spec, recipe, execution)
        if self.hardware.is_cpu:
            return self._corrected(products, seconds + launches, self.update)
        return (products + seconds) * self.update + launches

    def _update_launches(self, spec: ModelSpec, recipe: Recipe, execution: Execution) -> float:
        per_weight = {"adamw": 4, "muon": 10, "lion": 16}[recipe.optimizer] + 12 * execution.in_backward
        most = math.inf if self.hardware.is_cpu or execution.in_backward else OPERATORS_PER_BUCKETED_UPDATE
        return min(most, 11 * spec.layers * per_weight) * self._operator_seconds

    def step_seconds(self, spec: ModelSpec, recipe: Recipe, execution: Execution) -> float:
        step = spec, recipe, execution
        # A host that is ahead launches the update while its GPU is still in the passes.
        early = 0.0 if self.hardware.is_cpu else self._update_launches(*step)
        return (
            self.rollout_seconds(*step)
            + self.passes_seconds(*step, early)
            + self.update_seconds(*step)
            - early
        )

    def rollout_seconds(self, spec: ModelSpec, recipe: Recipe, execution: Execution) -> float:
        """Drawing a batch from the model, if every reply takes all its tokens."""
        if not recipe.max_tokens:
            return 0.0
        rates, rows = nominal_rates(self.hardware), rollouts_at_once(self.hardware, recipe, execution)
        size = spec.matmul_parameters * FROZEN_BYTES[recipe.frozen_dtype]
        moved = (
            size
            if recipe.frozen_dtype == execution.precision
            else size + spec.matmul_parameters * self._decoding_traffic(spec, recipe, execution)
        )
        work = 2 * rows * spec.matmul_parameters / rates.products(execution.precision, spec.width, rows)
        token = self._corrected(work, moved / rates.bandwidth, self.passes)
        launched = 1.0
        if replayed_decoding(self.hardware, execution.offload, execution.nproc) and not spec.foreign:
            launched = min(1, 2 * REPLAYED_LAUNCH + UNREPLAYED_PASSES / recipe.max_tokens)
        token += launched * spec.layers * OPERATORS_PER_BLOCK / 2 * self._operator_seconds
        token += 0 if execution.offload == "none" else size / self._streaming_rate(execution)
        return token * recipe.max_tokens * math.ceil(recipe.batch_size / execution.nproc / rows)


def overlapped(device: float, host: float) -> float:
    """The seconds of a GPU's work and its host's together: the longer, and a fifth more if they are level."""
    return (device**4 + host**4) ** 0.25


def _expert_seconds(spec: ModelSpec, recipe: Recipe, execution: Execution, hardware: Hardware) -> float:
    """What a CPU's pass takes to go through the experts one by one, beyond their arithmetic."""
    tensors = spec.foreign.tensors if spec.foreign else ()
    matrices = sum(shape[0] for _, shape, role in tensors if role == "experts")
    is_own = recipe.adapter and policy.own_products(spec, execution.precision, hardware)
    each = (
        OWN_EXPERT_SECONDS
        if is_own
        else EXPERT_SECONDS + NEW_KERNEL_SECONDS * (execution.precision != "fp32")
    )
    return matrices * _uses(spec, recipe, execution) * each


def _recomputed(spec: ModelSpec, recipe: Recipe, execution: Execution) -> int:
    return max(0, execution.recompute_layers - blocks_skipped(spec, recipe))


def _blocks(spec: ModelSpec, recipe: Recipe, execution: Execution) -> float:
    """A pass's work in blocks. Of each, forward is a third."""
    return spec.layers + (_recomputed(spec, recipe, execution) - 2 * blocks_skipped(spec, recipe)) / 3


def _uses(spec: ModelSpec, recipe: Recipe, execution: Execution) -> float:
    """How often a pass needs each frozen weight."""
    return 2 + (_recomputed(spec, recipe, execution) - blocks_skipped(spec, recipe)) / spec.layers
