"""How `snug serve` does with several clients.

python benchmarks/serving.py clients    Do eight get 3 times one's tokens a second? llama-server is beside it.
python benchmarks/serving.py load       1,000 requests from 32 clients, a fifth leaving: any lost, any growth?
python benchmarks/serving.py lm-eval    Does lm-eval, which must be on PATH, get transformers' scores?
"""

import argparse
import contextlib
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
from running import SNUG, snug, verdict

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from llama_cpp import program
from ollama_server import free_port

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ["the sea", "a lighthouse", "trains", "winter", "a market", "old maps", "bees", "a violin"]


@contextlib.contextmanager
def server(*command: object) -> Iterator[tuple[openai.OpenAI, psutil.Process]]:
    port, direct = free_port(), openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(
        base_url=f"http://127.0.0.1:{port}/v1", api_key="-", max_retries=0, http_client=direct
    )
    with subprocess.Popen([*map(str, command), "--port", str(port)], stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(openai.APIError):
                    client.chat.completions.create(model="m", messages=story(0), max_tokens=2)
                    break
                time.sleep(0.5)
            yield client, psutil.Process(process.pid)
        finally:
            process.terminate()


def story(number: int) -> list:
    return [{"role": "user", "content": f"Write story {number}, a long one about {TOPICS[number % 8]}."}]


def tokens_a_second(client: openai.OpenAI, clients: int, first: int) -> float:
    def ask(number: int) -> int:
        answer = client.chat.completions.create(
            model="m", messages=story(number), max_tokens=96, temperature=0
        )
        return answer.usage.completion_tokens

    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(ask, range(first, first + 2 * clients))) / (time.perf_counter() - began)


def clients(model: str, folder: Path) -> bool:
    commands = {
        f"snug {kind}": [*SNUG, "serve", model, "--name", "m", "--dtype", kind] for kind in ("auto", "fp32")
    }
    path = snug("export", model, "--out", folder / "model.gguf", "--dtype", "q8_0")["path"]
    commands["llama-server q8_0"] = [program("server"), "-m", path, "-np", 8, "-t", psutil.cpu_count()]
    with contextlib.ExitStack() as stack:
        running = {name: stack.enter_context(server(*command))[0] for name, command in commands.items()}
        rounds = [
            {name: [tokens_a_second(each, n, 100 * turn) for n in (1, 8)] for name, each in running.items()}
            for turn in range(3)
        ]
    ratios = {name: statistics.median(each[name][1] / each[name][0] for each in rounds) for name in commands}
    for name in commands:
        one, eight = (statistics.median(each[name][at] for each in rounds) for at in (0, 1))
        print(f"{name:20} one client {one:6.1f}, eight {eight:6.1f} tokens/s: {ratios[name]:.2f} times")
    return ratios["snug auto"] >= 3


def load(model: str, folder: Path) -> bool:
    with server(*SNUG, "serve", model, "--name", "m") as (client, process):

        def ask(number: int) -> tuple[str, int]:
            draw = random.Random(number)
            leaves, outcome = draw.random() < 0.2, "lost"
            options = {"max_tokens": 200 if leaves else draw.randint(1, 24), "seed": number, "stream": True}
            with client.chat.completions.create(model="m", messages=story(number), **options) as stream:
                for count, chunk in enumerate(stream):
                    if chunk.choices[0].finish_reason:
                        outcome = "answered"
                    elif leaves and count == 3:
                        outcome = "left"
                        break
            return outcome, process.memory_info().rss

        with ThreadPoolExecutor(32) as pool:
            outcomes, sizes = zip(*pool.map(ask, range(1000)), strict=True)
        time.sleep(1)
        waiting = client.get(str(client.base_url).replace("v1/", "health"), cast_to=object)["queue"]
    fifths = [max(sizes[at : at + 200]) >> 20 for at in range(0, 1000, 200)]
    print({name: outcomes.count(name) for name in ("answered", "left", "lost")}, f"{waiting} still waiting")
    print(f"Most resident MiB in each fifth: {fifths}")
    return "lost" not in outcomes and not waiting and fifths[-1] <= 1.03 * fifths[1]


def lm_eval(model: str, folder: Path) -> bool:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    rows = [{"q": f"{a} plus {a} is", "choices": [str(2 * a), str(a), "a bee"], "a": 0} for a in range(1, 9)]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": str(folder / "rows.jsonl")}}
    common |= {"test_split": "train", "doc_to_text": "q"}
    tasks = {
        "choosing": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "a"},
        "writing": {"output_type": "generate_until", "doc_to_target": "{{choices[0]}}"}
        | {"generation_kwargs": {"until": ["."], "max_gen_toks": 8, "do_sample": False}},
    }
    for name, task in tasks.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | common | task))
    with server(*SNUG, "serve", model, "--name", "m", "--dtype", "fp32") as (client, _):
        settings = f"model=m,base_url={client.base_url}completions,tokenizer={model},num_concurrent=4"
        flags = [
            "--tasks",
            ",".join(tasks),
            "--include_path",
            folder,
            "--output_path",
            folder,
            "--log_samples",
        ]
        subprocess.run(
            ["lm_eval", "--model", "local-completions", "--model_args", settings, *flags], check=True
        )
    tokenizer = AutoTokenizer.from_pretrained(model)
    theirs = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).requires_grad_(False)
    errors, equal = [], []
    for name in tasks:
        for sample in map(json.loads, next(folder.rglob(f"samples_{name}*")).read_text().splitlines()):
            prompt = tokenizer(sample["doc"]["q"], return_tensors="pt").input_ids
            if name == "writing":
                reply = theirs.generate(prompt, max_new_tokens=8, do_sample=False)[0, prompt.shape[1] :]
                expected = tokenizer.decode(reply, skip_special_tokens=True).split(".")[0]
                equal.append(sample["filtered_resps"] == [expected])
                continue
            for choice, (score, _) in zip(sample["doc"]["choices"], sample["filtered_resps"], strict=True):
                ids = tokenizer(f"{sample['doc']['q']} {choice}", return_tensors="pt").input_ids
                scores = theirs(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
                errors.append(abs(float(score) - float(scores[prompt.shape[1] - 1 :].sum())))
    print(
        f"{len(errors)} log-likelihoods within {max(errors):.1e}; {sum(equal)} of {len(equal)} replies equal"
    )
    return max(errors) < 1e-3 and all(equal)


def main() -> None:
    parts = {"clients": clients, "load": load, "lm-eval": lm_eval}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", default=SMOL)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        met = parts[options.part](options.model, Path(folder))
    print(verdict(met))
    sys.exit(not met)


if __name__ == "__main__":
    main()
