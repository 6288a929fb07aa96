"""The model card."""

from pathlib import PurePosixPath, PureWindowsPath

from snuglm.core.units import format_count, format_duration
from snuglm.store.record import Position
from snuglm.weights.inherited import front_matter
from snuglm.weights.stored import SourceRun, StoredModel

FAMILIES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3"}
LOAD = """from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(path)
model = AutoModelForCausalLM.from_pretrained(path)"""
LOAD_ADAPTER = """from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(path)
model = AutoPeftModelForCausalLM.from_pretrained(path)"""
CONTINUE = 'inputs = tokenizer("Once upon a time", return_tensors="pt")'
ANSWER = """messages = [{"role": "user", "content": "Hello!"}]
inputs = tokenizer.apply_chat_template(
    messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
)"""


def hub_id(name: str) -> str | None:
    """The name, if it is an id and not a path. Cards get published, so they name no local folder."""
    return None if PurePosixPath(name).is_absolute() or PureWindowsPath(name).is_absolute() else name


def model_card(stored: StoredModel, dtype: str, method_title: str, adapter: bool = False) -> str:
    spec, training, chats = stored.spec, stored.run, bool(stored.tokenizer.chat_template)
    origin = training.record.base if training else None
    base = hub_id(origin.name if origin else stored.name)
    header = {
        "library_name": "peft" if adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["snuglm"],
    } | ({"base_model": base} if base else {})
    kind = "chat model" if chats else "base model"
    if adapter:
        kind = f"LoRA adapter for a {kind}"
    history = "Trained from scratch with snuglm."
    if not stored.native:
        named = f", `{base}`" if base else ""
        history = f"Derived from a pretrained model{named}, whose licence still applies."
    facts = {
        "Architecture": f"{FAMILIES.get(spec.family, spec.family)} layout, no custom code",
        "Shape": spec.describe(),
        "Weights": dtype,
    }
    if spec.short_layers:
        facts["Attention"] = f"a window of {spec.window} tokens in {len(spec.short_layers)} of the layers"
    lines = [
        front_matter(header | stored.inherited.licence_fields),
        f"\n# A {kind} of {format_count(spec.parameters)} parameters\n\n{history}\n\n| | |\n|---|---|",
        *(
            f"| {name} | {value} |"
            for name, value in (facts | (_training(training, method_title) if training else {})).items()
        ),
        "\n## Use\n\nWith `path` set to this folder or its Hugging Face id:\n\n```python",
        LOAD_ADAPTER if adapter else LOAD,
        ANSWER if chats else CONTINUE,
        "print(tokenizer.decode(model.generate(**inputs, max_new_tokens=50)[0]))\n```",
        "\n## Limits\n\nIt can be wrong, and can repeat its training text word for word.\n",
    ]
    return "\n".join(lines)


def _training(training: SourceRun, title: str) -> dict[str, str]:
    recipe, position = training.record.recipe, Position(**training.checkpoint.meta)
    method = recipe.describe_optimizer()
    facts = {
        title: (
            f"{position.step:,} steps, {format_count(position.tokens)} tokens, {method}, "
            f"{format_duration(position.elapsed_seconds)}"
        ),
        "Data fingerprint": f"`{training.record.data_fingerprint[:16]}`",
    }
    if position.val_loss is not None:
        facts["Validation loss"] = f"{position.val_loss:.4f}"
    if position.merged_val_loss is not None:
        facts["Validation loss"] += (
            f" on {recipe.frozen_dtype} weights, {position.merged_val_loss:.4f} on the original ones"
        )
    if position.val_bpb is not None:
        facts["Validation bits per byte"] = f"{position.val_bpb:.4f}"
    return facts
