"""A model to use from Python."""

from collections.abc import Iterator, Mapping, Sequence
from os import PathLike, fspath
from typing import Any

import torch
from torch import Tensor

from snuglm.config.model_jobs import Loading
from snuglm.config.sampling import Sampling
from snuglm.config.settings import build
from snuglm.core.errors import UserError
from snuglm.core.events import Notice, Reporter, silent
from snuglm.data.chat.conversations import BadRow
from snuglm.data.chat.summary import Note
from snuglm.data.chat.tools import tools_of
from snuglm.data.chat.turns import turns_of
from snuglm.infer.chat import Chat
from snuglm.infer.generate import continuation, prompt_ids
from snuglm.infer.loading import LoadedModel, load_stored
from snuglm.weights.locate import open_model


class Model:
    """Sampling options are keywords named as the flags: max_tokens, temperature, top_k, top_p and seed."""

    def __init__(self, loaded: LoadedModel, report: Reporter = silent) -> None:
        self._loaded, self._report = loaded, report
        self.spec, self.tokenizer = loaded.stored.spec, loaded.stored.tokenizer

    def __repr__(self) -> str:
        return f"<Model in {self._loaded.dtype} on {self._loaded.device}, {self.spec.describe()}>"

    def generate(self, prompt: str = "", **sampling: Any) -> str:
        """The continuation of a prompt, without the prompt."""
        return "".join(self.stream(prompt, **sampling))

    def stream(self, prompt: str = "", **sampling: Any) -> Iterator[str]:
        """The continuation in pieces of whole characters, as it is generated."""
        return continuation(self._loaded, prompt, build(Sampling, sampling), self._report)[1]

    def chat(
        self,
        messages: str | Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        **sampling: Any,
    ) -> str:
        """The reply to one message, or to a list of turns that ends with the user's or a tool's."""
        notes: list[Note] = []
        try:
            turns = turns_of(
                [{"role": "user", "content": messages}] if isinstance(messages, str) else messages, notes
            )
        except BadRow as fault:
            raise UserError(f"In the messages, {fault}") from None
        questions = [at for at, turn in enumerate(turns) if turn.role == "user"]
        if not questions or turns[-1].role not in ("user", "tool"):
            raise UserError("The last message must be the user's, or a tool's result.")
        earlier, asked = turns[: questions[-1]], turns[questions[-1] :]
        chat = Chat(
            self._loaded, build(Sampling, sampling), earlier, report=self._report, tools=tools_of(tools)
        )
        chat.renderer.prompt(turns, chat.tools, notes)
        for reason in dict.fromkeys(note.reason for note in notes if note.outcome == "left out"):
            self._report(Notice(f"Left out: {reason}.", warning=True))
        return chat.answer(asked).text

    def logits(self, prompt: str | Sequence[int]) -> Tensor:
        """The fp32 logits after each token of a text or a list of ids: (tokens, vocabulary), on the CPU."""
        ids = prompt_ids(prompt, self.tokenizer) if isinstance(prompt, str) else list(map(int, prompt))
        if not ids or min(ids) < 0 or max(ids) >= self.spec.vocab_size:
            raise UserError(f"Give at least one token id, each from 0 to {self.spec.vocab_size - 1}.")
        network = self._loaded.network
        with torch.inference_mode():
            logits = network.logits(network.hidden(torch.tensor([ids], device=self._loaded.device)))
        return logits.to("cpu", copy=True)


def load(
    name: str | PathLike[str],
    device: str = "auto",
    dtype: str = "auto",
    report: Reporter = silent,
    **flags: Any,
) -> Model:
    """Load a run folder, a Hugging Face folder or a Hugging Face id."""
    loading = build(Loading, flags | {"device": device, "dtype": dtype})
    return Model(load_stored(open_model(fspath(name), report), loading, report), report)
