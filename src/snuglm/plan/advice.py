"""Saying why a plan is as it is, and what would fit when it does not."""

import dataclasses

from snuglm.config.execution import ExecutionFlags
from snuglm.config.recipe import Recipe
from snuglm.config.shape import PRESETS, Shape
from snuglm.core.units import format_size
from snuglm.plan.fitting import SAVERS, Fitter, Plan
from snuglm.runtime import policy
from snuglm.runtime.cards import APPLE_GPU_SHARE


def without_memory_flags(flags: ExecutionFlags) -> ExecutionFlags:
    """The flags without those that cost memory."""
    return dataclasses.replace(
        flags,
        micro_batch=None,
        grad_checkpoint=None,
        recompute_layers=None,
        shard=None,
        compile=None,
        offload=None,
    )


def execution_reasons(fitter: Fitter, wanted: Recipe, plan: Plan) -> dict[str, str]:
    flags, hardware, execution, recipe = fitter.flags, fitter.machine.hardware, plan.execution, plan.recipe
    to_fit = f"to {'fit in' if plan.fits_device else 'come nearest to'} {format_size(plan.limit)}"
    reasons = {
        "precision": "{}: {}".format(
            *policy.precision(hardware, flags.precision, plan.spec.unsuited_precisions)
        )
    }
    if flags.nproc is None and execution.nproc < hardware.most_processes:
        why = "the others are unlike" if hardware.collectives else "this PyTorch has no NCCL to join them"
        reasons["nproc"] = f"{execution.nproc} of {hardware.most_processes} GPUs: {why}; --nproc adds them"
    if flags.micro_batch is None:
        whole = execution.accumulation(recipe.batch_size) == 1
        why = "the whole batch in one pass" if whole else f"the fastest found {to_fit}"
        usual = policy.usual_rows(recipe, execution, fitter.usual_share) * execution.nproc
        if (
            not whole
            and usual >= recipe.batch_size
            and policy.packs_on_gpu(plan.spec, execution.precision, hardware)
        ):
            why = "so many of the longest rows leave room for a usual batch in one pass"
        reasons["micro_batch"] = f"{execution.micro_batch}: {why}"
    if execution.recompute_layers and flags.grad_checkpoint is None and flags.recompute_layers is None:
        reasons["grad_checkpoint"] = f"{execution.recompute_layers} of {plan.spec.layers} blocks, {to_fit}"
    if execution.shard and flags.shard is None:
        why = "updating in backward needs it" if flags.in_backward else "a whole copy does not fit"
        reasons["shard"] = f"FSDP2: {why}"
    if execution.in_backward and flags.in_backward is None:
        reasons["in_backward"] = f"on, {to_fit}"
    if flags.compile is None:
        if execution.compile:
            reasons["compile"] = "on: the run is long enough to repay it"
        elif plan.spec.foreign:
            reasons["compile"] = "off: only Llama and Qwen models are compiled"
        elif fitter.worth_compiling:
            replays = policy.replayed_tokens(plan.spec, recipe, execution, hardware)
            reasons["compile"] = (
                "off: CUDA graphs are faster for passes this short" if replays else f"off, {to_fit}"
            )
        else:
            reasons["compile"] = (
                f"off: {'it would not repay its time' if hardware.can_compile else 'no compiler'}"
            )
    if recipe.adapter:
        reasons |= _holding_reasons(fitter, wanted, plan)
    if recipe.clip != wanted.clip:
        reasons["clip"] = "off: updating in backward comes before the gradient norm is known"
    for name in ("optimizer", "weights_dtype", "batch_size"):
        if getattr(recipe, name) != getattr(wanted, name):
            reasons[name] = f"{getattr(recipe, name)} and not {getattr(wanted, name)}, {to_fit}"
    if recipe.batch_size != wanted.batch_size and execution.in_backward and flags.micro_batch:
        reasons["batch_size"] = f"{recipe.batch_size}: updating in backward takes one micro-batch a step"
    return reasons


def _holding_reasons(fitter: Fitter, wanted: Recipe, plan: Plan) -> dict[str, str]:
    dtype, offload, reasons = plan.recipe.frozen_dtype, plan.execution.offload, {}
    size = format_size(policy.streamed_bytes(plan.spec, dtype, fitter.stored_dtype))
    if offload != "none" and fitter.flags.offload is None and plan.fits:
        reasons["offload"] = (
            f"{offload}: streaming the {size} of frozen weights is the fastest way "
            f"to fit in {format_size(plan.limit)}, and changes nothing that is learned"
        )
    if dtype == wanted.frozen_dtype:
        return reasons
    if dtype == fitter.stored_dtype:
        return reasons | {"base_dtype": f"{dtype}, as the model stores them, which loses nothing"}
    hardware = fitter.machine.hardware
    exact = fitter.fastest_holding(wanted, frozenset(), [fitter.stored_dtype])
    why = f"no exact way fits in {format_size(plan.limit)}"
    if exact.host_shortfall:
        why = (
            f"exact ones exceed the {format_size(hardware.host_memory)} free on the host; see --offload disk"
        )
    elif exact.fits:
        slower = fitter.cost(exact) / fitter.cost(plan)
        why = f"--base-dtype {fitter.stored_dtype} is exact, but would take {slower:.1f} times as long"
        if exact.execution.offload == "disk" and not hardware.unified:
            assumed = "assumed" if hardware.rated_flops else "free"
            why += f", from disk, with {format_size(hardware.host_memory)} of host memory {assumed}"
    bits = 4 if dtype == "nf4" else 16
    text = f"{dtype}: the frozen weights are rounded to {bits} bits, which changes the result a little; {why}"
    return reasons | {"base_dtype": text}


def shortfall(fitter: Fitter, plan: Plan, begun: bool = False) -> str:
    """By how much a plan does not fit, and what would."""
    need, limit, memory = plan.memory.peak, plan.limit, "memory"
    if plan.host_shortfall:
        limit, memory = fitter.machine.hardware.host_memory, "the host's memory for --offload host"
        need = limit + plan.host_shortfall
    return (
        f"This does not fit: it needs {format_size(need)} of {memory}, {format_size(need - limit)} more than "
        f"the {format_size(limit)} available. {what_would_fit(fitter, plan.recipe, begun)}"
    )


def what_would_fit(fitter: Fitter, recipe: Recipe, begun: bool = False) -> str:
    flags = dataclasses.replace(without_memory_flags(fitter.flags), in_backward=None)
    fitter = dataclasses.replace(fitter, flags=flags, worth_compiling=False)
    least = fitter.fit(recipe)
    if least.fits:
        return f"It would fit with {_as_flags(least, recipe)}."
    more = f"at least {format_size(least.memory.peak)} (a larger device or --memory-limit)"
    if fitter.machine.hardware.kind == "mps":
        whole = format_size(least.memory.peak / APPLE_GPU_SHARE)
        more = f"at least {format_size(least.memory.peak)} for the GPU, which a Mac with {whole} can give"
    if begun:
        return f"This run can continue with {more}, or on more devices."
    if (plan := fitter.fit(recipe, SAVERS)).fits:
        return f"It would fit with {_as_flags(plan, recipe)}, or as it is with {more}."
    for context in (recipe.context // 2, recipe.context // 4, recipe.context // 8):
        shorter = dataclasses.replace(recipe, context=context)
        if context >= 64 and (plan := fitter.fit(shorter, SAVERS)).fits:
            return (
                f"It would fit with --context {context} {_as_flags(plan, recipe)}, or as it is with {more}."
            )
    if recipe.adapter or fitter.spec.foreign:
        return f"It would fit with {more}. A smaller model or --lora-rank needs less."
    for name in reversed(PRESETS):
        spec = Shape(preset=name).resolve(fitter.spec.vocab_size)
        smaller = dataclasses.replace(recipe, context=spec.context)
        if dataclasses.replace(fitter, spec=spec).fit(smaller, SAVERS).fits:
            return f"The largest preset that would fit is {name}; this model would with {more}."
    return f"No preset would fit; this model would with {more}."


def _as_flags(plan: Plan, given: Recipe) -> str:
    recipe, execution = plan.recipe, plan.execution
    flags = {
        f"--optimizer {recipe.optimizer}": recipe.optimizer != given.optimizer,
        "--weights-dtype bf16": recipe.weights_dtype != given.weights_dtype,
        f"--base-dtype {recipe.base_dtype}": recipe.base_dtype != given.base_dtype,
        f"--offload {execution.offload}": execution.offload != "none",
        f"--batch-size {recipe.batch_size}": recipe.batch_size != given.batch_size,
        f"--micro-batch {execution.micro_batch}": True,
        "--grad-checkpoint": execution.recompute_layers,
        "--in-backward": execution.in_backward,
        "--shard": execution.shard,
    }
    return " ".join(text for text, needed in flags.items() if needed)
