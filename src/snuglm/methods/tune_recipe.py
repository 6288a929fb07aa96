"""What `tune` changes in a plan for conversations: quicker steps, turns for rare labels, an early end."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from snuglm.config.adapter import USUAL_RANKS
from snuglm.data.chat.holdout import SplitData
from snuglm.data.chat.labels import are_labels, with_rare_repeated
from snuglm.data.tokenizer.tokenizer import Tokenizer
from snuglm.evals.metrics import suitable_metric
from snuglm.methods.tune_job import TuneJob
from snuglm.plan import tune_defaults
from snuglm.runtime.hardware import Hardware

if TYPE_CHECKING:
    from snuglm.plan.fitting import Plan


@dataclass(frozen=True)
class QuickTuning:
    job: TuneJob
    data: SplitData
    tokenizer: Tokenizer
    hardware: Hardware
    stored_dtype: str
    by_heart: bool  # Whether only the training rows can tell when they are learned.

    def of(self, plan: "Plan") -> "Plan":
        return self._with_early_end(self._with_rare_turns(self._quickened(plan)))

    def _quickened(self, plan: "Plan") -> "Plan":
        from snuglm.plan.memory import predict

        job, recipe = self.job, plan.recipe
        if recipe.adapter and recipe.optimizer == "adamw":
            recipe = replace(recipe, **tune_defaults.QUICK_ADAPTER)  # type: ignore[arg-type]
            if self._suits_exact_steps(plan):
                exact = tune_defaults.for_exact_replies(recipe, plan.spec)
                memory = predict(plan.spec, exact, plan.execution, self.hardware, self.stored_dtype)
                if memory.peak <= max(plan.limit, plan.memory.peak):
                    recipe, plan = exact, replace(plan, memory=memory)
                    plan.reasons["optimizer"] = "Polyak steps from a whitened start: a prompt has one reply"
            spread = f"{recipe.lora_spread:g}"
            plan.reasons["lr"] = (
                f"{spread} times as high for an adapter's second matrix, 1/{spread} for its first"
            )
            if recipe.rates_by_depth:
                plan.reasons["lr"] += ", and less in lower blocks"
            if job.recipe.warmup_steps is None:
                recipe = replace(recipe, warmup_steps=min(recipe.warmup_steps, tune_defaults.QUICK_WARMUP))
        return replace(plan, recipe=recipe)

    def _with_rare_turns(self, plan: "Plan") -> "Plan":
        if self.job.epochs or not (plan.recipe.polyak_cap and are_labels(self.data.train)):
            return plan
        recipe = replace(plan.recipe, rare_turns=tune_defaults.RARE_TURNS)
        rows = len(with_rare_repeated(self.data.train, recipe.rare_turns))
        if rows == len(self.data.train):
            return plan
        plan.reasons["rare_turns"] = f"{recipe.rare_turns}: the most times that a pass has a rare label's row"
        if recipe.steps and not self.job.recipe.steps:  # The other rows must still come as often.
            recipe = replace(recipe, steps=math.ceil(recipe.steps * rows / len(self.data.train)))
        return replace(plan, recipe=recipe, steps=recipe.steps or plan.steps)

    def _with_early_end(self, plan: "Plan") -> "Plan":
        recipe, by_heart = plan.recipe, self.by_heart
        rows = len(with_rare_repeated(self.data.train, recipe.rare_turns))
        steps = tune_defaults.steps_of_evidence(rows, recipe.batch_size, by_heart)
        # By heart, it takes a pass to learn the rows before the two that show it.
        if self.job.has_length or (by_heart and not (recipe.polyak_cap and 1.5 * steps < plan.steps)):
            return plan
        plan.reasons["epochs"] = f"at most {plan.reasons['epochs']}; it ends once they are learned"
        recipe = replace(recipe, ends_early=steps, ends_by_heart=by_heart and self.data.val_is_held_out)
        if recipe.polyak_cap and not by_heart:
            pass_steps = tune_defaults.steps_of_a_pass(rows, recipe.batch_size)
            recipe = replace(recipe, pass_steps=pass_steps, asks_hardest=True)
        return replace(plan, recipe=recipe)

    def _suits_exact_steps(self, plan: "Plan") -> bool:
        recipe, is_small = plan.recipe, tune_defaults.is_small_task(len(self.data.train), plan.spec)
        # Without clipping, a later command could update in backward, before a step's length is known.
        if self.job.flags_for_adamw or recipe.lora_token_ids or not recipe.clip:
            return False
        if recipe.lora_rank != USUAL_RANKS[0] or not is_small or self.job.scoring.metric[:1] == ("overlap",):
            return False
        examples, tokenizer = [each for each in self.data.train if each.targets], self.tokenizer
        if not (tune_defaults.are_short(examples) and tune_defaults.agree(examples)):
            return False
        replies = [tokenizer.decode(tune_defaults.turns(each)[-1][1].tolist()) for each in examples]
        return suitable_metric(replies).name != "overlap"
