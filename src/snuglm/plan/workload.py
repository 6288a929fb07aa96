"""Planning a step without data: what `plan`, `bench step` and `profile` start from."""

import dataclasses
import math
from dataclasses import dataclass

from snuglm.config.adapter import Adapter
from snuglm.config.execution import BYTES, FROZEN_BYTES
from snuglm.config.feedback import GROUP_SIZE
from snuglm.config.jobs import PlanJob, Workload
from snuglm.config.shape import DEFAULT_VOCAB_SIZE
from snuglm.config.spec import BLOCK_ROLES, ModelSpec
from snuglm.core.errors import UserError
from snuglm.core.events import Reporter, silent
from snuglm.data.text.shards import Dataset
from snuglm.plan import tune_defaults
from snuglm.plan.fitting import Machine, Plan
from snuglm.plan.memory import stored_bytes
from snuglm.plan.planner import Planner
from snuglm.plan.sizing import BaseTraits
from snuglm.runtime import policy
from snuglm.runtime.cards import named
from snuglm.runtime.detect import detect
from snuglm.runtime.hardware import Hardware
from snuglm.store.checkpoint_folder import KEEP
from snuglm.weights.locate import model_config, model_if_here
from snuglm.weights.new_tokens import untrained_tokens, why_learned

MEASURING_SECONDS = 1.5
# What stands in for the data and the weights, which a plan does not need.
USUAL_EXAMPLES, USUAL_LENGTH, USUAL_EMBEDDING_RMS = 1000, 512, 0.02
USUAL_PROMPT = 128


@dataclass(frozen=True)
class PlanResult:
    fits: bool
    parameters: int
    model: str
    device: str
    estimate: bool  # True when the device is not here, so nothing was measured.
    peak_memory_bytes: int
    memory_limit_bytes: int
    memory: dict[str, int]
    execution: dict[str, object]
    summary: str
    recipe: dict[str, object]
    tokens_per_second: float
    steps: int
    total_seconds: float
    reasons: dict[str, str]
    advice: str | None
    total_memory_bytes: int = 0  # Of one device, of which `memory_limit_bytes` may be used.
    memory_note: str = ""  # Where those two figures come from.
    disk_bytes: int = 0  # The run's checkpoints, and any quantized copy of its base.
    download_bytes: int = 0  # The weights of --init that are not here.
    host_shortfall_bytes: int = 0  # What the host lacks for --offload host.


def plan_workload(
    workload: Workload, machine: Machine, measuring_seconds: float = 0.0
) -> tuple[Planner, Plan]:
    vocab_size, tokens = workload.vocab_size, None
    if workload.data is not None:
        dataset = Dataset.open(workload.data)
        if vocab_size not in (None, dataset.vocab_size):
            raise UserError(f"{workload.data} has a vocabulary of {dataset.vocab_size:,}. Drop --vocab-size.")
        vocab_size, tokens = dataset.vocab_size, dataset.train.tokens
    usual = 49152 if (workload.shape.preset or "").lower() == "135m" else DEFAULT_VOCAB_SIZE
    planner = Planner(workload.recipe, workload.execution, machine, measuring_seconds=measuring_seconds)
    return planner, planner.pretraining(workload.shape, vocab_size or usual, tokens)


def _plan_tuning(job: PlanJob, machine: Machine, spec: ModelSpec, stored_dtype: str) -> tuple[Planner, Plan]:
    """For conversations that all have the full length."""
    workload = job.workload
    planner = Planner(
        workload.recipe,
        dataclasses.replace(workload.execution, compile=False),  # Conversations differ in length.
        machine,
        measuring_seconds=MEASURING_SECONDS,
        stored_dtype=stored_dtype,
    )
    context = workload.shape.context or min(USUAL_LENGTH, spec.context)
    traits = BaseTraits(spec, native=False, embedding_rms=USUAL_EMBEDDING_RMS)
    longest, fixed, data = context, {}, f"{USUAL_EXAMPLES:,} conversations of {context:,} tokens"
    examples, batch_size = USUAL_EXAMPLES, workload.recipe.batch_size
    if job.method == "dpo":
        precision = policy.precision(machine.hardware, workload.execution.precision)[0]
        cost = (
            policy.kernels(machine.hardware, precision, spec.vocab_size).shared_cost if spec.packs else None
        )
        longest = math.ceil(context * (2 if cost is None else 1.5 + cost / 2))
        data = f"{examples:,} pairs with sides of {context:,} tokens, half of which are the prompt"
        batch_size = tune_defaults.for_pairs(examples, batch_size, spec).batch_size
    elif job.method == "grpo":
        size, limit = job.group_size or GROUP_SIZE, job.max_tokens or tune_defaults.reply_tokens(spec)
        longest = workload.shape.context or min(spec.context, USUAL_PROMPT + limit)
        fixed, data = (
            {"group_size": size, "max_tokens": limit},
            f"prompts and replies of {longest:,} tokens together",
        )
        examples, batch_size = (
            USUAL_EXAMPLES // 2 * size,
            tune_defaults.for_rewards(1, batch_size, size, spec).batch_size,
        )
        planner = dataclasses.replace(planner, flags=dataclasses.replace(planner.flags, shard=False))
    planner = dataclasses.replace(planner, recipe=dataclasses.replace(workload.recipe, batch_size=batch_size))
    epochs, full = 1 if job.method in ("dpo", "grpo") else None, False if job.method else None
    tokens, about_tokens = _learned_tokens(job, spec)
    found = planner.tuning(traits, examples, longest, epochs, job.adapter, tokens, full, fixed)
    reasons = {name: why for name, why in found.reasons.items() if name != "epochs"}
    if about_tokens:
        reasons["lora_tokens"] = about_tokens
    reasons["data"] = f"taken to be {data}"
    return planner, dataclasses.replace(found, reasons=reasons)


def _learned_tokens(job: PlanJob, spec: ModelSpec) -> tuple[tuple[int, ...], str | None]:
    """And the reason to show. The weights are read only if the adapter skips the first blocks."""
    flags = job.adapter
    adapter = Adapter(1, 1, flags.lora_targets, layers=flags.lora_layers)
    if flags.lora_tokens or not adapter.blocks_skipped(spec.matrices()):
        # Their ids would need the tokenizer. Any one takes the backward pass through every block.
        return (0,) if flags.names_tokens else (), None
    assert job.init is not None
    if not (base := model_if_here(job.init)):
        return (), (
            "taken to be none, since the model is not all here. If it never learned its template's "
            "tokens, the backward pass goes through every block: plan with one of them in --lora-tokens"
        )
    if not (tokens := untrained_tokens(base)):
        return (), None
    return tokens, f"{why_learned(base, tokens)}, so the backward pass goes through every block"


def _disk_bytes(found: Plan) -> int:
    """While a checkpoint is written, those that are kept are still there."""
    size = (KEEP + 1) * sum(stored_bytes(found.spec, found.recipe))
    if found.recipe.frozen_dtype not in BYTES:
        size += int(found.spec.count(*BLOCK_ROLES) * FROZEN_BYTES[found.recipe.frozen_dtype])
    return size


def plan(job: PlanJob, report: Reporter = silent) -> PlanResult:
    flags = job.workload.execution
    hardware = named(job.gpu, job.gpus or flags.nproc or 1) if job.gpu else detect(flags.device)
    if job.gpu and hardware.kind == "mps":
        # One chip is sold with several sizes of memory, and a limit above the smallest names the size.
        total = max(hardware.total_memory, flags.memory_limit or 0)
        hardware = dataclasses.replace(hardware, total_memory=total)
    nproc = flags.nproc or job.gpus or hardware.count
    machine, download = Machine(hardware, nproc, nproc), 0
    if job.init:
        spec, stored_dtype, download = model_config(job.init, report)
        planner, found = _plan_tuning(job, machine, spec, stored_dtype)
    else:
        planner, found = plan_workload(job.workload, machine, MEASURING_SECONDS)
    if hardware.is_cpu and nproc > 1 and found.recipe.steps:
        # The measurement had all the cores, which the workers will share.
        found = dataclasses.replace(found, step_seconds=found.step_seconds * nproc)
    recipe = found.recipe
    return PlanResult(
        fits=found.fits,
        parameters=found.spec.parameters,
        model=found.spec.describe(),
        device=f"{nproc} x {hardware.name}" if nproc > 1 else hardware.name,
        estimate=bool(job.gpu),
        peak_memory_bytes=found.memory.peak,
        memory_limit_bytes=found.limit,
        memory=dataclasses.asdict(found.memory),
        execution=found.execution.by_flag(recipe),
        summary=found.execution.describe(recipe.batch_size),
        recipe=dataclasses.asdict(recipe),
        tokens_per_second=found.tokens_per_second,
        steps=found.steps,
        total_seconds=60 * recipe.minutes if recipe.minutes else found.steps * found.step_seconds,
        reasons=found.reasons,
        advice=None if found.fits else planner.shortfall(found),
        total_memory_bytes=hardware.total_memory,
        memory_note=_memory_note(job, hardware, found.limit),
        disk_bytes=_disk_bytes(found),
        download_bytes=download,
        host_shortfall_bytes=found.host_shortfall,
    )


def _memory_note(job: PlanJob, hardware: Hardware, limit: int) -> str:
    given = job.workload.execution.memory_limit
    if limit == given:
        beyond = ", which is more than the device has" if given > hardware.total_memory else ""
        return f"set by --memory-limit{beyond}"
    if hardware.kind == "mps" and given:
        return "the share that macOS gives the GPU"
    if hardware.kind == "mps" and job.gpu:
        return "the share that macOS gives the GPU; for a Mac with more, give its size as --memory-limit"
    return "what the driver leaves" if job.gpu else "what is free now"
