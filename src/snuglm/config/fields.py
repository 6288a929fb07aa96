"""Which columns of a row hold the conversation."""

from dataclasses import dataclass

from snuglm.config.settings import setting


@dataclass(frozen=True)
class Fields:
    """Columns of conversations."""

    prompt_field: str | None = setting(
        None, "The column that holds the prompt; A.B is nested, and A,B joins two.", metavar="NAME"
    )
    reply_field: str | None = setting(None, "The column that holds the reply, likewise.", metavar="NAME")
    system: str | None = setting(None, "The system message of every row that has none.", metavar="TEXT")
    rejected_field: str | None = setting(
        None, "Of a pair, the column that holds the worse reply.", metavar="NAME"
    )
