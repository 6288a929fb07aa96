"""Whether a tokenizer suits a model's embedding."""

from snuglm.core.errors import UserError
from snuglm.data.tokenizer.tokenizer import Tokenizer


def template_tokens(tokenizer: Tokenizer) -> set[str]:
    """The special tokens that its chat template writes."""
    template = tokenizer.chat_template or ""
    by_role = {text for role, text in tokenizer.roles.items() if role in template}
    return {text for text in tokenizer.special_ids if text in template or text in by_role}


def check_fits(tokenizer: Tokenizer, rows: int, model_name: str) -> None:
    """A token may lack a row if nothing can produce it, as with padding that was added after training."""
    if tokenizer.vocab_size <= rows:
        return
    beyond = {text for text, token in tokenizer.backend.get_vocab().items() if token >= rows}
    used = {
        *(text for text in beyond if text not in tokenizer.special_ids),
        *template_tokens(tokenizer),
        *tokenizer.backend.encode("").tokens,
        *(tokenizer.bos_token, tokenizer.eos_token, getattr(tokenizer.backend.model, "unk_token", None)),
    }
    if needed := sorted(text for text in beyond if text in used):
        raise UserError(
            f"The tokenizer of {model_name} has {tokenizer.vocab_size:,} tokens, but the model only "
            f"{rows:,}, and none for {needed[0]!r}. Put the model's own tokenizer in its folder."
        )
