"""Keeps runs somewhere that outlives the machine: a folder, a Hugging Face repository or an fsspec URL."""

from snuglm.store.hub.hub import Hub
from snuglm.store.hub.manifest import Snapshot
from snuglm.store.hub.publishing import check_publish, publish

__all__ = ["Hub", "Snapshot", "check_publish", "publish"]
