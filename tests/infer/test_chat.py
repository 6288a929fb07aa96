import io
import json
import signal
import subprocess
import sys

import pytest
import transformers
from chat_support import tokenizer_with
from models import reference_model, small_tokenizer
from support import SNUG, snug

from snuglm.config.model_jobs import ChatJob
from snuglm.config.sampling import Sampling
from snuglm.core.errors import UserError
from snuglm.data.chat.renderer import chat_tokenizer
from snuglm.infer import chat as chat_module
from snuglm.infer.chat import start_chat
from snuglm.infer.model import load


def endless_model(folder, context):
    """Its stop tokens are never the likeliest, so every greedy reply runs to its limit."""
    tokenizer = chat_tokenizer(small_tokenizer())
    model = reference_model(folder, tokenizer=tokenizer, max_position_embeddings=context)
    model.lm_head.weight[list(tokenizer.special_ids.values())] = 0
    model.save_pretrained(folder)
    return str(folder)


def greedy_chat(folder, context, max_tokens):
    sampling = Sampling(max_tokens=max_tokens, temperature=0)
    return start_chat(ChatJob(endless_model(folder, context), system="Be brief.", sampling=sampling))


def test_a_second_turn_reads_only_what_is_new_and_answers_as_a_fresh_chat_would(tmp_path, monkeypatch):
    chat = greedy_chat(tmp_path, 256, 6)
    first_prompt = len(chat.renderer.prompt(chat.history))
    chat.say("Who paints?")
    starts, hidden = [], chat.generator.network.hidden

    def watched(tokens, cache):
        starts.append(cache.length)
        return hidden(tokens, cache=cache)

    monkeypatch.setattr(chat.generator.network, "hidden", watched)
    reply = chat.say("Who else?")
    assert starts[0] > first_prompt and reply.tokens == 6 and not reply.stopped
    messages = [{"role": each.role, "content": each.content} for each in chat.history[:-1]]
    assert len(messages) == 4 and load(tmp_path).chat(messages, max_tokens=6, temperature=0) == reply.text


def test_the_oldest_turns_go_when_the_context_fills(tmp_path):
    chat = greedy_chat(tmp_path, 160, 6)
    assert [chat.say(f"Question {number}").tokens for number in range(8)] == [6] * 8
    kept = [each.content for each in chat.history if each.role != "assistant"]
    assert 2 < len(kept) < 8 and kept == ["Be brief.", *(f"Question {n}" for n in range(9 - len(kept), 8))]
    before = list(chat.history)
    with pytest.raises(UserError, match="Shorten"):
        chat.say("x" * 200)
    assert chat.history == before


def test_a_long_reply_takes_the_room_of_earlier_turns_and_ends_with_the_context(tmp_path):
    chat = greedy_chat(tmp_path, 160, 3)
    chat.say("One")
    chat.sampler.sampling = Sampling(max_tokens=1000, temperature=0)
    reply = chat.say("Two")
    assert [each.content for each in chat.history[:-1]] == ["Be brief.", "Two"] and not reply.stopped
    assert len(chat.renderer.prompt(chat.history[:-1])) + reply.tokens == 161


def test_lines_of_input_are_turns(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"One\n/clear\nTwo\n\n{'x' * 300}\nThree\n/exit\nFour\n"))
    outcome = snug("chat", endless_model(tmp_path, 256), "--max-tokens", 3, "--json")
    assert [turn["content"] for turn in outcome.json["messages"][::2]] == ["Two", "Three"]
    assert "Shorten it" in outcome.err


def test_a_base_model_chats_with_a_warning(tmp_path):
    reference_model(tmp_path)
    outcome = snug("chat", tmp_path, "--prompt", "hi", "--max-tokens", 3, "--json")
    assert "not tuned for chat" in outcome.err and json.loads(outcome.out)["tokens"] <= 3


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_ends_only_the_reply(tmp_path):
    command = [*SNUG, "chat", endless_model(tmp_path, 8192), "--temperature", "0", "--max-tokens", "8000"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731  A runner may ignore it.
    with subprocess.Popen(command, bufsize=0, preexec_fn=restore, **pipes) as process:
        for _ in range(2):
            process.stdin.write(b"Go on\n")
            heard = b""
            while len(heard) < 300:
                heard += process.stdout.read(300) or pytest.fail("The chat ended.")
            process.send_signal(signal.SIGINT)
            assert process.stderr.readline().strip() == b"[cut off]"
        rest, _ = process.communicate(timeout=30)
    assert process.returncode == 0 and len(rest) < 8000


def test_tools_and_their_results_reach_the_model_as_in_training(tmp_path, monkeypatch):
    reference_model(tmp_path, tokenizer=tokenizer_with("tools"), max_position_embeddings=512)
    tools = [{"type": "function", "function": {"name": "tides"}}]
    call = {"type": "function", "function": {"name": "tides", "arguments": {"port": "Brest"}}}
    messages = [
        {"role": "user", "content": "When?", "mood": "glad"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Noon"},
    ]
    prompts, notices, request = [], [], chat_module.Request
    monkeypatch.setattr(
        chat_module, "Request", lambda *given: prompts.append(list(given[0])) or request(*given)
    )
    load(tmp_path, report=notices.append).chat(messages, tools=tools, max_tokens=1)
    apply = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template
    assert prompts == [apply(messages, tools=tools, add_generation_prompt=True)["input_ids"]]
    assert "'mood'" in notices[0].text
