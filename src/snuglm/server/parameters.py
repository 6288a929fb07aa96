"""What a request may hold. Whatever is not listed, or cannot be honoured, is refused."""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from snuglm.config.sampling import Sampling
from snuglm.server.errors import ApiError, unsupported

Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Positive = Annotated[int, Meta(ge=1)]
Likeliest = Annotated[int, Meta(ge=0, le=20)]
Stop = Annotated[str, Meta(min_length=1, max_length=256)]
Bias = Annotated[float, Meta(ge=-100, le=100)]


class StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class Parameters(Struct, forbid_unknown_fields=True, kw_only=True):
    model: str = ""
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=32)] = []
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Share | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[Annotated[str, Meta(pattern=r"^[0-9]{1,9}\Z")], Bias] = {}
    # Not OpenAI's, but other servers take them.
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    # Labels for the caller's own records, which ask nothing of a reply.
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    metadata: dict[str, str] = {}

    def check(self) -> None:
        if self.stream_options.include_obfuscation:
            raise unsupported("stream_options", "chunks are not padded. Leave out include_obfuscation.")

    def sampling(self, max_tokens: int) -> Sampling:
        return Sampling(
            max_tokens=max_tokens,
            temperature=self.temperature,
            top_k=1 if self.top_p == 0 else self.top_k and max(0, self.top_k),
            top_p=self.top_p or None,
            seed=self.seed and self.seed % 2**63,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop),
        )


class CompletionParameters(Parameters, kw_only=True):
    prompt: str | list[str | int | list[int]]
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    echo: bool = False
    logprobs: Likeliest | None = None
    best_of: Positive | None = None
    suffix: str = ""

    def check(self) -> None:
        super().check()
        if self.best_of not in (None, self.n):
            raise unsupported("best_of", "ask for n replies with logprobs, and choose among them.")
        if self.suffix:
            raise unsupported("suffix", "the model only continues a prompt.")


class ChatParameters(Parameters, kw_only=True):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: Likeliest = 0
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    response_format: dict[str, Any] | None = None
    modalities: list[Literal["text"]] = []
    service_tier: Literal["auto", "default"] = "auto"
    store: bool = False

    def check(self) -> None:
        super().check()
        if self.max_completion_tokens and self.max_tokens not in (None, self.max_completion_tokens):
            raise ApiError("max_tokens and max_completion_tokens differ. Give one.", "max_tokens")
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        if self.response_format not in (None, {"type": "text"}):
            raise unsupported("response_format", "a format cannot be enforced. Ask for it in the prompt.")
        if self.tool_choice not in ("auto", "none"):
            raise unsupported("tool_choice", "a call cannot be forced. Give auto or none.")
        if self.store:
            raise unsupported("store", "replies are not kept.")
        for tool in self.tools:
            function = tool.get("function")
            if tool.get("type") != "function" or not isinstance(function, dict):
                raise ApiError('Each tool must be {"type": "function", "function": {...}}.', "tools")
            if function.get("strict"):
                raise unsupported("tools", "a schema cannot be enforced. Leave out strict.")


P = TypeVar("P", bound=Parameters)


def parse(body: bytes, kind: type[P]) -> P:
    try:
        values = msgspec.json.decode(body, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ApiError(f"The body must be a JSON object in UTF-8: {error}.") from None
    given = {name: value for name, value in values.items() if value is not None}
    if unknown := [name for name in given if name not in kind.__struct_fields__]:
        raise unsupported(unknown[0], "it is not among this endpoint's parameters. Leave it out.")
    try:
        parameters = msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        named = re.search(r"`\$\.(\w+)", str(error)) or re.search(r"required field `(\w+)", str(error))
        raise ApiError(f"{error}.", named[1] if named else None) from None
    parameters.check()
    return parameters
