"""Whether prepared data can be used with a tokenizer whose definition is not the one that made it."""

import numpy as np

from snuglm.core.events import Notice, Reporter
from snuglm.data.text.shards import Dataset
from snuglm.data.tokenizer.tokenizer import Tokenizer

SAMPLE_TOKENS = 2**17


def suits(dataset: Dataset, tokenizer: Tokenizer, report: Reporter) -> bool:
    own = dataset.tokenizer
    if own.fingerprint == tokenizer.fingerprint or _gives_same_ids(dataset, tokenizer):
        return True
    if own.fingerprint != tokenizer.as_written.fingerprint:
        return False
    text = (
        f"{dataset.folder} was prepared from this model's tokenizer.json alone, and transformers splits some "
        "of its text differently. It is used as it is; for transformers' ids, prepare it in a new folder."
    )
    report(Notice(text, warning=True))
    return True


def _gives_same_ids(dataset: Dataset, tokenizer: Tokenizer) -> bool:
    """Each id means the same token to both, and they agree on a sample of the text."""
    own = dataset.tokenizer
    if not own.backend.get_vocab().items() <= tokenizer.backend.get_vocab().items():
        return False
    texts = [
        # Decoding may leave the space that SentencePiece puts before a text.
        own.decode(document.tolist()).removeprefix(" ")
        for stretch in dataset.train.stretches(SAMPLE_TOKENS)
        for document in np.split(stretch, np.flatnonzero(stretch == own.start_id))
    ]
    return own.encode_many(texts) == tokenizer.encode_many(texts)
