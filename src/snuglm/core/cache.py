"""Where results are kept that can be made again."""

import os
from pathlib import Path


def cache_folder(kind: str) -> Path:
    """The folder for one kind of result. It may not exist yet, and may be unwritable."""
    if root := os.environ.get("SNUG_CACHE"):
        return Path(root).expanduser() / kind
    from platformdirs import user_cache_path

    return user_cache_path("snuglm", appauthor=False) / kind
