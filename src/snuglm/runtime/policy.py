"""What to do on which device: pure functions of `Hardware`, so that absent GPUs can be tested."""

import math

from snuglm.config.execution import (
    ATTENTION_BAND,
    BYTES,
    CPU_PIECE,
    FROZEN_BYTES,
    GPU_PIECE,
    Execution,
    Kernels,
)
from snuglm.config.recipe import Recipe
from snuglm.config.spec import BLOCK_ROLES, RAW_ROLES, TABLE_ROLES, ModelSpec
from snuglm.core.errors import UserError
from snuglm.core.units import GIB, MIB
from snuglm.runtime.hardware import Hardware
from snuglm.runtime.host import LARGEST_KEPT, MOST_LANES
from snuglm.runtime.rates import moved_in_block, nominal_rates, operators_in_block

# In multiplications of a square projection. With less, a pass is mostly the interpreter's time.
LEAST_WORK_OF_A_LANE = 2**22
# Fused kernels leave the cores less to wait for, and the interpreter a larger share.
LEAST_FUSED_WORK_OF_A_LANE = 2**25
# Its memory for each token grows with the context, and each band has kernels that oneDNN must keep.
LONGEST_PRODUCT_ATTENTION = 1024
# In tokens. In native bf16, laying the weights out for a pass and interpreting it take as long as so many do.
NARROW_PASS_COST = 170
# The same in fp32 on AMD's processors, where each lane would copy all the weights into blocks.
WIDE_PASS_COST = 60
# The same with the own products, which the cores share with little loss.
OWN_PASS_COST = 250
# The same for a pass of a shared beginning alone. It is more where weights are converted or trained.
PREFIX_COST, UNREADY_PREFIX_COST = 40, 90
# Several hundred short rows. A run meets each of more rows too seldom to repay their memory.
TRUNK_TOKENS = 2**14
# Of a --memory-limit, an ample allowance for the interpreter, the libraries and the tokenizer.
BESIDE_A_STEP = GIB
NARROWEST_FUSED, WIDEST_BRIEF = 96, 192
# What the libraries keep for Muon, decoding or a wrapped model, and where each thread lays factors out.
BESIDE_OWN_PRODUCTS, ROOM_FOR_OWN_PRODUCTS = 20 * MIB, 5 * MIB // 4


def precision(hardware: Hardware, asked: str = "auto", unsuited: tuple[str, ...] = ()) -> tuple[str, str]:
    """The type of the matrix products, and why. `unsuited` are the model's `unsuited_precisions`."""
    if asked != "auto":
        return asked, "as asked" if asked in hardware.native else "as asked, though emulated and slow here"
    if "fp16" in unsuited:
        return "fp32", "this family's code in transformers fails in half precision"
    if "bf16" in hardware.native and "bf16" in unsuited:  # Pythia-70m's loss goes from 4.1 to 5.7 in bf16.
        kept = "fp16" if "fp16" in hardware.native and not hardware.is_cpu else "fp32"
        return kept, "the model was made in fp16, and may rely on digits that bf16 lacks"
    if "bf16" in hardware.native:
        return "bf16", "the device has it natively"
    if "fp16" in hardware.native and not hardware.is_cpu:
        return "fp16", "the device has no native bf16; the loss is scaled"
    return "fp32", "the device has no fast half precision"


def muon_precision(hardware: Hardware, asked: str = "auto") -> str:
    """Emulated bf16 makes the orthogonalisation 7 to 100 times slower than fp32."""
    return precision(hardware, asked)[0]


def grouped_attention(hardware: Hardware, precision: str, masked: bool) -> bool:
    """Whether a fused kernel takes grouped KV heads. On a GPU only flash does: half precision, no mask."""
    if hardware.is_cpu:
        return True
    return hardware.flash and precision != "fp32" and not masked


def quadratic_attention(hardware: Hardware, precision: str) -> bool:
    """Whether training keeps every attention score, because no fused kernel has a backward pass."""
    if hardware.kind == "cuda":
        # The memory-efficient kernel is in every build, and has bf16 where the card does.
        return precision == "bf16" and "bf16" not in hardware.native
    if hardware.kind == "xpu":
        return True
    return not hardware.is_cpu and not hardware.flash


def packed_attention(hardware: Hardware, precision: str) -> str | None:
    """The kernel that takes examples of different lengths in one call, if there is one."""
    if hardware.flash and precision != "fp32":
        return "flash"
    if hardware.kind == "cuda" and not quadratic_attention(hardware, precision):
        return "efficient"
    return None


def product_attention(spec: ModelSpec, recipe: Recipe, execution: Execution, hardware: Hardware) -> bool:
    """Whether attention may run as plain products in bf16, which keep its weights for backward.

    Without a norm the scores are too large to round. Recomputing and updating in backward have no say, so
    that they change no bit. The fused kernel is as fast and keeps nothing, except perhaps beside Intel's AMX.
    """
    if fused(spec, execution.precision, hardware) and not hardware.own_blas:
        return False
    native = _in_native_bf16(hardware, execution.precision)
    in_bands = recipe.context % ATTENTION_BAND == 0 and recipe.context <= LONGEST_PRODUCT_ATTENTION
    suits = spec.qk_norm and not (spec.foreign or spec.window or recipe.adapter or execution.compile)
    kept = execution.rows(recipe.batch_size) * recipe.context * spec.layers * attention_weights(spec, recipe)
    roomy = _allocated(spec, recipe, execution) + kept <= _plenty(execution, hardware)
    return native and in_bands and suits and roomy


def attention_weights(spec: ModelSpec, recipe: Recipe) -> int:
    """The bytes that products keep for a token in a block: in bf16, the keys that an average band reaches."""
    return spec.heads * (recipe.context + ATTENTION_BAND)


def replayed_tokens(spec: ModelSpec, recipe: Recipe, execution: Execution, hardware: Hardware) -> int:
    """The longest training pass to replay as a CUDA graph: a longer one keeps the device busy anyway.

    A graph holds its activations for good, so it is for where memory is plentiful. Without an adapter it
    holds a model's worth of gradients too, which is not repaid if some passes run beside it. With adapters
    on few blocks it takes the place of `trunk_tokens`, and so must serve the usual pass.
    """
    kernel = packed_attention(hardware, execution.precision)
    one_call = spec.head_dim % 8 == 0 and spec.head_dim <= 128 and (kernel == "flash" or not spec.window)
    plain = not (execution.compile or execution.recompute_layers or execution.in_backward or spec.foreign)
    alone = execution.nproc == 1 and execution.offload == "none"
    if not (hardware.graphs and kernel and one_call and plain and alone):
        return 0
    rates = nominal_rates(hardware)
    work = (4 if recipe.adapter else 6) * spec.block_parameters
    seconds = work / rates.products(execution.precision, spec.width, 4096)
    seconds += moved_in_block(spec, execution.precision, hardware.fused) / rates.bandwidth
    most = int(operators_in_block(recipe, hardware) * rates.operator_seconds / seconds)
    longest = execution.rows(recipe.batch_size) * recipe.context
    if not recipe.adapter and longest > most:
        return 0
    if (recipe.lora_layers or spec.layers) < spec.layers and longest > 2 * most:
        return 0
    free = min(hardware.memory, execution.memory_limit or hardware.memory)
    return most if _allocated(spec, recipe, execution) <= free / 3 else 0


def usually_replayed(most: int, recipe: Recipe, usual_share: float) -> int:
    """Of `replayed_tokens`, where the mean example has that share of the longest one's.

    Every pass is padded to the longest replayed one, so a rare long pass is left out.
    """
    usual = recipe.batch_tokens * usual_share
    return min(most, max(most // 4, int(2 * usual))) if recipe.adapter else most


def packs_on_gpu(spec: ModelSpec, precision: str, hardware: Hardware) -> bool:
    """Whether a pass costs by its tokens alone, however many examples they are of."""
    return spec.packs and packed_attention(hardware, precision) is not None


def usual_rows(recipe: Recipe, execution: Execution, usual_share: float) -> int:
    """How many usual examples a packed pass holds, in a batch that is half as long again as the mean."""
    whole = math.ceil(recipe.batch_size / execution.nproc)
    return max(execution.micro_batch, min(whole, int(execution.micro_batch / usual_share / 1.5)))


def trunk_tokens(spec: ModelSpec, recipe: Recipe, execution: Execution, hardware: Hardware) -> int:
    """Of so many tokens, what the blocks below the first adapter make is kept. Not where memory is short."""
    varies = recipe.lora_token_ids or recipe.dropout or recipe.group_size
    if varies or (recipe.lora_layers or spec.layers) >= spec.layers:
        return 0
    roomy = (
        execution.offload == "none" and not execution.recompute_layers and recipe.batch_tokens <= TRUNK_TOKENS
    )
    plain = not (spec.foreign or execution.compile or replayed_tokens(spec, recipe, execution, hardware))
    unpadded = not kernels(hardware, execution.precision, spec.vocab_size).few_shapes
    return TRUNK_TOKENS if roomy and plain and unpadded and execution.nproc == 1 else 0


def replayed_decoding(hardware: Hardware, offload: str, processes: int = 1) -> bool:
    """Streamed and sharded weights do not stay in one place."""
    return hardware.graphs and offload == "none" and processes == 1


def fused(spec: ModelSpec, precision: str, hardware: Hardware) -> bool:
    """Whether snuglm's own kernels run. A CPU's take a second to compile, which a toy would not repay."""
    return hardware.fused and (not hardware.is_cpu or (precision != "fp16" and spec.width >= NARROWEST_FUSED))


def fused_attention(spec: ModelSpec, context: int, execution: Execution, hardware: Hardware) -> bool:
    is_own = spec.packs and not execution.compile and fused(spec, execution.precision, hardware)
    return is_own and context <= _fused_keys(hardware, execution.precision)


def can_draw_errors(spec: ModelSpec, precision: str, hardware: Hardware) -> bool:
    """Elsewhere a recipe with `draws_errors` takes the exact gradient."""
    return hardware.is_cpu and fused(spec, precision, hardware)


def own_products(spec: ModelSpec, precision: str, hardware: Hardware) -> bool:
    """Whether the fused kernels include the matrix products."""
    return _has_own_products(hardware) and fused(spec, precision, hardware)


def fused_muon(spec: ModelSpec, recipe: Recipe, execution: Execution, hardware: Hardware) -> bool:
    """Whether Muon's whole update is one of them. An adapter's matrices are too narrow to gain."""
    plain = recipe.weights_dtype == "fp32" and execution.nproc == 1 and not recipe.adapter
    return plain and execution.muon_precision != "fp16" and own_products(spec, execution.precision, hardware)


def fused_polyak(spec: ModelSpec, execution: Execution, hardware: Hardware) -> bool:
    """Whether a Polyak step's whole update is one of them."""
    return hardware.is_cpu and execution.nproc == 1 and fused(spec, execution.precision, hardware)


def _has_own_products(hardware: Hardware) -> bool:
    """They are measured only with AMD's AVX-512."""
    return hardware.slow_blas and hardware.fused and not hardware.old_compiler


def scores_as_stored(spec: ModelSpec, dtype: str, offload: str, hardware: Hardware) -> bool:
    """Whether, for scoring in fp32, matrices that are stored in bf16 stay so. The products widen them."""
    return dtype == "fp32" and offload == "none" and own_products(spec, dtype, hardware)


def estimates_in_bf16(spec: ModelSpec, hardware: Hardware) -> bool:
    """Whether a loss that may be half a percent off is taken in bf16, whatever the model is loaded for.

    The own products round any weight as they read it.
    """
    suits = "bf16" not in spec.unsuited_precisions
    return suits and _in_native_bf16(hardware, "bf16") and own_products(spec, "bf16", hardware)


def wide_results(hardware: Hardware) -> bool:
    """Whether cuBLAS gives a product of half precision in fp32. Before Ampere that fails for bf16."""
    return hardware.kind == "cuda" and hardware.fused and "bf16" in hardware.native


def fused_adamw(hardware: Hardware) -> bool:
    """On a Mac the fused kernel cannot unscale and skip. On Arc it computes in fp64, which some lack."""
    return hardware.kind != "mps" and hardware.fp64


def loss_rows(hardware: Hardware, vocab_size: int) -> int:
    """Rows of logits per chunk: enough for the products to run at full speed, in little memory."""
    if hardware.is_cpu:  # The own products stay fast in a room that the allocator keeps, if 256 rows fit it.
        return max(
            256, min(1024, (LARGEST_KEPT * 7 // 32 if _has_own_products(hardware) else 2**23) // vocab_size)
        )
    return max(256, 2**25 // vocab_size // 128 * 128)


def _in_native_bf16(hardware: Hardware, precision: str) -> bool:
    return hardware.is_cpu and precision == "bf16" and "bf16" in hardware.native


def pass_cost(spec: ModelSpec, precision: str, hardware: Hardware) -> float:
    """`Kernels.pass_cost` in training this model."""
    if own_products(spec, precision, hardware):
        return OWN_PASS_COST
    if precision == "fp32":
        return WIDE_PASS_COST if hardware.products_by_columns or hardware.slow_blas else 0.0
    return NARROW_PASS_COST if _in_native_bf16(hardware, precision) else 0.0


def _fused_keys(hardware: Hardware, precision: str) -> int:
    """Each thread holds an example's keys in fp32. Over many, PyTorch's kernel may gain from AMX."""
    return 0 if not hardware.is_cpu else 768 if hardware.own_blas and precision != "fp32" else 4096


def kernels(hardware: Hardware, precision: str, vocab_size: int) -> Kernels:
    return Kernels(
        precision=precision,
        grouped_attention=grouped_attention(hardware, precision, masked=False),
        grouped_masked_attention=grouped_attention(hardware, precision, masked=True),
        loss_rows=loss_rows(hardware, vocab_size),
        packed_attention=packed_attention(hardware, precision),
        few_shapes=hardware.kind == "mps",
        # It compiles and keeps a kernel for each shape, so only the few shapes of decoding go to it.
        onednn_rows=0 if hardware.own_blas else 8 if hardware.products_by_columns else 64,
        copies_keys=not hardware.is_cpu,
        fused_keys=_fused_keys(hardware, precision),
    )


def shared_cost(spec: ModelSpec, recipe: Recipe, execution: Execution, hardware: Hardware) -> float | None:
    """`Kernels.shared_cost` in a training pass. Dropout differs between examples."""
    if not spec.packs or recipe.dropout:
        return None
    return kernels(hardware, execution.precision, spec.vocab_size).shared_cost


def prefix_cost(spec: ModelSpec, recipe: Recipe, execution: Execution, hardware: Hardware) -> float | None:
    """In tokens, what it costs to give the beginning that a batch shares a pass of its own. None for never.

    A GPU takes a batch in one pass unless memory is short. Then the beginning's keys would find no room
    beside recomputed blocks, and another pass would stream the weights again.
    """
    plain = not (execution.compile or execution.recompute_layers or execution.in_backward or spec.foreign)
    alone = execution.nproc == 1 and execution.offload == "none"
    if not (hardware.is_cpu and plain and alone and shared_cost(spec, recipe, execution, hardware)):
        return None
    cost = (
        PREFIX_COST if recipe.adapter and recipe.frozen_dtype == execution.precision else UNREADY_PREFIX_COST
    )
    return max(cost, NARROW_PASS_COST * _in_native_bf16(hardware, execution.precision))


def micro_batch_tokens(hardware: Hardware, frozen: bool = False) -> int:
    """Beyond this a pass costs memory and gains no speed. It is less where weights lie ready and `frozen`."""
    if hardware.is_cpu:
        return 2048 if not frozen else 1024 if _has_own_products(hardware) else 768
    return 8192 if hardware.kind == "mps" else 65536


def pass_tokens(spec: ModelSpec, hardware: Hardware, frozen: bool = False) -> int:
    """`micro_batch_tokens` in training this model. With the own products, a narrow one's pass is brief."""
    is_brief = _has_own_products(hardware) and NARROWEST_FUSED <= spec.width <= WIDEST_BRIEF and not frozen
    return micro_batch_tokens(hardware, frozen) * (2 if is_brief else 1)


def rollouts_at_once(hardware: Hardware, recipe: Recipe, execution: Execution) -> int:
    """Tied to the micro-batch, so that what lowers the memory of training lowers that of the cache too."""
    share = -(-recipe.batch_size // execution.nproc)
    return min(share, 8 * execution.micro_batch, 64 if hardware.kind in ("cpu", "mps") else 256)


def collective_backend(hardware: Hardware) -> str:
    if hardware.collectives:
        return {"cuda": "cpu:gloo,cuda:nccl", "xpu": "cpu:gloo,xpu:xccl"}.get(hardware.device, "gloo")
    if hardware.kind == "xpu":  # Gloo takes CUDA tensors, but not these.
        raise UserError("This build of PyTorch has no XCCL, which several Intel GPUs need. Use --nproc 1.")
    return "gloo"


def inference_dtype(hardware: Hardware, parameters: int, unsuited: tuple[str, ...] = ()) -> str:
    """Small models stay fp32; those over 2 GiB, or over a third of the memory, are halved."""
    if 4 * parameters <= min(2 * GIB, hardware.memory / 3) or "fp16" in unsuited:
        return "fp32"
    return "bf16" if (hardware.is_cpu or "bf16" in hardware.native) and "bf16" not in unsuited else "fp16"


def compute_for(hardware: Hardware, weights_dtype: str) -> str:
    """The arithmetic for inference with weights of this type: their own, unless it is slow here."""
    return weights_dtype if weights_dtype in hardware.native else "fp32"


def fixed_memory(hardware: Hardware, compiled: bool, processes: int, foreign: bool = False) -> int:
    """What a training process holds besides tensors: the interpreter and libraries, or a GPU's context."""
    if hardware.is_cpu:
        compiler = 230 if compiled else 0
        collectives = 60 if processes > 1 else 0
        transformers = 120 if foreign else 0
        return (262 + compiler + collectives + transformers) * MIB
    if hardware.kind == "mps":
        return 200 * MIB
    return 900 * MIB if processes > 1 else 600 * MIB


def uncounted_memory(hardware: Hardware, processes: int = 1) -> int:
    """A GPU's context, which PyTorch's allocator neither counts nor limits."""
    return fixed_memory(hardware, False, processes) if hardware.device in ("cuda", "xpu") else 0


def process_bytes(
    spec: ModelSpec,
    hardware: Hardware,
    precision: str,
    compiled: bool = False,
    processes: int = 1,
    lanes: int = 0,
    adapted: bool = True,
    plain_muon: bool = False,
) -> int:
    """All that a process holds for this model besides tensors. BLAS's buffers count only with `lanes`.

    `plain_muon` is whether Muon multiplies a whole model's matrices by the libraries.
    """
    fixed = fixed_memory(hardware, compiled, processes, spec.foreign is not None)
    kernels = kernel_memory(hardware, precision, spec.width, lanes, adapted or spec.foreign is not None)
    if own_products(spec, precision, hardware) and not compiled and (adapted or not spec.count(*RAW_ROLES)):
        kernels = ROOM_FOR_OWN_PRODUCTS * hardware.threads
        kernels += 0 if lanes and not (plain_muon or spec.foreign) else BESIDE_OWN_PRODUCTS
    return fixed + tokenizer_memory(hardware, spec.vocab_size) + kernels


def tokenizer_memory(hardware: Hardware, vocab_size: int) -> int:
    """Beyond that of a small one, which `fixed_memory` has.

    It keeps 500 bytes for a token. Reading it takes more, and up to 32 MiB of that is not used again.
    """
    tokens = max(0, vocab_size - 8192) * hardware.is_cpu
    return 500 * tokens + min(800 * tokens, 32 * MIB)


def kernel_memory(hardware: Hardware, precision: str, width: int, lanes: int, many_shapes: bool) -> int:
    """What products keep: BLAS its buffers, and on a CPU oneDNN the code that it generates.

    With `many_shapes`, even one lane fills the cache that is there for them all.
    """
    if not hardware.is_cpu:  # On an H100 cuBLAS has 32 MiB for forward's thread and for backward's.
        return 64 * MIB if hardware.device == "cuda" else 0
    if precision == "fp32" and not hardware.slow_blas:
        sets = lanes and max(lanes, min(2, hardware.threads))  # Measured on two cores.
        return 16 * MIB * sets * min(width, 128) // 128
    return (20 + 25 * (most_lanes(hardware) if many_shapes or precision == "fp32" else lanes)) * MIB


def piece_elements(hardware: Hardware) -> int:
    return CPU_PIECE if hardware.is_cpu else GPU_PIECE


def stored_frozen_bytes(spec: ModelSpec, dtype: str, table_dtype: str) -> int:
    """A whole frozen model's. Where the blocks are quantized, the rest stays in `table_dtype`."""
    in_blocks = spec.count(*BLOCK_ROLES)
    return int(
        in_blocks * FROZEN_BYTES[dtype] + (spec.parameters - in_blocks) * BYTES.get(dtype, BYTES[table_dtype])
    )


def streamed_bytes(spec: ModelSpec, dtype: str, stored_dtype: str) -> int:
    """What a streamed model takes where it waits. Only the device widens it."""
    return stored_frozen_bytes(spec, stored_dtype if dtype == "fp32" else dtype, stored_dtype)


def frozen_bytes(spec: ModelSpec, dtype: str, table_dtype: str, offload: str, hardware: Hardware) -> int:
    """What a frozen model takes of the device: its weights, or the pieces that are being fetched."""
    piece = min(piece_elements(hardware), max(spec.vocab_size * spec.width, spec.block_parameters // 3))
    decoding = 0 if dtype in BYTES else (2 if fused(spec, "bf16", hardware) else 6) * piece
    if offload == "none" or (offload == "host" and hardware.unified):
        return stored_frozen_bytes(spec, dtype, table_dtype) + decoding
    small = spec.parameters - spec.count(*BLOCK_ROLES, *TABLE_ROLES)
    return 4 * small + 2 * piece * BYTES.get(dtype, BYTES[table_dtype]) + decoding


def bucket_elements(hardware: Hardware, trained: int, in_backward: bool) -> int:
    """How many of the `trained` weights are updated at once. A GPU must not wait for launches."""
    if hardware.is_cpu:
        return 0
    if in_backward:  # Memory is short, and the activations are still there.
        return 2**22
    return min(2**25, max(2**24, trained // 16))


def muon_stack_elements(hardware: Hardware, trained: int, in_backward: bool) -> int:
    """How many numbers Muon orthogonalises at once: few enough for a CPU's cache, enough to fill a GPU."""
    if in_backward:
        return 0
    return 2**20 if hardware.is_cpu else bucket_elements(hardware, trained, in_backward)


def _allocated(spec: ModelSpec, recipe: Recipe, execution: Execution) -> float:
    """Roughly the bytes of a step that saves none."""
    tokens = execution.rows(recipe.batch_size) * recipe.context
    weights = spec.parameters * (FROZEN_BYTES[recipe.frozen_dtype] if recipe.adapter else 16)
    return weights + 4 * tokens * spec.layers * (8 * spec.width + 2 * spec.mlp)


def _plenty(execution: Execution, hardware: Hardware) -> float:
    """A CPU's step that takes no more than this may spend memory on speed."""
    limited = execution.memory_limit - BESIDE_A_STEP if execution.memory_limit else math.inf
    return min(hardware.total_memory / execution.nproc, limited) / 4


def keeps_freed_memory(spec: ModelSpec, recipe: Recipe, execution: Execution, hardware: Hardware) -> bool:
    """Whether a CPU step holds on to the memory it frees, which it does where there is plenty.

    That saves a sixth of its time or more in page faults, and wastes a third or more of what it takes.
    """
    allocated = _allocated(spec, recipe, execution)
    if allocated <= 300 * MIB and not execution.memory_limit:
        return True
    saves_memory = execution.recompute_layers or execution.in_backward or execution.offload != "none"
    return not saves_memory and allocated <= _plenty(execution, hardware)


def reused_bytes(execution: Execution, spare: float = math.inf) -> int:
    """A lean step reuses the room of smaller tensors.

    Their holes have come to 11 times that, and must fit in what is `spare` above the predicted peak.
    """
    return int(max(MIB, min(LARGEST_KEPT, spare / 16, (execution.memory_limit or math.inf) / 256)))


def most_lanes(hardware: Hardware) -> int:
    """A lane takes one core."""
    return hardware.threads if hardware.is_cpu and hardware.threads <= MOST_LANES else 1


def lanes(spec: ModelSpec, recipe: Recipe, execution: Execution, hardware: Hardware) -> int:
    """How many passes a CPU runs side by side, sharing the rows of one micro-batch.

    Each has gradients of its own, and would decode or fetch the weights again.
    """
    count, rows = most_lanes(hardware), execution.rows(recipe.batch_size)
    ready = recipe.frozen_dtype in BYTES if recipe.adapter else recipe.weights_dtype == "fp32"
    alone = execution.nproc == 1 and not (execution.in_backward or execution.compile or spec.foreign)
    least = LEAST_FUSED_WORK_OF_A_LANE if fused(spec, execution.precision, hardware) else LEAST_WORK_OF_A_LANE
    worth = rows >= count and rows * recipe.context * spec.width**2 >= count * least
    worth = worth and (execution.precision == "fp32" or not own_products(spec, execution.precision, hardware))
    roomy = execution.offload == "none" and keeps_freed_memory(spec, recipe, execution, hardware)
    return count if hardware.side_by_side and ready and alone and worth and roomy else 1


def allocator_slack(hardware: Hardware) -> float:
    """What fragmentation adds, as a share of the memory that a step takes and returns."""
    return 0.05 if hardware.is_cpu or hardware.expandable else 0.12


def seconds_to_repay_compiling(hardware: Hardware) -> float:
    """A cold compile takes up to a minute, and saves a GPU a quarter or more. A CPU gains nothing."""
    return math.inf if hardware.is_cpu else 240
