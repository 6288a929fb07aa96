"""Install snuglm as a user does, with no extra and no lock, into an empty environment, and use it there.

Needs only the standard library and a network, and runs on Linux, macOS and Windows.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 512


class Environment:
    """An empty virtual environment in a folder outside the checkout."""

    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "venv", with_pip=True, symlinks=os.name != "nt")
        self.programs = sysconfig.get_path("scripts", "venv", {"base": folder / "venv"})

    def run(self, program, *arguments):
        line = [program, *map(str, arguments)]
        print("$", *line, flush=True)
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(
            [shutil.which(program, path=self.programs), *line[1:]],
            cwd=self.folder,
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        require(done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}{done.stderr}")
        return done.stdout

    def snug(self, *arguments):
        return json.loads(self.run("snug", *arguments, "--json", "--debug"))


def require(condition, complaint):
    if not condition:
        sys.exit(f"The install check failed: {complaint}")


def install(environment, source, torch):
    if Path(source).is_dir():
        environment.run("pip", "wheel", "--no-deps", Path(source).resolve())
        (source,) = environment.folder.glob("*.whl")
    # torch goes in first, as the README tells those who need another build than the default.
    environment.run("pip", "install", "--no-compile", torch)
    print(environment.run("pip", "install", "--no-compile", source).splitlines()[-1])


def check_auto(environment):
    text = Path(sysconfig.get_path("stdlib"), "email")
    shape = ["--layers", 2, "--width", 64, "--context", 64, "--vocab-size", VOCABULARY]
    result = environment.snug("auto", text, "--out", "run", "--steps", 30, "--device", "cpu", *shape)
    rows = (environment.folder / "run/metrics.jsonl").read_text(encoding="utf-8").splitlines()
    last = json.loads(rows[-1])
    require(last["step"] == 30, f"training ended at step {last['step']}")
    require(last["loss"] < math.log(VOCABULARY) - 1, f"a loss of {last['loss']} is little better than chance")
    for file in (Path(result["export"], "model.safetensors"), result["report"]):
        require((environment.folder / file).is_file(), f"{file} is missing")


def check_export(environment):
    environment.snug("export", "run", "--out", "model.gguf", "--dtype", "q8_0")
    reading = "import gguf; print(*(t.tensor_type.name for t in gguf.GGUFReader('model.gguf').tensors))"
    types = environment.run("python", "-c", reading).split()
    # The embedding, and seven matrices in each of two layers.
    require(types.count("Q8_0") >= 15, f"the GGUF file holds tensors of {types}")


def check_chat(environment):
    question = ["--prompt", "What is the capital of France?", "--temperature", 0, "--max-tokens", 16]
    reply = environment.snug("chat", PRETRAINED, "--device", "cpu", *question)["text"]
    require("Paris" in reply, f"the model replied {reply!r}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "source", nargs="?", default=ROOT, help="a checkout to build a wheel of, or a git URL"
    )
    parser.add_argument(
        "--torch", default="torch", help="the requirement to install first (default: the newest)"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="snuglm-install-") as folder:
        environment = Environment(Path(folder))
        install(environment, options.source, options.torch)
        for check in (check_auto, check_export, check_chat):
            check(environment)
    print("The install check passed.")


if __name__ == "__main__":
    main()
