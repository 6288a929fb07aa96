"""snug export"""

from typing import TYPE_CHECKING

from snuglm.cli.console import quoted, show_table
from snuglm.config.model_jobs import ExportJob
from snuglm.core.units import format_size

if TYPE_CHECKING:
    from snuglm.pipeline.export import Exported

Settings = ExportJob


def show(result: "Exported") -> None:
    path = str(result.path)
    rows = [("Exported", f"{path} ({result.format}, {result.dtype}, {format_size(result.bytes)})")]
    if result.format == "hf":
        rows.append(("transformers", f"AutoModelForCausalLM.from_pretrained({path!r})"))
    elif result.format == "peft":
        rows.append(("peft", f"PeftModel.from_pretrained(base_model, {path!r})"))
    else:
        rows.append(("llama.cpp", f"llama-completion -m {quoted(path)}"))
        rows.append(("Ollama", f"ollama create my-model -f {quoted(result.modelfile)}"))
    show_table((), rows)
