"""Our q4_k_m beside llama-quantize's: size, perplexity, bytes, time and memory, and an answer in Ollama.

The target is a size within 3% and a perplexity within 1%. llama-quantize starts from our bf16 GGUF.
256 does not divide SmolLM2's width, so it shows the fallbacks, and a random model shows the usual types.
"""

import re
import resource
import sys
import tempfile
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "tests"))
import gguf  # noqa: E402
from llama_cpp import differences_from_llama_quantize, run_tool  # noqa: E402
from ollama_server import running_ollama  # noqa: E402
from random_models import LLAMA_8B, write_model  # noqa: E402
from running import snug, verdict  # noqa: E402

SMOL, QUESTION = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"
RANDOM = LLAMA_8B | {
    "vocab_size": 4096,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 8,
    "num_attention_heads": 16,
}


def perplexity(path: Path) -> float:
    done = run_tool("perplexity", "-m", path, "-f", ROOT / "README.md", "-c", 256, "--chunks", 4, "-t", 1)
    return float(re.findall(rb"(?:\[4\]|PPL = )([\d.]+)", done.stdout + done.stderr)[0])


def children_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def compare(title: str, model: object, folder: Path, ollama) -> bool:
    ours, whole = folder / "ours/m.gguf", folder / "bf16.gguf"
    snug("export", model, "--out", whole, "--dtype", "bf16")
    began = children_seconds()
    result = snug("export", model, "--out", ours, "--dtype", "q4_k_m")
    between = children_seconds()
    theirs, differences = differences_from_llama_quantize(ours, whole, "q4_k_m")
    ended = children_seconds()
    types = Counter(tensor.tensor_type.name for tensor in gguf.GGUFReader(ours).tensors)
    sizes, scores = (
        [path.stat().st_size for path in (ours, theirs)],
        [*map(perplexity, (ours, theirs, whole))],
    )

    command, chat = ollama
    assert command("create", "m", "-f", result["modelfile"]).returncode == 0
    options = {"temperature": 0, "num_predict": 12, "num_thread": 1}
    answer = chat({"messages": [{"role": "user", "content": QUESTION}], "options": options, "keep_alive": 0})
    said = answer.get("message", {}).get("content", "")
    met = [
        abs(sizes[0] / sizes[1] - 1) <= 0.03,
        abs(scores[0] / scores[1] - 1) <= 0.01,
        "Paris" in said and answer["done_reason"] == "stop" if model == SMOL else bool(said),
    ]
    print(
        f"{title}: {dict(types)}\n"
        f"  size        {sizes[0]:,} and {sizes[1]:,} bytes: {verdict(met[0])}\n"
        f"  perplexity  {scores[0]:.4f} and {scores[1]:.4f}, in bf16 {scores[2]:.4f}: {verdict(met[1])}\n"
        f"  tensors     {len(differences)} of {types.total()} differ in type or bytes\n"
        f"  CPU time    {between - began:.1f} and {ended - between:.1f} s\n"
        f"  our memory  {result['rss'] / 1e6:.0f} MB\n"
        f"  Ollama      {answer.get('error') or said!r}: {verdict(met[2])}",
        flush=True,
    )
    return all(met)


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary, running_ollama(Path(temporary)) as ollama:
        folder = Path(temporary)
        met = [
            compare(SMOL, SMOL, folder / "smol", ollama),
            compare("Random, width 1024", write_model(folder / "model", RANDOM), folder / "random", ollama),
        ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
