"""A step's peak memory, counted from what the model and the optimizers really keep."""

import functools
import math
from dataclasses import astuple, dataclass, replace

from snuglm.config.adapter import WHITENING_EXAMPLES, WHITENING_TOKENS, Adapter
from snuglm.config.execution import BYTES, Execution
from snuglm.config.recipe import Recipe
from snuglm.config.spec import RAW_ROLES, ModelSpec
from snuglm.engine import fused_muon
from snuglm.engine.subtotals import MOST_PASSES_IN_ONE_SUM
from snuglm.infer.memory import PREFILL_TOKENS
from snuglm.infer.placement import activation_bytes, cached_bytes
from snuglm.model.fused.attention import room_of_a_thread
from snuglm.model.loss import WIDENED_LOGITS
from snuglm.model.replayed import padded_tokens
from snuglm.model.shapes import size_above
from snuglm.optim.rounding import SLICE
from snuglm.plan.fragments import wasted_bytes
from snuglm.runtime import policy
from snuglm.runtime.hardware import Hardware
from snuglm.runtime.host import LARGEST_KEPT


@dataclass(frozen=True)
class Memory:
    """Bytes on one device at the moment of the peak."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    workspace: int  # Temporaries, what is kept between steps, and the allocator's slack.
    runtime: int  # The interpreter and its libraries, or a GPU's context.

    @property
    def peak(self) -> int:
        return sum(astuple(self))


@dataclass(frozen=True)
class Load:
    """How a batch goes through one device."""

    tokens: int  # The most that are held at once.
    lanes: int  # They share out the tokens. Each has its own gradients and temporaries.
    passes: int  # Of a lane.
    later_tokens: int = 0  # As `tokens`, of the passes that are not their lane's first.


def trained_per_block(spec: ModelSpec, recipe: Recipe) -> int:
    return _adapter_per_block(spec, recipe.adapter) if recipe.adapter else spec.block_parameters


@functools.lru_cache(maxsize=64)
def _adapter_per_block(spec: ModelSpec, adapter: Adapter) -> int:
    return adapter.parameters(spec.matrices()) // spec.layers


def blocks_skipped(spec: ModelSpec, recipe: Recipe) -> int:
    """The first blocks, which keep nothing, since no gradient passes them."""
    return _blocks_skipped(spec, recipe.adapter) if recipe.adapter else 0


@functools.lru_cache(maxsize=64)
def _blocks_skipped(spec: ModelSpec, adapter: Adapter) -> int:
    return adapter.blocks_skipped(spec.matrices())


def stored_bytes(spec: ModelSpec, recipe: Recipe) -> tuple[int, int]:
    """The trained weights and the optimizer's state: together, one checkpoint."""
    hidden = spec.layers * trained_per_block(spec, recipe)
    rest = 0 if recipe.adapter else spec.parameters - hidden
    size = 4 if recipe.adapter else BYTES[recipe.weights_dtype]
    states = {
        "adamw": 2 * size * (hidden + rest),
        "muon": size * (hidden + 2 * rest),
        "lion": 2 * (hidden + rest),
    }
    return size * (hidden + rest), states[recipe.optimizer]


def predict(
    spec: ModelSpec,
    recipe: Recipe,
    execution: Execution,
    hardware: Hardware,
    stored_dtype: str = "bf16",
    load: Load | None = None,
    usual_share: float = 1.0,
) -> Memory:
    """Beside quantized blocks, the embedding and the head stay in the base's `stored_dtype`.

    Without a `load`, every row fills the context. The run's mean row has `usual_share` of it.
    """
    lanes = policy.lanes(spec, recipe, execution, hardware)
    passes = execution.accumulation(recipe.batch_size)
    tokens = _pass_tokens(spec, recipe, execution, hardware)
    load = load or Load(tokens, lanes, passes, tokens * (passes > 1))
    shards = execution.nproc if execution.shard else 1
    trained, state = stored_bytes(spec, recipe)
    weights = trained // shards
    if recipe.adapter:
        frozen = policy.frozen_bytes(spec, recipe.frozen_dtype, stored_dtype, execution.offload, hardware)
        weights += frozen // shards if _frozen_are_parameters(spec, recipe, execution) else frozen
    gradients, activations, workspace = max(_moments(spec, recipe, execution, hardware, load), key=sum)
    if execution.nproc > 1 and not execution.shard:
        gradients += trained  # DDP's buckets.
    narrow = recipe.weights_dtype == "bf16" and not recipe.adapter
    if narrow and load.passes > MOST_PASSES_IN_ONE_SUM:
        gradients += trained // shards
    churned = gradients + activations + workspace
    if hardware.is_cpu and policy.keeps_freed_memory(spec, recipe, execution, hardware):
        churned = _leaving_holes(spec, recipe, execution, hardware, load, churned, activations)
        stream, later = (4 * spec.width * count for count in (load.tokens, load.later_tokens))
        blocks = spec.layers - blocks_skipped(spec, recipe)
        wasted = wasted_bytes(spec, recipe, execution.precision, hardware, churned, stream, later, blocks)
        workspace = max(0, workspace + wasted)
    else:
        workspace += policy.allocator_slack(hardware) * churned
    workspace += _in_graphs(spec, recipe, execution, hardware, load, usual_share)
    if room := policy.trunk_tokens(spec, recipe, execution, hardware):
        batch = min(recipe.batch_tokens, load.tokens * load.passes)
        kept = min(room, (recipe.steps or math.inf) * batch)
        workspace += 4 * spec.width * (kept + 2 * batch)  # And a batch's, made and gathered.
    adapted, process = bool(recipe.adapter), (execution.precision, execution.compile, execution.nproc, lanes)
    is_muon = recipe.optimizer == "muon" and not adapted
    plain_muon = is_muon and not policy.fused_muon(spec, recipe, execution, hardware)
    runtime = policy.process_bytes(spec, hardware, *process, adapted, plain_muon)
    return Memory(
        weights=weights,
        gradients=int(gradients),
        optimizer=state // shards,
        activations=int(activations),
        workspace=int(workspace),
        runtime=runtime,
    )


def _in_graphs(
    spec: ModelSpec, recipe: Recipe, execution: Execution, hardware: Hardware, load: Load, usual_share: float
) -> int:
    """What CUDA graphs add. Nothing else can use the room of their activations, temporaries and gradients."""
    if not (most := policy.replayed_tokens(spec, recipe, execution, hardware)):
        return 0
    most = policy.usually_replayed(most, recipe, usual_share)
    saved = (spec.layers - blocks_skipped(spec, recipe)) * _saved_per_token(spec, recipe, execution, hardware)
    padded, gradients = padded_tokens(min(load.tokens, most)), stored_bytes(spec, recipe)[0]
    # The gradients take the room that the activations leave.
    own = max(padded * saved, gradients) + padded * _backward_per_token(spec, execution, hardware)
    # They are copied out before they are added to those of earlier passes.
    own += gradients * (load.passes > 1)
    if load.tokens > most:  # Such a pass runs beside their memory.
        return own
    plain, outside = (
        max(map(sum, _moments(spec, recipe, execution, hardware, load, each))) for each in (True, False)
    )
    return int(own + outside - plain)


def _backward_per_token(spec: ModelSpec, execution: Execution, hardware: Hardware) -> int:
    """The temporaries of one block."""
    of_mlp = 2 if policy.fused(spec, execution.precision, hardware) and not execution.compile else 4
    return of_mlp * BYTES[execution.precision] * spec.mlp + 8 * spec.width


def _leaving_holes(
    spec: ModelSpec,
    recipe: Recipe,
    execution: Execution,
    hardware: Hardware,
    load: Load,
    taken: float,
    activations: float,
) -> float:
    """What is left of the bytes `taken`, without those that do not fragment a heap that is kept."""
    if not (recipe.adapter or spec.foreign) and 2 * spec.vocab_size * spec.width >= LARGEST_KEPT:
        # Whatever has the size of such a table goes back to the system.
        peak = max(_moments(replace(spec, vocab_size=1), recipe, execution, hardware, load), key=sum)
        taken, activations = sum(peak), peak[1]
    # Attention's weights have the same few sizes in every block, so they fill each other's holes.
    even = _kept_attention(spec, recipe, execution, hardware)
    return taken - (even and activations * even / _saved_per_token(spec, recipe, execution, hardware))


def _frozen_are_parameters(spec: ModelSpec, recipe: Recipe, execution: Execution) -> bool:
    """Only parameters are sharded."""
    return recipe.frozen_dtype in BYTES and execution.offload == "none" and not spec.foreign


def _batch_tokens(spec: ModelSpec, recipe: Recipe, execution: Execution, hardware: Hardware) -> int:
    """The most that a process's part of a batch takes. A group of replies may have its prompt once."""
    share = math.ceil(recipe.batch_size / execution.nproc)
    cost = policy.kernels(hardware, execution.precision, spec.vocab_size).shared_cost
    if not (recipe.group_size and recipe.max_tokens) or not spec.packs or cost is None:
        return share * recipe.context
    prompt, groups = max(0, recipe.context - recipe.max_tokens), math.ceil(share / recipe.group_size)
    return math.ceil(share * (recipe.context - prompt) + prompt * (groups + cost * (share - groups)))


def _pass_tokens(spec: ModelSpec, recipe: Recipe, execution: Execution, hardware: Hardware) -> int:
    rows = execution.rows(recipe.batch_size)
    return min(rows * recipe.context, _batch_tokens(spec, recipe, execution, hardware))


def _moments(
    spec: ModelSpec,
    recipe: Recipe,
    execution: Execution,
    hardware: Hardware,
    load: Load,
    with_blocks: bool = True,
) -> list[tuple[float, float, float]]:
    """Gradients, activations and temporaries at each point of a step where the peak can be."""
    tokens, lanes = load.tokens, load.lanes
    stored, product = BYTES[recipe.weights_dtype], BYTES[execution.precision]
    shards = execution.nproc if execution.shard else 1
    table, matrix = spec.vocab_size * spec.width, max(map(math.prod, spec.block_matrices().values()))
    casts = execution.precision != recipe.frozen_dtype
    learns_tables = not recipe.adapter
    # A frozen matrix is converted a piece at a time, into room that a CPU keeps.
    piece = policy.piece_elements(hardware)
    in_pieces = bool(recipe.adapter) and (casts or execution.offload != "none")
    kept_room = min(piece, max(table, matrix)) * product * lanes if in_pieces else 0

    block_grad = trained_per_block(spec, recipe) * (4 if recipe.adapter else stored) * lanes
    table_grad = table * stored * learns_tables * lanes
    all_grads = stored_bytes(spec, recipe)[0] / shards * lanes
    earlier = all_grads if load.passes > 1 else 0
    # FSDP2 holds the root whole throughout, and two blocks and their traffic at a time.
    root = (2 - spec.tie) * table * stored
    gathered = kept_room
    if execution.shard and (learns_tables or _frozen_are_parameters(spec, recipe, execution)):
        gathered += root + spec.block_parameters * (2 * product + 4)

    whole = _saved_per_token(spec, recipe, execution, hardware) * tokens * with_blocks
    reads_in_place = policy.own_products(spec, execution.precision, hardware)
    # A wrapped family's narrow weights are widened whatever multiplies them.
    copies_all = execution.compile or not reads_in_place or (spec.foreign and stored < product)
    if casts and (execution.compile or (spec.foreign and learns_tables)):
        whole += (spec.block_parameters if copies_all else spec.count(*RAW_ROLES) // spec.layers) * product
    boundary = 4 * spec.width * tokens * (3 if recipe.dropout else 1)
    saved = [boundary if layer < execution.recompute_layers else whole for layer in range(spec.layers)]
    skipped = blocks_skipped(spec, recipe)
    saved[:skipped] = [0] * skipped

    rows = min(tokens, lanes * policy.loss_rows(hardware, spec.vocab_size))
    in_place = policy.fused(spec, execution.precision, hardware) and _has_plain_head(spec, recipe)
    logit = product if product == 4 or in_place else 8
    logits = rows * spec.vocab_size * logit
    loss = logits + 12 * spec.width * tokens
    if hardware.is_cpu and logit > product:  # Only a band of them is widened.
        loss -= max(0, logits * 3 // 4 - 4 * WIDENED_LOGITS * hardware.threads)
    if recipe.adapter and table > piece:
        loss = (
            min(
                logits // (1 if in_place and not hardware.is_cpu else 4), logit * tokens * piece // spec.width
            )
            + 20 * spec.width * tokens
        )
    elif casts:
        loss += table * product * lanes
    if learns_tables:
        loss += table * (4 if product == 4 or (reads_in_place and stored == 4) else 4 + product) * lanes
    moments: list[tuple[float, float, float]] = [(earlier, sum(saved), loss + gathered)]

    update = _update_workspace(spec, recipe, execution, hardware, lanes) * (1 if recipe.polyak_cap else lanes)
    backward = tokens * _backward_per_token(spec, execution, hardware) * with_blocks
    if foreign := spec.foreign:  # Autograd frees as it goes, so a block peaks near the end of its forward.
        uneven = foreign.most_saved_per_token - foreign.saved_per_token
        backward = tokens * (foreign.temporary_per_token + uneven + 8 * spec.width)
        backward += tokens * recipe.context * 2 * foreign.saved_per_pair
    if casts and learns_tables and (copies_all or spec.count(*RAW_ROLES)):
        backward += matrix * product
    is_whole = matrix <= piece or (recipe.frozen_dtype in BYTES and execution.offload == "none")
    if reads_in_place and product < 4 and not is_whole:  # The pieces' products are summed in fp32.
        backward += 4 * spec.mlp * tokens
    if policy.quadratic_attention(hardware, execution.precision):
        backward += 12 * spec.heads * recipe.context * tokens
    if policy.fused_attention(spec, recipe.context, execution, hardware):
        backward += 8 * hardware.threads * room_of_a_thread(recipe.context, spec.head_dim)
    waiting = table_grad if spec.tie or execution.shard or not (earlier or execution.in_backward) else 0
    for layer in {0, spec.layers - 1, max(0, execution.recompute_layers - 1)}:
        later = (spec.layers - 1 - layer) * block_grad / shards
        done = 0.0 if execution.in_backward else earlier + later if lanes > 1 else earlier or later
        # The MLP's activations are the first to go, so only its gradients meet all of them.
        own = block_grad if execution.shard else matrix * stored * learns_tables
        moments.append((done + waiting + own, sum(saved[:layer]) + whole, backward + gathered))
        if execution.in_backward:
            moments.append((waiting + 2 * own, sum(saved[:layer]) + whole / 2, update + gathered))

    final = 0 if execution.in_backward else all_grads
    extra_tables = spec.tie + bool(earlier or execution.in_backward) + 2 * execution.shard
    moments.append((final + earlier * (lanes > 1) + extra_tables * table_grad, boundary, gathered))
    moments.append((final, 0, update))
    if recipe.whitened:  # One pass, and two fp32 copies of a projection's inputs.
        cost = policy.kernels(hardware, execution.precision, spec.vocab_size).shared_cost or 0
        copies = cost * (WHITENING_EXAMPLES - 1) * recipe.context  # Of a beginning that all share.
        reading = (recipe.context + WHITENING_TOKENS + copies) * activation_bytes(spec, product)
        moments.append((0, reading, 8 * WHITENING_TOKENS * spec.mlp + gathered))
    if recipe.group_size:
        rows = policy.rollouts_at_once(hardware, recipe, execution)
        cache = rows * size_above(recipe.context) * cached_bytes(spec, product)
        reading = min(PREFILL_TOKENS, rows * recipe.context) * activation_bytes(spec, product)
        moments.append((0, cache, reading + 12 * rows * spec.vocab_size + gathered))
    return moments


def _has_plain_head(spec: ModelSpec, recipe: Recipe) -> bool:
    """Whether the fused loss takes all of it."""
    if not spec.foreign:
        return not recipe.lora_token_ids
    learns_bias = not recipe.adapter and spec.head.removesuffix("weight") + "bias" in spec.shapes()
    return not (recipe.lora_token_ids or spec.foreign.logit_cap or learns_bias)


def _saved_per_token(spec: ModelSpec, recipe: Recipe, execution: Execution, hardware: Hardware) -> int:
    """The bytes that one block keeps for backward."""
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    if foreign := spec.foreign:
        per_pair = foreign.saved_per_pair + foreign.narrow_copies * (execution.precision != "fp32")
        if policy.quadratic_attention(hardware, execution.precision):
            per_pair = max(per_pair, 4 * spec.heads)
        share = 1 if execution.precision == "fp32" else foreign.narrow_share
        return int(foreign.saved_per_token * share) + per_pair * recipe.context
    grouped = policy.grouped_attention(hardware, execution.precision, masked=bool(spec.window))
    products = (
        (queries + keys) * spec.qk_norm + 2 * queries + 2 * (keys if grouped else queries) + 2 * spec.mlp
    )
    if spec.window:
        products += queries * len(spec.short_layers) // spec.layers
    if recipe.adapter:
        products += recipe.lora_rank * len(spec.block_matrices())
    if execution.compile:
        products += (2 if hardware.is_cpu else 1) * spec.width + spec.mlp
    saved = products * BYTES[execution.precision] + 4 * (2 * spec.width + 2 * spec.heads + spec.kv_heads)
    if policy.quadratic_attention(hardware, execution.precision):
        saved += 4 * spec.heads * recipe.context + 12 * queries
    saved += _kept_attention(spec, recipe, execution, hardware)
    return saved + (8 * spec.width if recipe.dropout else 0)


def _kept_attention(spec: ModelSpec, recipe: Recipe, execution: Execution, hardware: Hardware) -> int:
    kept = policy.product_attention(spec, recipe, execution, hardware)
    return policy.attention_weights(spec, recipe) if kept else 0


def _update_workspace(
    spec: ModelSpec, recipe: Recipe, execution: Execution, hardware: Hardware, lanes: int
) -> int:
    """Of one lane."""
    trained = spec.layers * trained_per_block(spec, recipe) if recipe.adapter else spec.parameters
    if recipe.polyak_cap and policy.fused_polyak(spec, execution, hardware):
        return 0
    if recipe.polyak_cap:  # Three of a stack, and no shape has over half of the weights.
        return 4 * 3 * min(policy.muon_stack_elements(hardware, trained, False), trained // 2)
    narrow = recipe.weights_dtype == "bf16" and not recipe.adapter
    bucket = policy.bucket_elements(hardware, trained, execution.in_backward)
    if not bucket:
        wide = 4 * min(SLICE, spec.parameters) * (6 if recipe.weights_dtype == "bf16" else 2)
    elif recipe.optimizer != "lion" and policy.fused_adamw(hardware) and not narrow:
        wide = 0
    else:  # The weights, their gradients, two states and two temporaries.
        wide = 4 * 6 * min(bucket, trained)
    if recipe.optimizer != "muon" or recipe.adapter:
        return wide
    if policy.fused_muon(spec, recipe, execution, hardware):
        shapes, product = spec.block_matrices().values(), BYTES[execution.muon_precision]
        return fused_muon.room_bytes(shapes, product, hardware.threads if lanes == 1 else 1)
    together, needs = policy.muon_stack_elements(hardware, trained, execution.in_backward), []
    for shape in set(spec.block_matrices().values()):
        size, square = math.prod(shape), min(shape) ** 2
        count = max(1, min(together // size, 2 * spec.layers))
        needs.append(4 * count * max(3 * size + 2 * square, size + 5 * square) * execution.nproc**0.5)
    if bucket:
        return int(max(wide, *needs))
    return int(max(needs)) + (wide if narrow else 0)
