import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from snuglm.data.batches import shuffled
from snuglm.data.text.batches import TextBatches
from snuglm.data.text.shards import Dataset


@settings(max_examples=50, derandomize=True)
@given(st.integers(1, 300), st.integers(0, 2**63))
def test_shuffling_is_a_permutation(count, seed):
    assert sorted(shuffled(index, count, seed) for index in range(count)) == list(range(count))


def rows(batches, steps):
    return np.stack([example.tokens for step in steps for example in batches.batch(step)])


def test_the_order_depends_on_the_seed_and_not_on_the_batch_size(prose_data):
    dataset = Dataset.open(prose_data)
    ones, fours, other = (TextBatches(dataset, size, 64, seed) for size, seed in ((1, 0), (4, 0), (4, 1)))
    assert np.array_equal(rows(ones, range(1, 9)), rows(fours, (1, 2)))
    assert not np.array_equal(rows(fours, (1,)), rows(other, (1,)))


def test_each_epoch_covers_the_text_once_in_a_new_order(prose_data):
    dataset = Dataset.open(prose_data)
    batches = TextBatches(dataset, dataset.train.tokens // 64 - 1, 64, 0)
    whole = np.bincount(dataset.train.read(0, dataset.train.tokens), minlength=320)
    first, second = rows(batches, (1,)), rows(batches, (2,))
    for epoch in (first, second):
        missed = whole - np.bincount(epoch[:, 1:].flatten(), minlength=320)
        assert missed.min() >= 0 and missed.sum() < 2 * 64
    assert not np.array_equal(first, second)
