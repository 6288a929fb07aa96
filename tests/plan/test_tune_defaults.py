import numpy as np
import pytest

from snuglm.core.events import silent
from snuglm.data.batches import Example
from snuglm.plan import tune_defaults
from snuglm.weights.hf_config import read_spec


def test_replies_agree_only_if_those_of_every_turn_do():
    def chats(greetings):
        rows = [np.array([1, 2 + at % greetings, 1, 50 + at, 7]) for at in range(40)]
        return [Example(row, np.array([0, 1, 0, 0, 1], bool)) for row in rows]

    assert tune_defaults.agree(chats(1)) and not tune_defaults.agree(chats(20))


@pytest.mark.parametrize(
    ("family", "applies"),
    [("granite", True), ("gpt_neox", False), ("gemma3_text", False), ("mixtral", False)],
)
def test_the_rules_for_small_tasks_apply_where_blocks_are_built_as_llamas(family, applies):
    sizes = {"vocab_size": 384, "hidden_size": 32, "num_hidden_layers": 16, "intermediate_size": 48}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    spec = read_spec({"model_type": family} | sizes | heads, "config.json", silent)
    assert spec.packs and tune_defaults.is_small_task(300, spec) == applies
