"""snug export"""

import shlex
from typing import TYPE_CHECKING

from snuglm.cli.console import show_table
from snuglm.config.events import Report
from snuglm.config.model_jobs import ExportJob
from snuglm.config.units import format_size

if TYPE_CHECKING:
    from snuglm.exports.export import Exported

Settings = ExportJob


def run(job: ExportJob, report: Report) -> "Exported":
    from snuglm.exports.export import export

    return export(job, report)


def show(result: "Exported") -> None:
    path = str(result.path)
    rows = [("Exported", f"{path} ({result.format}, {result.dtype}, {format_size(result.bytes)})")]
    if result.format == "hf":
        rows.append(("transformers", f"AutoModelForCausalLM.from_pretrained({path!r})"))
    elif result.format == "peft":
        rows.append(("peft", f"PeftModel.from_pretrained(base_model, {path!r})"))
    else:
        rows.append(("llama.cpp", f"llama-completion -m {shlex.quote(path)}"))
        rows.append(("Ollama", f"ollama create my-model -f {shlex.quote(str(result.modelfile))}"))
    show_table((), rows)
