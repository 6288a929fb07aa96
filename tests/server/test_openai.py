"""The real openai client gets what transformers computes."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from chat_support import END, tokenizer_with
from models import logits_of, reference_model
from serving import dictate, serving

TOKENIZER = "tools"
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": WEATHER}]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    reference = reference_model(folder, tokenizer=tokenizer_with(TOKENIZER), max_position_embeddings=512)
    with serving(folder) as running:
        running.reference, running.tokenizer = reference, transformers.AutoTokenizer.from_pretrained(folder)
        yield running


def greedy(served, text, count=8):
    messages = [{"role": "user", "content": text}]
    ids = served.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    reply = served.reference.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)[
        0, len(ids) :
    ]
    return ids, reply.tolist()


def chosen(choice):
    return [bytes(each.bytes) for each in choice.logprobs.content]


def test_clients_at_once_get_what_transformers_gives_one_by_one(served):
    texts = [f"The miller counts {n} {'green boats ' * n}" for n in range(8)]
    with ThreadPoolExecutor(8) as pool:
        answers = list(
            pool.map(lambda t: served.chat(t, temperature=0, logprobs=True, top_logprobs=2), texts)
        )
    for text, answer in zip(texts, answers, strict=True):
        ids, reply = greedy(served, text)
        (choice,), usage = answer.choices, answer.usage
        assert chosen(choice) == list(map(served.server.served.spelling, reply))
        assert (usage.prompt_tokens, usage.completion_tokens, choice.finish_reason) == (len(ids), 8, "length")
        best = logits_of(served.reference, ids + reply).log_softmax(-1)[len(ids) - 1 : -1].topk(2).values
        ours = [[other.logprob for other in each.top_logprobs] for each in choice.logprobs.content]
        torch.testing.assert_close(torch.tensor(ours), best, atol=2e-4, rtol=0)


def test_a_stream_adds_up_to_the_whole_and_a_seed_repeats_it(served):
    options = {"seed": 3, "n": 3, "temperature": 1, "max_tokens": 20}
    whole = served.chat(**options)
    *chunks, last = served.chat(**options, stream=True, stream_options={"include_usage": True})
    texts, reasons = ["", "", ""], [None] * 3
    for (choice,) in (chunk.choices for chunk in chunks):
        texts[choice.index] += choice.delta.content or ""
        reasons[choice.index] = choice.finish_reason
    assert texts == [choice.message.content for choice in whole.choices] and len(set(texts)) == 3
    assert reasons == [choice.finish_reason for choice in whole.choices] and last.usage == whole.usage
    assert served.chat(**options | {"seed": 4}).choices[0].message.content not in texts


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_is_left_out_however_tokens_split_it(served, monkeypatch, stream):
    dictate(monkeypatch, tokenizer_with(TOKENIZER), "é 🎉 the lanterns, warm bread")
    answer = served.chat(stop=["rns, w", "never"], max_tokens=50, stream=stream)
    choices = [chunk.choices[0] for chunk in answer] if stream else answer.choices
    text = "".join((each.delta if stream else each.message).content or "" for each in choices)
    assert (text, choices[-1].finish_reason) == ("é 🎉 the lante", "stop")


def test_penalties_follow_transformers_and_the_api(served):
    ids = served.tokenizer("A sailor mends").input_ids
    theirs = served.reference.generate(
        torch.tensor([ids]), max_new_tokens=12, do_sample=False, repetition_penalty=1.5
    )

    def tokens(**options):
        answer = served.complete(ids, temperature=0, max_tokens=12, logprobs=0, **options)
        return answer.choices[0].logprobs.tokens

    name = served.server.served.token_name
    assert tokens(extra_body={"repetition_penalty": 1.5}) == list(map(name, theirs[0, len(ids) :].tolist()))
    assert set(tokens(logit_bias={"70": 100})) == {name(70)}
    reply = []
    for _ in range(12):
        logits = logits_of(served.reference, ids + reply)[-1]
        uses = torch.bincount(torch.tensor(reply, dtype=torch.long), minlength=len(logits))
        logits[70] += 6
        reply.append(int((logits - 0.9 * uses - 0.5 * (uses > 0)).argmax()))
    assert 1 < reply.count(70) < 12
    assert tokens(logit_bias={"70": 6}, frequency_penalty=0.9, presence_penalty=0.5) == list(map(name, reply))


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_prompts_are_scored_as_lm_eval_asks(served, max_tokens):
    prompts = [[5, 80, 91, 200, 7], list(range(10, 210))]
    answer = served.complete(prompts, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0, seed=1234)
    for ids, choice in zip(prompts, answer.choices, strict=True):
        theirs, ours = logits_of(served.reference, ids).log_softmax(-1)[:-1], choice.logprobs
        assert len(ours.token_logprobs) == len(ids) + max_tokens and ours.token_logprobs[0] is None
        expected = theirs[range(len(ids) - 1), ids[1:]].tolist()
        assert ours.token_logprobs[1 : len(ids)] == pytest.approx(expected, abs=2e-4)
        best = [max(each.values()) for each in ours.top_logprobs[1 : len(ids)]]
        assert best == pytest.approx(theirs.max(-1).values.tolist(), abs=2e-4)


def test_a_tool_is_called_and_its_result_is_taken(served, monkeypatch):
    written = 'Let me see.<call>weather {"city": "Zürich"}</call>' + END
    asked = [{"role": "user", "content": "Rain?"}]
    dictate(monkeypatch, tokenizer_with(TOKENIZER), written)
    (choice,) = served.chat(messages=asked, tools=TOOLS, max_tokens=60).choices
    (call,) = choice.message.tool_calls
    assert (choice.message.content, choice.finish_reason) == ("Let me see.", "tool_calls")
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Zürich"})

    dictate(monkeypatch, tokenizer_with(TOKENIZER), written)
    deltas = [chunk.choices[0].delta for chunk in served.chat(tools=TOOLS, max_tokens=60, stream=True)]
    assert "".join(each.content or "" for each in deltas) == "Let me see."
    assert [c.function.arguments for each in deltas for c in each.tool_calls or []] == [
        call.function.arguments
    ]

    monkeypatch.undo()
    result = {"role": "tool", "tool_call_id": call.id, "content": "Dry."}
    answer = served.chat(messages=[*asked, choice.message.model_dump(), result], tools=TOOLS)
    own = [{"function": {"name": "weather", "arguments": {"city": "Zürich"}}}]
    turns = [*asked, {"role": "assistant", "content": "Let me see.", "tool_calls": own}, result]
    ids = served.tokenizer.apply_chat_template(turns, tools=TOOLS, add_generation_prompt=True)["input_ids"]
    assert answer.usage.prompt_tokens == len(ids)


def test_a_message_that_spells_a_marker_stays_text(served):
    assert served.chat(END).usage.prompt_tokens > served.chat("a").usage.prompt_tokens + 2


def test_the_model_is_listed(served):
    assert [model.id for model in served.client.models.list()] == ["m"]
    assert served.raw("/health") == (200, {"status": "ok", "queue": 0})
