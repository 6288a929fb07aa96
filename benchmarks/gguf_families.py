"""Every family's GGUF in llama.cpp and Ollama, on tiny random models.

For each: the ids and logits of transformers in llama.cpp; the bytes of llama-quantize at a width of 256;
the ids that llama-server makes of a conversation with the file's template; and in Ollama, with the Modelfile,
the length of that prompt and the log-probability of the reply's first token.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import torch
import transformers
from gguf_models import CASES, TURNS, check_in_llama_cpp, exported, write_case
from llama_cpp import differences_from_llama_quantize, program
from ollama_server import free_port, post, running_ollama


def expected(model, tokenizer) -> tuple[list[int], float]:
    """The ids of the prompt, and the log-probability of the likeliest token after it."""
    ids = tokenizer.apply_chat_template(TURNS, add_generation_prompt=True)["input_ids"]
    return ids, float(model(torch.tensor([ids])).logits[0, -1].log_softmax(0).max())


def check_llama_server(path: Path, model, tokenizer) -> None:
    port = free_port()
    command = [program("server"), "-m", path, "--host", "127.0.0.1", "--port", port, "--jinja", "-t", 1]
    with subprocess.Popen(map(str, command), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            answer: dict = {}
            while "prompt" not in answer:
                assert server.poll() is None, "llama-server did not start"
                assert answer.get("error", {"code": 503})["code"] == 503, answer
                time.sleep(0.05)
                with contextlib.suppress(ConnectionError):
                    answer = post(port, "/apply-template", {"messages": TURNS})
            ids = post(port, "/tokenize", {"content": answer["prompt"], "add_special": True})["tokens"]
        finally:
            server.terminate()
    assert ids == expected(model, tokenizer)[0], answer["prompt"]


def check_ollama(path: Path, model, tokenizer, ollama) -> None:
    command, chat = ollama
    created = command("create", "m", "-f", path.with_name("Modelfile"))
    assert created.returncode == 0, created.stderr.decode()[-300:]
    options = {"num_predict": 1, "temperature": 0, "num_thread": 1}
    answer = chat({"messages": TURNS, "options": options, "logprobs": True, "keep_alive": 0})
    assert "error" not in answer, answer["error"]
    ids, chance = expected(model, tokenizer)
    length = len(ids)
    assert answer["prompt_eval_count"] == length, f"{answer['prompt_eval_count']} tokens, not {length}"
    found = answer["logprobs"][0]["logprob"]
    assert abs(found - chance) < 0.02, f"a log-probability of {found:.3f}, not {chance:.3f}"


def check_bytes(folder: Path, name: str) -> None:
    wide = {"hidden_size": 256, "intermediate_size": 256}
    if name == "phi-4-mini":  # It has a factor for each frequency.
        wide |= {"num_attention_heads": 16}
    write_case(folder / "model", name, torch.bfloat16, **wide)
    whole = exported(folder / "model", folder / "whole.gguf")
    for dtype in ("q4_k_m", "q8_0"):
        ours = exported(folder / "model", folder / f"{dtype}.gguf", "--dtype", dtype)
        differences = differences_from_llama_quantize(ours, whole, dtype)[1]
        assert not differences, differences


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"Default: all of {', '.join(CASES)}.")
    transformers.logging.disable_progress_bar()
    failures = 0
    with tempfile.TemporaryDirectory() as temporary, running_ollama(Path(temporary)) as ollama:
        for name in parser.parse_args().names or CASES:
            folder = Path(temporary, name)
            model, tokenizer = write_case(folder / "model", name)
            subject = (exported(folder / "model", folder / "m.gguf"), model, tokenizer)
            results = []
            for title, check, arguments in (
                ("ids and logits", check_in_llama_cpp, subject),
                ("bytes", check_bytes, (folder / "wide", name)),
                ("llama-server", check_llama_server, subject),
                ("Ollama", check_ollama, (*subject, ollama)),
            ):
                try:
                    check(*arguments)
                    results.append(f"{title} ok")
                except AssertionError as error:
                    failures += 1
                    results.append(f"{title} FAILED ({' '.join(str(error).split())[:300]})")
            print(f"{name:18}{', '.join(results)}", flush=True)
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
