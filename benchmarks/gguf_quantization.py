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


def export(model: object, folder: Path) -> dict:
    whole = snug("export", model, "--out", folder / "bf16.gguf", "--dtype", "bf16")["path"]
    began = children_seconds()
    result = snug("export", model, "--out", folder / "ours/m.gguf", "--dtype", "q4_k_m")
    return result | {"whole": whole, "cpu": children_seconds() - began}


def compare(title: str, result: dict, ollama) -> bool:
    ours, whole = Path(result["path"]), Path(result["whole"])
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
    # A random model's greedy reply repeats one token, which may be no whole character.
    options = {"temperature": 0 if title == SMOL else 1, "seed": 0, "num_predict": 12, "num_thread": 1}
    answer = chat({"messages": [{"role": "user", "content": QUESTION}], "options": options, "keep_alive": 0})
    said = answer.get("message", {}).get("content", "")
    met = [
        abs(sizes[0] / sizes[1] - 1) <= 0.03,
        abs(scores[0] / scores[1] - 1) <= 0.01,
        "Paris" in said and answer["done_reason"] == "stop" if title == SMOL else bool(said),
    ]
    print(
        f"{title}: {dict(types)}\n"
        f"  size        {sizes[0]:,} and {sizes[1]:,} bytes: {verdict(met[0])}\n"
        f"  perplexity  {scores[0]:.4f} and {scores[1]:.4f}, in bf16 {scores[2]:.4f}: {verdict(met[1])}\n"
        f"  tensors     {len(differences)} of {types.total()} differ in type or bytes\n"
        f"  CPU time    {result['cpu']:.1f} and {ended - between:.1f} s\n"
        f"  our memory  {result['rss'] / 1e6:.0f} MB\n"
        f"  Ollama      {answer.get('error') or said!r}: {verdict(met[2])}",
        flush=True,
    )
    return all(met)


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary, running_ollama(Path(temporary)) as ollama:
        folder = Path(temporary)
        models = {SMOL: SMOL, "Random, width 1024": write_model(folder / "model", RANDOM)}
        # These come first, since a process's peak memory starts at that of its parent.
        results = [export(model, folder / str(number)) for number, model in enumerate(models.values())]
        met = [compare(title, result, ollama) for title, result in zip(models, results, strict=True)]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
