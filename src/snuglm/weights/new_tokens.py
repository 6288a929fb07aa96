"""The tokens of a chat template that a model has never learned. An adapter alone could not learn them."""

from collections.abc import Sequence

from snuglm.core.errors import UserError
from snuglm.data.tokenizer.fit import template_tokens
from snuglm.weights.stored import StoredModel

# A row that was never trained is next to zero, or has been pushed just as the other unused rows were.
LEAST_SHARE_OF_USUAL_NORM, MOST_COSINE = 0.01, 0.999
MOST_COMPARED = 256


def untrained_tokens(base: StoredModel) -> tuple[int, ...]:
    import torch.nn.functional as F

    spec, special = base.spec, base.tokenizer.special_ids
    used = sorted(special[text] for text in template_tokens(base.tokenizer))
    found = {token for token in used if token >= spec.vocab_size - base.added_rows}
    if base.native or not used:
        return tuple(sorted(found))
    unused = sorted(token for token in set(special.values()) - set(used) if token < spec.vocab_size)
    for name in {spec.embedding, spec.head}:
        table = base.tensor(name)
        usual = table.rows_at(range(0, table.rows, max(1, table.rows // 64))).float().norm(dim=1).median()
        rows = table.rows_at([*used, *unused[-MOST_COMPARED:]]).float()
        cosines = (F.normalize(rows[: len(used)]) @ F.normalize(rows).T).fill_diagonal_(0).amax(dim=1)
        for token, row, cosine in zip(used, rows, cosines, strict=False):
            if row.norm() < LEAST_SHARE_OF_USUAL_NORM * usual or cosine > MOST_COSINE:
                found.add(token)
    return tuple(sorted(found))


def why_learned(base: StoredModel, tokens: Sequence[int]) -> str:
    names = " ".join(str(base.tokenizer.backend.id_to_token(token)) for token in tokens)
    return f"{names}: the template uses them, and the model never learned them"


def named_tokens(base: StoredModel, texts: Sequence[str]) -> tuple[int, ...]:
    """The ids of --lora-tokens."""
    if tuple(texts) == ("none",):
        return ()
    found = set()
    for text in texts:
        ids = base.tokenizer.backend.encode(text, add_special_tokens=False).ids
        if text in base.tokenizer.special_ids:
            ids = [base.tokenizer.special_ids[text]]
        if len(ids) != 1 or ids[0] >= base.spec.vocab_size:
            raise UserError(
                f"--lora-tokens {text} is not one token of {base.name}. Give tokens that it has, or none."
            )
        found.add(ids[0])
    return tuple(sorted(found))
