"""What is refused from the config alone, and why."""

import json

import pytest
import tiny_families as tiny
from models import edit_json, some_ids
from support import snug

import snuglm
from snuglm.core.errors import UserError
from snuglm.core.events import silent
from snuglm.weights.foreign_config import spec_of
from snuglm.weights.hf_config import read_spec

OWN_CODE = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}


def tiny_config(family, **changes):
    return json.loads(next(tiny.tiny_configs(family, **changes)).to_json_string())


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"model_type": "unheard_of"}, "does not know model_type = unheard_of"),
        ({"model_type": "unheard_of"} | OWN_CODE, "never runs"),
        ({"model_type": "t5"}, "not a causal language model"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "BertForMaskedLM"),
        ({"model_type": "qwen3_vl", "text_config": {}}, "text part of qwen3_vl"),
        ({"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}, "quantized"),
        ({"model_type": "gpt2", "n_embd": 30, "n_head": 4}, "cannot be run"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(values, reason):
    with pytest.raises(UserError, match=f"config.json: .*{reason}"):
        read_spec(values, "config.json", silent)


def test_a_model_that_would_be_wrong_is_found_out_by_running_it():
    assert read_spec(tiny_config("camembert"), "config.json", silent).family == "camembert"
    for values in (tiny_config("camembert", is_decoder=False), tiny_config("xlnet")):
        with pytest.raises(UserError, match="not causal"):
            read_spec(values, "config.json", silent)
    with pytest.raises(UserError, match="its head does more"):
        read_spec(tiny_config("dory"), "config.json", silent)


def test_code_that_comes_with_a_known_family_is_not_run(tmp_path):
    reference = tiny.tiny_model(tmp_path, "gpt2")
    (tmp_path / "own.py").write_text("raise SystemExit('It ran.')")
    edit_json(tmp_path / "config.json", **OWN_CODE, attn_implementation="someone/kernel")
    assert "which is not run" in snug("info", tmp_path).err
    tiny.assert_near(
        snuglm.load(tmp_path, device="cpu").logits(some_ids()), tiny.logits_of(reference, some_ids())
    )


def test_a_published_size_is_described_without_weights_and_cached():
    spec = read_spec({"model_type": "gpt2"}, "config.json", silent)
    assert (spec.parameters, spec.context) == (124_439_808, 1024)
    with pytest.raises(UserError, match="positions for 1,024 tokens"):
        spec.check_context(1025)
    assert spec_of.__wrapped__(spec.foreign.config) == spec
