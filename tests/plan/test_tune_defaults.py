import numpy as np

from snuglm.data.batches import Example
from snuglm.plan import tune_defaults


def test_replies_agree_only_if_those_of_every_turn_do():
    def chats(greetings):
        rows = [np.array([1, 2 + at % greetings, 1, 50 + at, 7]) for at in range(40)]
        return [Example(row, np.array([0, 1, 0, 0, 1], bool)) for row in rows]

    assert tune_defaults.agree(chats(1)) and not tune_defaults.agree(chats(20))
