"""What is learned. A run keeps its recipe from the first step to the last."""

from dataclasses import dataclass
from typing import Literal

from snuglm.config.adapter import AdapterRecipe
from snuglm.config.settings import setting
from snuglm.config.spec import ModelSpec
from snuglm.core.errors import UserError
from snuglm.core.files import since_version


@dataclass(frozen=True)
class RecipeFlags:
    """What is learned (fixed once a run has begun)."""

    steps: int | None = setting(None, "Train for this many optimizer steps.", minimum=1, maximum=10**12)
    minutes: float | None = setting(
        None,
        "Budget of the whole job, start-up included, added up over restarts.",
        metavar="M",
        above=0,
        maximum=10**7,
    )
    batch_size: int | None = setting(
        None,
        "Sequences, conversations, pairs or replies per optimizer step, all devices together.",
        minimum=1,
        maximum=2**18,
    )
    optimizer: Literal["muon", "adamw", "lion"] | None = setting(
        None, "Muon learns fastest; Lion needs the least memory."
    )
    lr: float | None = setting(
        None, "Peak rate of AdamW or Lion; with Muon, of the weights that AdamW updates.", minimum=0
    )
    muon_lr: float | None = setting(None, "Peak rate of Muon.", minimum=0)
    embedding_lr: float | None = setting(None, "Peak rate of the embedding.", minimum=0)
    warmup_steps: int | None = setting(None, "Steps over which the rate rises to its peak.", minimum=0)
    decay_fraction: float | None = setting(
        None, "Last share of the run, over which the rate falls to zero.", minimum=0, maximum=1
    )
    context_warmup: float | None = setting(
        None,
        "First share of pretraining, in which a step's tokens come as more and shorter sequences.",
        minimum=0,
        maximum=1,
    )
    priors: bool | None = setting(
        None, "Start a new model from the text's token counts and a circuit that copies from the context."
    )
    negatives: int | None = setting(
        None,
        "Until the last tenth of pretraining, score a step's targets and N sampled tokens; "
        "0 scores all, and takes the exact gradient.",
        metavar="N",
        minimum=0,
        maximum=2**24,
    )
    weight_decay: float | None = setting(None, "Decoupled weight decay of the matrices.", minimum=0)
    dropout: float | None = setting(
        None, "Dropout on the residual branches. Default: only when the text repeats.", minimum=0, maximum=0.9
    )
    clip: float | None = setting(None, "Largest gradient norm; 0 turns clipping off. Default: 1.", minimum=0)
    weights_dtype: Literal["fp32", "bf16"] | None = setting(
        None, "How weights are stored; bf16 halves them and rounds updates stochastically."
    )
    seed: int | None = setting(
        None, "Seed of the first weights and the data order.", minimum=0, maximum=2**62
    )

    def __post_init__(self) -> None:
        if self.steps and self.minutes:
            raise UserError("Give --steps or --minutes, not both. To pause by the clock, use --stop-after.")
        if self.muon_lr is not None and self.optimizer not in (None, "muon"):
            raise UserError(f"--muon-lr has no effect with --optimizer {self.optimizer}. Use --lr.")


@dataclass(frozen=True)
class Recipe(AdapterRecipe):
    """The flags with every choice made. Exactly one of `steps` and `minutes` is set."""

    batch_size: int
    context: int  # The most tokens in one example.
    steps: int | None = None
    minutes: float | None = None
    optimizer: str = "muon"
    lr: float = 0.004
    muon_lr: float = 0.02
    embedding_lr: float = 0.004
    warmup_steps: int = 0
    decay_fraction: float = 0.65
    context_warmup: float = 0.0
    weight_decay: float = 0.0
    dropout: float = 0.0
    clip: float = 1.0
    weights_dtype: str = "fp32"
    seed: int = 0
    priors: bool = False
    negatives: int = 0
    # Whether short sequences are cut from the epoch's windows. In snuglm 0.1 each length had its own order.
    cuts_windows: bool = since_version(3, False)
    # Where a step's examples are drawn from the model: how many for each prompt, and how long they may be.
    group_size: int | None = since_version(3, None)
    max_tokens: int | None = since_version(3, None)
    beta1: float | None = since_version(4, None)  # AdamW's, if not the usual.
    # An adapter's second matrix gets so many times `lr`, and its first so many times less (LoRA+).
    lora_spread: float = since_version(4, 1.0)
    # If set, `steps` is the most. So many recent steps must show that there is nothing left to learn.
    ends_early: int = since_version(4, 0)
    # If set, the adapter takes Polyak steps: each aims to take at most this multiple of the loss off it.
    polyak_cap: float = since_version(6, 0.0)
    # Whether the adapters' first matrices begin whitened by the first rows.
    whitened: bool = since_version(6, False)
    # Whether an adapter's rate is in proportion to its block's depth, so that only the last has all of `lr`.
    rates_by_depth: bool = since_version(7, False)
    # If set, the rate begins to fall so many steps after the warm-up, however long the run is.
    peak_steps: int = since_version(7, 0)
    # A row with a rare label comes up to so many times in a pass.
    rare_turns: int = since_version(8, 1)
    # Whether only the training rows can end it early, though others are held out.
    ends_by_heart: bool = since_version(8, False)
    # The steps of a pass, if fewer than ten times `ends_early`, which is rounded up.
    pass_steps: int = since_version(8, 0)
    # A batch with fewer nats for each example is known, and its step changes nothing.
    known_nats: float = since_version(9, 0.0)
    # Whether, in the first pass, the hardest held-out row must be right before all are scored again.
    asks_hardest: bool = since_version(9, False)
    # Whether the head's backward may go through a few tokens that are drawn from each prediction.
    draws_errors: bool = since_version(12, False)

    @property
    def batch_tokens(self) -> int:
        return self.batch_size * self.context

    @property
    def frozen_dtype(self) -> str:
        """How the weights under an adapter are held."""
        return self.base_dtype or self.weights_dtype

    @property
    def optimizer_name(self) -> str:
        return "Polyak steps" if self.polyak_cap else self.optimizer

    def describe_optimizer(self) -> str:
        return f"{self.optimizer_name}, {self.adapter.describe()}" if self.adapter else self.optimizer_name

    def describe_rates(self) -> str:
        if self.polyak_cap:
            return f"{self.optimizer_name} at up to {self.lr:g}"
        names = {"muon": f"Muon at {self.muon_lr:g}, AdamW", "adamw": "AdamW", "lion": "Lion"}
        return f"{names[self.optimizer]} at {self.lr:g}"

    def unit_embedding(self, spec: ModelSpec) -> bool:
        """Whether a new model's embedding starts at unit variance, which needs a rate of its own."""
        return self.optimizer == "muon" and not spec.tie
