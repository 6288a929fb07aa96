"""/v1/completions"""

import codecs
from typing import Any

from snuglm.infer.generate import prompt_ids
from snuglm.infer.request import Request
from snuglm.infer.sampler import Scored
from snuglm.server.answer import Answer, Choice, Json, Kind
from snuglm.server.errors import ApiError
from snuglm.server.parameters import CompletionParameters
from snuglm.server.served import Served, finite

KIND = Kind("cmpl", "text_completion", "text_completion")
DEFAULT_TOKENS = 16


def prompts_of(given: CompletionParameters) -> list[Any]:
    """Each a text or a list of ids."""
    prompt = given.prompt
    kinds = {type(each) for each in prompt} if isinstance(prompt, list) else {int}
    if len(kinds) != 1 or (isinstance(prompt, list) and [] in prompt):
        raise ApiError("The prompt must be a text or a list of token ids, or a list of either.", "prompt")
    return [prompt] if kinds == {int} else list(prompt)


def complete(served: Served, given: CompletionParameters) -> Answer:
    choices = []
    for prompt in prompts_of(given):
        if isinstance(prompt, str):
            served.check_characters(len(prompt), "prompt")
        ids = prompt_ids(prompt, served.tokenizer) if isinstance(prompt, str) else prompt
        served.check_ids(ids, "prompt")
        room = served.room_after(ids, given.max_tokens, "prompt")
        room = min(room, DEFAULT_TOKENS) if given.max_tokens is None else room
        scores = {"likeliest": given.logprobs, "scores_prompt": given.echo and given.logprobs is not None}
        text = (
            prompt
            if isinstance(prompt, str)
            else b"".join(map(served.spelling, ids)).decode(errors="replace")
        )
        for request in served.requests(given, ids, room, served.stored.stop_ids, **scores):
            choices.append(_Continuation(request, served, text, given.echo))
    return Answer(KIND, served.name, given, choices)


class _Continuation(Choice):
    def __init__(self, request: Request, served: Served, prompt: str, echo: bool) -> None:
        super().__init__(request)
        self.served, self.prompt, self.echo = served, prompt, echo
        self.said = self.scored = 0
        self.offset = 0 if echo else len(prompt)
        self.characters = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def whole(self) -> Json:
        return self.news(done=True)[0]

    def news(self, done: bool) -> list[Json]:
        request = self.request
        text = request.text[self.said :]
        if not (text or done):
            return []
        self.said += len(text)
        found: Json = {"text": self.prompt * self.echo + text, "logprobs": None}
        if request.likeliest is not None:
            # The stop token is among them, since lm-eval counts on one entry for each generated token.
            scores = request.scores[self.scored :]
            self.scored += len(scores)
            found["logprobs"] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
            if self.echo:
                self._add(found["logprobs"], request.prompt[0], None)
                for each in request.prompt_scores:
                    self._add(found["logprobs"], each.token, each)
                self.offset = len(self.prompt)
            for each in scores:
                self._add(found["logprobs"], each.token, each)
        self.echo = False
        return [found | {"finish_reason": self.finish_reason if done else None}]

    def _add(self, columns: Json, token: int, scored: Scored | None) -> None:
        name = self.served.token_name
        pairs = [*scored.likeliest, (token, scored.logprob)] if scored else []
        columns["tokens"].append(name(token))
        columns["token_logprobs"].append(finite(scored.logprob) if scored else None)
        # Of two tokens with one name, the likelier stays.
        named = {name(each): finite(logprob) for each, logprob in reversed(pairs)}
        columns["top_logprobs"].append(dict(sorted(named.items(), key=lambda pair: -pair[1])) or None)
        columns["text_offset"].append(self.offset)
        self.offset += len(self.characters.decode(self.served.tokenizer.token_bytes(token)))
