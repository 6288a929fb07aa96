"""Waiting out an outage."""

import math
import os
import time
from collections.abc import Callable
from typing import TypeVar

from snuglm.config.errors import SnugError, UserError
from snuglm.config.events import Notice, Report
from snuglm.store.hub.backend import DISK_FULL, Backend

FIRST_WAIT, LONGEST_WAIT = 0.25, 60.0
T = TypeVar("T")


def patience(backend: Backend) -> float:
    """Seconds of outage to sit through when there is nothing else to do."""
    text = os.environ.get("SNUG_HUB_PATIENCE") or str(backend.patience)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise UserError(f"SNUG_HUB_PATIENCE is {text!r}. Set it to a number of seconds, such as 600.")
    return seconds


def back_off(failures: int) -> float:
    return min(FIRST_WAIT * 2 ** min(failures - 1, 20), LONGEST_WAIT)


def retry(backend: Backend, report: Report, action: Callable[[], T]) -> T:
    """Repeat an action through an outage. The library's exception is left out: it may hold credentials."""
    deadline, failures = math.inf, 0
    while True:
        try:
            return action()
        except SnugError:
            raise
        except Exception as error:
            cause, remedy, asked = backend.describe(error), backend.remedy(error), backend.wait_asked(error)
            kind = SnugError if getattr(error, "errno", None) in DISK_FULL else UserError
        if remedy:
            raise kind(f"Cannot use {backend.location}: {cause}. {remedy}")
        failures += 1
        deadline = min(deadline, time.monotonic() + patience(backend))
        left = deadline - time.monotonic()
        if left <= asked:
            advice = (
                f"Wait {asked:.0f} s as the service asks" if asked else "Check the connection or the drive"
            )
            raise SnugError(
                f"Could not reach {backend.location}: {cause}. {advice}, then run the same command again."
            )
        if failures == 1:
            report(Notice(f"Could not reach {backend.location}: {cause}. Trying again.", warning=True))
        time.sleep(min(max(back_off(failures), asked), left))
        backend.reset()
