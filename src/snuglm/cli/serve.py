"""snug serve"""

from snuglm.config.serving import ServeJob

Settings = ServeJob


def show(result: None) -> None:
    """It runs until a signal ends it."""
