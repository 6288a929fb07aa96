"""/v1/chat/completions"""

import json
import secrets
import string

from snuglm.core.errors import UserError
from snuglm.data.chat.call_format import CallFormat, call_format
from snuglm.data.chat.conversations import Message, ToolCall, Tools
from snuglm.data.chat.renderer import Renderer, stop_ids
from snuglm.data.chat.summary import Note
from snuglm.data.chat.template import CALL_ID_LENGTH
from snuglm.data.chat.tools import tools_of
from snuglm.data.chat.turns import turns_of
from snuglm.infer.request import Request, unfinished
from snuglm.server.answer import Answer, Choice, Json, Kind
from snuglm.server.errors import ApiError, unsupported
from snuglm.server.parameters import ChatParameters
from snuglm.server.served import Served, finite

KIND = Kind("chatcmpl", "chat.completion", "chat.completion.chunk")
ROLES = ("system", "developer", "user", "assistant", "tool")


class Chats:
    def __init__(self, served: Served) -> None:
        self.served, self.renderer = served, Renderer(served.tokenizer)
        self.stop_ids = {*served.stored.stop_ids, *stop_ids(self.renderer.tokenizer)}
        self.calls = call_format(self.renderer, self.stop_ids)

    def answer(self, given: ChatParameters) -> Answer:
        served, notes = self.served, list[Note]()
        tools = self._tools(given)
        try:
            messages = _messages(given, notes)
            served.check_characters(sum(len(message.content) for message in messages), "messages")
            prompt = self.renderer.prompt(messages, tools, notes)
        except UserError as error:
            raise ApiError(f"In the messages: {error}", "messages") from None
        if lost := next((note for note in notes if note.outcome == "left out"), None):
            raise unsupported("messages", f"the model would not see {lost.reason}. Leave it out.")
        room = served.room_after(prompt, given.max_completion_tokens or given.max_tokens, "messages")
        calls = self.calls if tools else None
        requests = served.requests(
            given,
            prompt,
            room,
            self.stop_ids,
            likeliest=given.top_logprobs if given.logprobs else None,
            spelled=calls.special if calls else {},
        )
        most = None if given.parallel_tool_calls else 1
        return Answer(
            KIND, served.name, given, [_Reply(each, served, calls, tools, most) for each in requests]
        )

    def _tools(self, given: ChatParameters) -> Tools:
        if not given.tools or given.tool_choice == "none":
            return ()
        if self.calls is None:
            raise unsupported("tools", "the model's chat template has no tool calls that can be read back.")
        try:
            return tools_of(given.tools)
        except UserError as error:
            raise ApiError(str(error), "tools") from None


def _messages(given: ChatParameters, notes: list[Note]) -> list[Message]:
    """Files for training may spell a turn in many ways; a request has only OpenAI's."""
    for at, turn in enumerate(given.messages):
        if turn.get("role") not in ROLES:
            raise ApiError(f"The role of messages[{at}] must be one of {', '.join(ROLES)}.", "messages")
        content = turn.get("content")
        if not (isinstance(content, str | list) or (content is None and turn["role"] == "assistant")):
            raise ApiError(f"The content of messages[{at}] must be a text or a list of parts.", "messages")
    return turns_of(given.messages, notes)


class _Reply(Choice):
    def __init__(
        self, request: Request, served: Served, calls: CallFormat | None, tools: Tools, most_calls: int | None
    ) -> None:
        super().__init__(request)
        self.served, self.calls, self.tools, self.most_calls = served, calls, tools, most_calls
        self.begun, self.said, self.scored, self.scored_bytes = False, 0, 0, 0

    def whole(self) -> Json:
        text, calls = self._text_and_calls(done=True)
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if calls:
            message |= {"content": text or None, "tool_calls": list(map(_written, calls))}
        reason = self._reason(calls)
        return {"message": message, "logprobs": self._new_logprobs(done=True), "finish_reason": reason}

    def news(self, done: bool) -> list[Json]:
        found: list[Json] = [] if self.begun else [{"delta": {"role": "assistant", "content": ""}}]
        text, calls = self._text_and_calls(done)
        self.begun, piece = True, text[self.said :]
        self.said += len(piece)
        logprobs = self._new_logprobs(done) if piece or done else None
        if piece or (logprobs and logprobs["content"]):
            found.append({"delta": {"content": piece}, "logprobs": logprobs})
        found += [
            {"delta": {"tool_calls": [{"index": at} | _written(each)]}} for at, each in enumerate(calls)
        ]
        return [*found, {"delta": {}, "finish_reason": self._reason(calls)}] if done else found

    def _reason(self, calls: list[ToolCall]) -> str:
        return "tool_calls" if calls and self.request.stopped else self.finish_reason

    def _text_and_calls(self, done: bool) -> tuple[str, list[ToolCall]]:
        """What may be the start of a call is held back until the reply has ended."""
        text = self.request.text
        if self.calls is None:
            return text, []
        if done:
            text, calls = self.calls.read(text, self.tools)
            return text, calls[: self.most_calls]
        text = text[: self.calls.start_in(text)]
        return text[: len(text) - unfinished(text, [self.calls.marker])].rstrip(), []

    def _new_logprobs(self, done: bool) -> Json | None:
        """Of the tokens that begin within the text, so not those of a stop string."""
        request = self.request
        if request.likeliest is None:
            return None
        whole = done and (request.stop_token is not None or not request.stopped)
        size, content = len(request.text.encode()), []
        for scored in request.scores[self.scored : len(request.reply)]:
            if self.scored_bytes >= size and not whole:
                break
            self.scored += 1
            self.scored_bytes += len(request.bytes_of(scored.token))
            others = [self._entry(*pair) for pair in scored.likeliest]
            content.append(self._entry(scored.token, scored.logprob) | {"top_logprobs": others})
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        name, spelling = self.served.token_name(token), self.served.spelling(token)
        return {"token": name, "logprob": finite(logprob), "bytes": list(spelling)}


def _written(call: ToolCall) -> Json:
    id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(CALL_ID_LENGTH))
    arguments = json.dumps(call.arguments, ensure_ascii=False).encode(errors="backslashreplace").decode()
    return {"id": id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
