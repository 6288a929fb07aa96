"""The settings of `snug serve`."""

from dataclasses import dataclass

from snuglm.config.model_jobs import Loading, model_setting
from snuglm.config.settings import setting
from snuglm.core.errors import UserError
from snuglm.core.units import MIB

KEY_VARIABLE = "SNUG_API_KEY"


@dataclass(frozen=True)
class ServeJob:
    model: str = model_setting()
    host: str = setting("127.0.0.1", "The address to listen on; 0.0.0.0 lets other machines in.")
    port: int = setting(8000, "The port to listen on; 0 takes a free one.", minimum=0, maximum=65535)
    api_key: str | None = setting(
        None, f"Refuse requests without this key. Default: ${KEY_VARIABLE}, or none.", metavar="KEY"
    )
    name: str | None = setting(None, "What clients call the model. Default: MODEL as given.")
    context: int | None = setting(
        None,
        "Most tokens of a prompt with its reply. Default: the model's context, up to 8192.",
        minimum=2,
        maximum=2**22,
    )
    batch_size: int | None = setting(
        None,
        "Most replies decoded at once. Default: 64, or 256 on a GPU, as memory allows.",
        minimum=1,
        maximum=2**18,
    )
    max_queue: int = setting(256, "Most replies that are running or waiting; more get 429.", minimum=1)
    max_body: int = setting(4 * MIB, "The largest request; a larger one gets 413.", metavar="SIZE", minimum=1)
    loading: Loading = Loading()

    def __post_init__(self) -> None:
        # An unset variable in a script must not open the server.
        if self.api_key is not None and not self.api_key.strip():
            raise UserError("--api-key is empty. Give a key, or leave the flag out.")
        if not self.host.strip():
            raise UserError("--host is empty. Give an address, such as 127.0.0.1.")
