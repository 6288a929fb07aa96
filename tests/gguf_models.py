"""A tiny random model of each family that GGUF export knows, with a tokenizer and a template of its kind."""

import functools
import json
from typing import NamedTuple

import tokenizers
import torch
import transformers
from llama_cpp import llama_ids, llama_logits
from models import AWKWARD, LLAMA3_ROPE, assert_close, logits_of
from support import prose, snug
from tokenizers import AddedToken, decoders, models, pre_tokenizers, processors, trainers
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN35

# As the published tokenizers spell them.
CL100K = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
O200K = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# On this, each pattern splits unlike the others.
TELLING = f"{AWKWARD}camelCase it's 2024/\n/ end."
TURNS = [
    {"role": role, "content": text}
    for role, text in (("user", TELLING), ("assistant", "The miller paints."), ("user", "Why?"))
]
CORPUS = [*prose(1, 20).splitlines(), *[TELLING.replace("🎉", "")] * 30]


def turns(opening, closing, start="", assistant="assistant"):
    return (
        f"{start}{{% for m in messages %}}"
        f"{{% set role = '{assistant}' if m.role == 'assistant' else m.role %}}"
        f"{{{{ {opening} + m.content + {closing} }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{% set role = '{assistant}' %}}{{{{ {opening} }}}}{{% endif %}}"
    )


CHATML = turns(r"'<|im_start|>' + role + '\n'", r"'<|im_end|>\n'")
PHI3 = turns(r"'<|' + role + '|>\n'", r"'<|end|>\n'")
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
GEMMA = turns(
    r"'<start_of_turn>' + role + '\n'", r"'<end_of_turn>\n'", NO_SYSTEM + "{{ bos_token }}", "model"
)
GEMMA4 = turns(r"'<|turn>' + role + '\n'", r"'<turn|>\n'", "{{ bos_token }}", "model")
MISTRAL = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST]"
    r"{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content + '\n\n' }}{% endif %}"
    "{{ m.content }}[/INST]{% elif m.role == 'assistant' %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
)


def byte_level(pattern, template=CHATML, removes=False, whole_words=False):
    backend = tokenizers.Tokenizer(models.BPE(ignore_merges=whole_words))
    split = pre_tokenizers.Split(tokenizers.Regex(pattern), "removed" if removes else "isolated", removes)
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    # Learned without the pattern, so that a wrong split changes the ids.
    backend.pre_tokenizer, backend.decoder = spell, decoders.ByteLevel()
    specials = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "[INST]", "[/INST]"]
    trainer = trainers.BpeTrainer(
        vocab_size=400, initial_alphabet=spell.alphabet(), special_tokens=specials, max_token_length=4
    )
    backend.train_from_iterator(CORPUS, trainer)
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, spell])
    if template == MISTRAL:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def pieces(*specials):
    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    first = [*specials, *(f"<0x{byte:02X}>" for byte in range(256))]
    lines = [line for text in CORPUS for line in text.splitlines()]
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=first, initial_alphabet=["\n"])
    learner.train_from_iterator(lines, trainer)
    learned = json.loads(learner.to_str())["model"]
    return {
        "vocab": learned["vocab"] | {"▁▁": len(learned["vocab"])},
        "merges": [*map(tuple, learned["merges"]), ("▁", "▁")],
    }


def gemma(template, *specials):
    vocabulary = pieces("<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *specials)
    made = transformers.GemmaTokenizer(**vocabulary, chat_template=template, add_bos_token=template == GEMMA)
    made.add_tokens(list(specials), special_tokens=True)
    made.add_tokens([AddedToken("▁▁", normalized=False)])
    return made


def phi3():
    """llama.cpp puts a space after each added token, as the `legacy` kind does."""
    made = transformers.LlamaTokenizer(
        **pieces("<unk>", "<s>", "</s>"), eos_token="<|endoftext|>", legacy=True, chat_template=PHI3
    )
    names = ("</s>", "<|system|>", "<|user|>", "<|assistant|>", "<|end|>")
    made.add_tokens([AddedToken(name, rstrip=True, normalized=False, special=True) for name in names])
    return made


TOKENIZERS = {
    "qwen2": lambda: byte_level(QWEN2),
    "qwen3.5": lambda: byte_level(QWEN35),
    "llama3": lambda: byte_level(CL100K, whole_words=True),
    "cl100k": lambda: byte_level(CL100K, removes=True),
    "o200k": lambda: byte_level(O200K, removes=True),
    "tekken": lambda: byte_level(TEKKEN, MISTRAL, whole_words=True),
    "gemma": lambda: gemma(GEMMA, "<start_of_turn>", "<end_of_turn>"),
    "gemma4": lambda: gemma(GEMMA4, "<|turn>", "<turn|>", "<|channel>"),
    "phi3": phi3,
}


@functools.cache
def tokenizer_of(kind):
    return TOKENIZERS[kind]()


class Case(NamedTuple):
    family: str
    tokenizer: str
    options: dict


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **more}}


def two_ropes(full, sliding=100.0):
    both = {"full_attention": full, "sliding_attention": rope("default", rope_theta=sliding)}
    return {"rope_parameters": {kind: each["rope_parameters"] for kind, each in both.items()}}


def full_after(sliding):
    """As in the published models, since Ollama takes that for granted."""
    return {
        "num_hidden_layers": sliding + 1,
        "layer_types": ["sliding_attention"] * sliding + ["full_attention"],
    }


SIZES = {
    "vocab_size": 416,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": None,
}
WIDE, TIED = {"head_dim": 32}, {"tie_word_embeddings": True}
YARN = {"factor": 16.0, "original_max_position_embeddings": 32}
SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA2 = WIDE | SLIDING | {"query_pre_attn_scalar": 32, "final_logit_softcapping": 3.0}
GEMMA4_SIZES = WIDE | SLIDING | {"global_head_dim": 64, "vocab_size_per_layer_input": 416}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 64}
LINEAR_ATTENTION = {
    "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    **rope("default", partial_rotary_factor=0.25, mrope_section=[3, 3, 2], mrope_interleaved=True),
}
LONG_ROPE = rope("longrope", short_factor=[1, 1.5, 2, 2.5, 3, 3.5], long_factor=[2.0, 3, 5, 7, 9, 11])
CASES = {
    "llama with biases": Case(
        "llama", "llama3", {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3_ROPE}
    ),
    "mistral": Case("mistral", "tekken", WIDE | {"sliding_window": None}),
    "ministral": Case("ministral", "tekken", WIDE | SLIDING | {"sliding_window": 256}),
    "ministral 3": Case(
        "ministral3",
        "tekken",
        WIDE | rope("yarn", **YARN, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3),
    ),
    "mixtral": Case("mixtral", "tekken", {"num_local_experts": 8}),
    "granite": Case(
        "granite",
        "cl100k",
        {
            "logits_scaling": 2.0,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.5,
            "attention_multiplier": 0.1,
        },
    ),
    "smollm3": Case("smollm3", "llama3", {"num_hidden_layers": 4}),
    "qwen2 with yarn": Case("qwen2", "qwen2", rope("yarn", **YARN)),
    "qwen3": Case("qwen3", "qwen2", WIDE),
    "qwen3 with yarn": Case("qwen3", "qwen2", WIDE | rope("yarn", **YARN, attention_factor=1.5)),
    "qwen2 mixture": Case("qwen2_moe", "qwen2", SHARED_EXPERT | TIED),
    "qwen3 mixture": Case("qwen3_moe", "qwen2", WIDE | EXPERTS | {"norm_topk_prob": True}),
    "qwen3.5": Case("qwen3_5_text", "qwen3.5", LINEAR_ATTENTION),
    "qwen3.5 mixture": Case("qwen3_5_moe_text", "qwen3.5", LINEAR_ATTENTION | SHARED_EXPERT),
    "phi-3": Case("phi3", "phi3", {}),
    "phi-4": Case("phi3", "cl100k", {}),
    "phi-4-mini": Case(
        "phi3",
        "o200k",
        TIED | LONG_ROPE | {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 256},
    ),
    "gemma": Case("gemma", "gemma", WIDE),
    "gemma 2": Case("gemma2", "gemma", GEMMA2 | {"attn_logit_softcapping": 2.0}),
    "gemma 3": Case("gemma3_text", "gemma", GEMMA2 | full_after(5) | two_ropes(rope("linear", factor=8.0))),
    "gemma 4": Case(
        "gemma4_text",
        "gemma4",
        GEMMA4_SIZES
        | {
            "num_hidden_layers": 4,
            "layer_types": SLIDING["layer_types"] * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 32,
            "final_logit_softcapping": 3.0,
        },
    ),
    "gemma 4 mixture": Case(
        "gemma4_text",
        "gemma4",
        GEMMA4_SIZES
        | {
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "hidden_size_per_layer_input": 0,
        },
    ),
    "gemma 4 unified": Case("gemma4_unified_text", "gemma4", GEMMA4_SIZES),
    "olmo 2": Case("olmo2", "cl100k", {}),
    "olmo 3": Case("olmo3", "cl100k", SLIDING | full_after(3) | two_ropes(rope("yarn", **YARN), 500.0)),
}


def write_case(folder, name, dtype=torch.float32, **changes):
    """Save a random model whose every weight matters. Returns it, and its tokenizer."""
    family, kind, options = CASES[name]
    tokenizer = tokenizer_of(kind)
    tokens = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.AutoConfig.for_model(
        family, **json.loads(json.dumps(SIZES | tokens | options | changes))
    )
    torch.manual_seed(0)
    # Only eager attention applies Gemma 2's cap.
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for weight in model.eval().state_dict().values():
        weight.add_(torch.randn_like(weight), alpha=config.hidden_size**-0.5).copy_(weight.to(dtype))
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.float().requires_grad_(False), tokenizer


def exported(source, path, *flags):
    outcome = snug("export", source, "--out", path, *flags)
    assert outcome.code == 0, outcome.err
    return path


def check_in_llama_cpp(path, model, tokenizer):
    """The ids of a conversation, and the logits after a text that is longer than any window."""
    text = tokenizer.apply_chat_template(TURNS, add_generation_prompt=True, tokenize=False)
    ids = llama_ids(path, text.removeprefix(tokenizer.bos_token))  # It adds the start token itself.
    assert ids == tokenizer.encode(text, add_special_tokens=False)
    ids, logits = llama_logits(path, TELLING)
    # llama.cpp takes GELU from a table in fp16.
    assert_close(logits, logits_of(model, ids)[-1], 5e-3 if "gemma" in model.config.model_type else 5e-4)
