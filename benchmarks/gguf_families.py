"""Every family's GGUF in llama.cpp and Ollama, on tiny random models.

For each: the ids and logits of transformers in llama.cpp; the bytes of llama-quantize at a width of 256;
the ids that llama-server makes of a conversation with the file's template; and in Ollama, with the Modelfile,
the length of that prompt and the five highest log-probabilities after it.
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

# Ollama's own tokenizers take a word that is a token whole, which these odd vocabularies would show.
PLAIN = [turn | {"content": "7 1 4 2 8 5 " * 4 + "7."} for turn in TURNS]


def ids_of(tokenizer, messages) -> list[int]:
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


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
    assert ids == ids_of(tokenizer, TURNS), answer["prompt"]


def check_ollama(path: Path, model, tokenizer, ollama) -> None:
    command, chat = ollama
    created = command("create", "m", "-f", path.with_name("Modelfile"))
    assert created.returncode == 0, created.stderr.decode()[-300:]
    ids = ids_of(tokenizer, PLAIN)
    # Two faults of Ollama 0.24's own code, which no file can mend. The reference is given them too.
    if model.config.model_type.startswith(("gemma3", "gemma4")):
        model.config.sliding_window += 1
    if model.config.model_type == "qwen3":
        model.model.rotary_emb.attention_scaling = 1.0  # It leaves out YaRN's gain.
    expected = model(torch.tensor([ids])).logits[0, -1].log_softmax(0).topk(5).values
    options = {"num_predict": 1, "temperature": 2, "top_k": 400, "top_p": 1, "num_thread": 1}
    for seed in range(50):  # Ollama says nothing of a token that is only a part of a character.
        request = {"options": options | {"seed": seed}, "logprobs": True, "top_logprobs": 5}
        answer = chat(request | {"messages": PLAIN, "think": False})
        assert "error" not in answer, answer["error"]
        if "logprobs" in answer:
            break
    command("stop", "m")
    assert answer["prompt_eval_count"] == len(ids), f"{answer['prompt_eval_count']} tokens, not {len(ids)}"
    assert "logprobs" in answer, "no log-probabilities"
    found = torch.tensor([each["logprob"] for each in answer["logprobs"][0]["top_logprobs"]])
    assert (error := (found - expected).abs().max()) < 0.02, f"log-probabilities are off by {error:.3f}"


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
