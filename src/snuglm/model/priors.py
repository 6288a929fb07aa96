"""First weights that already predict from token counts and copy from the context.

They are only a starting point: the architecture is unchanged, and every weight is trained.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from torch import Tensor

from snuglm.config.spec import EMBEDDING, HEAD, ModelSpec
from snuglm.core.seeds import derive
from snuglm.model.copying import Channels, fit_coder, wire_attention, wire_tables
from snuglm.model.counts import fit_bigrams
from snuglm.model.init import LAST_TWO, first_weight

# Of an embedding's length, the share in the channel that stands in for the biases this architecture lacks.
CONSTANT_SHARE = 0.35
# Tells apart tokens that the counts do not.
NOISE = 0.1


class Priors:
    """Gives each parameter's starting value once, by name."""

    def __init__(
        self,
        spec: ModelSpec,
        seed: int,
        text: Callable[[], Iterable[np.ndarray]],
        markers: Sequence[int] = LAST_TWO,
    ) -> None:
        self.spec, self.seed, self.text, self.markers = spec, seed, text, list(markers)
        self._shapes = spec.shapes()
        self._tables: dict[str, Tensor] = {}
        self._coder: Tensor | None = None

    def __call__(self, name: str) -> Tensor:
        if name in (EMBEDDING, HEAD):
            if name not in self._tables:
                self._count()
            return self._tables.pop(name)
        weight = self._random(name)
        if ".self_attn." in name:
            _, _, layer, _, part, _ = name.split(".")
            coder = self._count() if self._coder is None else self._coder
            wire_attention(self.spec, coder, int(layer), part, weight)
        return weight

    def _random(self, name: str) -> Tensor:
        return first_weight(name, self._shapes[name], self.spec, self.seed, True, self.markers)

    def _count(self) -> Tensor:
        """Makes the two tables. Returns what reads a token's code from its embedding."""
        spec, channels = self.spec, Channels.of(self.spec)
        embedding, head = self._random(EMBEDDING), self._random(HEAD)
        markers = head[self.markers]
        inputs, outputs = embedding[:, channels.bigram], head[:, channels.bigram]
        bigrams = fit_bigrams(self.text(), spec.vocab_size, inputs.shape[1], derive(self.seed, "bigrams"))
        rank = bigrams.before.shape[1]

        sizes = bigrams.before.square().mean(1, keepdim=True).sqrt()
        usual = max(1e-6, float(bigrams.frequencies @ sizes))
        inputs.mul_(NOISE)[:, :rank] += bigrams.before / sizes.clamp(min=0.2 * usual)
        outputs[:, :rank] = bigrams.after * usual
        self._coder = fit_coder(spec, embedding, bigrams.occurs)
        wire_tables(spec, self._coder, embedding, head)
        head[self.markers] = markers

        constant, logits = CONSTANT_SHARE * math.sqrt(spec.width), bigrams.frequencies.log()
        embedding[:, channels.constant] = constant
        head[:, channels.constant] = (logits - logits.mean()) / constant
        self._tables = {EMBEDDING: embedding, HEAD: head}
        return self._coder
