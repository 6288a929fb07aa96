"""What a hub needs from a place that stores files."""

import errno
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from pathlib import Path

from snuglm.store.hub.redaction import printable, redact

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
FOLDER = -1  # The size that a listing gives for anything but a plain file.


class Backend(ABC):
    """Paths are relative to the location, with "/". Failures surface as the library's own exceptions."""

    patience = 120.0  # Seconds of outage after which a caller that is waiting gives up.
    latency = 3.0  # Assumed seconds for a push of no bytes, and
    bytes_per_second = 5e6  # assumed speed, until pushes have been measured.

    def __init__(self, location: str) -> None:
        self._location = location
        self.location = printable(location)

    @abstractmethod
    def prepare(self) -> str | None:
        """Create the location if need be and prove write access. May return a warning."""

    @abstractmethod
    def sizes(self, folder: str) -> dict[str, int]:
        """The names directly in a folder. Empty only if the service says that there are none."""

    @abstractmethod
    def read(self, path: str) -> bytes: ...

    @abstractmethod
    def download(self, path: str, target: Path) -> None: ...

    @abstractmethod
    def change(self, put: Mapping[str, Path | bytes], delete: Collection[str] = ()) -> None:
        """Delete, then write in the order given. Each file appears whole or not at all."""

    @abstractmethod
    def tidy(self, folder: str) -> None:
        """Free the space held by what listings do not show, such as interrupted uploads."""

    def reset(self) -> None:  # noqa: B027
        """Called after a failure, before the next try."""

    def min_interval(self, snapshot_bytes: int) -> float:
        """Seconds to leave between pushes that each add this many bytes."""
        return 0.0

    def remedy(self, error: BaseException) -> str | None:
        """What the user must do about an error, or None if waiting may cure it."""
        code = getattr(error, "errno", None)
        if code in DISK_FULL:
            return "Free some space."
        if isinstance(error, PermissionError) or code == errno.EROFS:
            return "Fix the permissions or credentials, or choose another location."
        if isinstance(error, NotADirectoryError | FileExistsError) or code == errno.ENAMETOOLONG:
            return "Choose a location that is a folder or can become one."
        return None

    def wait_asked(self, error: BaseException) -> float:
        """Seconds that the service asked to be left alone."""
        return 0.0

    def describe(self, error: BaseException) -> str:
        """The cause of an error in one line that is safe to print."""
        text = " ".join(redact(str(error), self._location).split())
        return text[:300].rstrip(".") or type(error).__name__
