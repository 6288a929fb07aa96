"""Waiting out an outage."""

import contextlib
import math
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

from tenacity import Retrying, retry_if_exception_type, retry_if_not_exception_type, wait_exponential

from snuglm.core.errors import SnugError, UserError
from snuglm.core.events import Notice, Reporter
from snuglm.store.hub.backend import DISK_FULL, Backend

BACK_OFF = wait_exponential(multiplier=0.25, max=60)
T = TypeVar("T")


def patience(backend: Backend) -> float:
    """Seconds of outage to sit through when there is nothing else to do."""
    text = os.environ.get("SNUG_HUB_PATIENCE") or str(backend.patience)
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise UserError(f"SNUG_HUB_PATIENCE is {text!r}. Set it to a number of seconds, such as 600.")


def retry(backend: Backend, report: Reporter, action: Callable[[], T]) -> T:
    """Repeat an action through an outage. The library's exception is left out: it may hold credentials."""
    deadline = math.inf

    def pause_or_give_up(state: Any) -> float:
        nonlocal deadline
        error = state.outcome.exception()
        cause, asked = f"{backend.location}: {backend.describe(error)}", backend.retry_after(error)
        if remedy := backend.remedy(error):
            kind = SnugError if getattr(error, "errno", None) in DISK_FULL else UserError
            raise kind(f"Cannot use {cause}. {remedy}")
        # Counted from the first failure, which may come an hour into a download.
        deadline = min(deadline, time.monotonic() + patience(backend))
        left = deadline - time.monotonic()
        if left <= asked:
            step = f"Wait {asked:.0f} s as the service asks" if asked else "Check the connection or the drive"
            raise SnugError(f"Could not reach {cause}. {step}, then run the same command again.")
        if state.attempt_number == 1:
            report(Notice(f"Could not reach {cause}. Trying again.", warning=True))
        backend.reconnect()
        return min(max(BACK_OFF(state), asked), left)

    library_errors = retry_if_exception_type(Exception) & retry_if_not_exception_type(SnugError)
    return Retrying(retry=library_errors, wait=pause_or_give_up)(action)
