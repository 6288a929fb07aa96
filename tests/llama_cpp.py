"""The real llama.cpp, from PATH or from .tools/llama/bin."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

TOOLS = Path(__file__).parent.parent / ".tools/llama/bin"


def llama(tool, model, *arguments):
    return run_tool(tool, "-m", model, *arguments).stdout.decode(errors="replace")


def program(tool):
    found = shutil.which(f"llama-{tool}", path=f"{os.environ.get('PATH', '')}{os.pathsep}{TOOLS}")
    if found is None:
        pytest.skip(f"llama-{tool} is neither on PATH nor in .tools/llama/bin")
    return found


def run_tool(tool, *arguments):
    command = [program(tool), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=600)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done


def differences_from_llama_quantize(ours, unquantized, dtype):
    """Its file, and the tensors of ours that have another type or other bytes there."""
    theirs = ours.with_name(f"theirs-{ours.name}")
    run_tool("quantize", unquantized, theirs, dtype, 1)
    one, other = ({each.name: each for each in gguf.GGUFReader(path).tensors} for path in (ours, theirs))
    assert one.keys() == other.keys()
    return theirs, [
        (name, tensor.tensor_type.name, other[name].tensor_type.name)
        for name, tensor in one.items()
        if tensor.tensor_type != other[name].tensor_type
        or tensor.data.tobytes() != other[name].data.tobytes()
    ]


def llama_ids(model, text):
    prompt = model.with_suffix(".txt")
    prompt.write_bytes(text.encode())
    return json.loads(llama("tokenize", model, "--ids", "--no-escape", "-f", prompt))


def llama_logits(model, text):
    """The ids that llama.cpp makes of a text, and its logits after the last."""
    folder = model.with_suffix(".logits")
    exact = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", 256, "-t", 1, "--no-warmup")
    llama("debug", model, "-p", text, "--save-logits", "--logits-output-dir", folder, *exact)
    stem = folder / f"llamacpp-{model.stem}"
    ids, logits = np.fromfile(f"{stem}-tokens.bin", np.int32), np.fromfile(f"{stem}.bin", np.float32)
    return ids.tolist(), torch.from_numpy(logits)


def llama_reply(model, message):
    """Through the chat template in the file. A reply that stops ends in `[end of text]`."""
    flags = ("--jinja", "-cnv", "-st", "--temp", 0, "-n", 40, "-c", 256, "-t", 1, "--no-display-prompt")
    # On a busy machine llama.cpp often exits before all its output is written. Decoding is greedy, so every
    # try prints the start of the same reply.
    for _ in range(40):
        reply = llama("completion", model, "-p", message, *flags).strip()
        if reply.endswith("[end of text]"):
            break
    return reply
