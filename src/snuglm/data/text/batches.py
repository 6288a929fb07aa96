"""Prepared text in batches."""

from snuglm.core.errors import UserError
from snuglm.core.seeds import derive
from snuglm.data.batches import BatchSource, Example, shuffled
from snuglm.data.text.shards import Dataset, Split


class TextBatches(BatchSource):
    """Each epoch cuts the text into windows at a new offset, and visits every window once."""

    def __init__(
        self, dataset: Dataset, batch_size: int, context: int, seed: int, cuts_windows: bool = True
    ) -> None:
        self.cuts_windows = cuts_windows
        self.dataset, self.batch_size, self.context, self.seed = dataset, batch_size, context, seed
        self.fingerprint = dataset.fingerprint
        tokens = dataset.train.tokens
        if tokens <= context:
            raise UserError(
                f"{dataset.folder} has {tokens:,} training tokens, and one sequence needs {context + 1:,}. "
                "Add more text, or lower --context."
            )

    def batch(self, step: int, pieces: int = 1) -> list[Example]:
        rows, length = self.batch_size * pieces, self.context // pieces
        if not self.cuts_windows:
            starts = [self._start(index, length) for index in range((step - 1) * rows, step * rows)]
        else:  # So many steps pool their windows, and each takes one piece of every window.
            pool, piece = divmod(step - 1, pieces)
            windows = range(pool * rows, (pool + 1) * rows)
            starts = [
                self._start(index, self.context) + (piece + index) % pieces * length for index in windows
            ]
        return [Example(self.dataset.train.read(start, length + 1)) for start in starts]

    def _start(self, index: int, length: int) -> int:
        tokens = self.dataset.train.tokens
        windows = max(1, tokens // length - 1)
        epoch, place = divmod(index, windows)
        key = derive(self.seed, "epoch", epoch, length)
        return key % (tokens - windows * length) + shuffled(place, windows, key) * length

    def validation(self, tokens: int) -> list[Example]:
        split = self.dataset.val
        windows = -(-(split.tokens - 1) // self.context)
        chosen = (shuffled(index, windows, 0) for index in range(min(windows, -(-tokens // self.context))))
        return [self._held_out(split, window * self.context) for window in chosen]

    def _held_out(self, split: Split, start: int) -> Example:
        tokens = split.read(start, min(self.context + 1, split.tokens - start))
        # A start token stands for no text, so it is not scored.
        return Example(tokens, tokens != self.dataset.tokenizer.start_id)
