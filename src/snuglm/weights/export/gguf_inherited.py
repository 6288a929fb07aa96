"""A base model's sampling defaults and licence, under GGUF's keys."""

from gguf import GGUFWriter

from snuglm.weights.inherited import Inherited

SAMPLING_KEYS = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}


def add_inherited(writer: GGUFWriter, inherited: Inherited) -> None:
    for name, value in inherited.sampling.items():
        key = f"general.sampling.{SAMPLING_KEYS.get(name, name)}"
        if name == "top_k":
            writer.add_int32(key, int(value))
        else:
            writer.add_float32(key, value)
    for name, entry in inherited.licence_fields.items():
        text = ",".join(map(str, entry)) if isinstance(entry, list) else str(entry)
        writer.add_string(f"general.{name.replace('_', '.')}", text)
