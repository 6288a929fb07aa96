"""One checkpoint: an immutable folder of safetensors files and a manifest with their checksums."""

import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from snuglm.core.files import (
    Damaged,
    read_versioned,
    sha256_of,
    sha256_of_json,
    to_plain,
    write_versioned,
    written_aside,
)
from snuglm.core.units import MIB
from snuglm.store.tensors import StoredTensor, open_safetensors

if TYPE_CHECKING:
    from torch import Tensor

VERSION = 1
MANIFEST = "manifest.json"
# Tensors named so are the optimizer's and the loss scaler's; all others are weights.
STATE = "state/"
# Tensors gathered from a GPU or from other processes wait in host memory until a file is this full.
FILE_BYTES = 64 * MIB


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    meta: dict[str, Any]
    files: dict[str, dict[str, Any]]  # By name: bytes, sha256 and the names of its tensors.
    record: dict[str, Any] | None = None  # A copy of its run's. snuglm 0.1 kept none.

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        """Read and check the manifest. The tensor files are checked by `verify`."""
        content = read_versioned(folder / MANIFEST, "checkpoint", VERSION)
        if content.pop("checksum", None) != sha256_of_json(content):
            raise Damaged(f"{folder / MANIFEST} does not match its checksum.")
        if any(Path(name).name != name for name in content["files"]):
            raise Damaged(f"{folder / MANIFEST} names a file outside its folder.")
        return cls(folder, content["step"], content["meta"], content["files"], content.get("record"))

    def hold(self) -> None:
        """Keep it from being pruned for as long as this object lives."""
        try:
            file = (self.folder / MANIFEST).open("rb")
        except OSError as error:
            raise Damaged(f"{self.folder / MANIFEST} cannot be read: {error.strerror}.") from error
        weakref.finalize(self, file.close)
        lock_file(file, shared=True)

    def verify(self, weights_only: bool = False) -> None:
        names = [name for name in self.files if name.startswith("weights") or not weights_only]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(self._verify_file, names))

    def _verify_file(self, name: str) -> None:
        path = self.folder / name
        try:
            if (size := path.stat().st_size) != self.files[name]["bytes"]:
                raise Damaged(f"{path} has {size:,} bytes, not {self.files[name]['bytes']:,}.")
            if sha256_of(path) != self.files[name]["sha256"]:
                raise Damaged(f"{path} does not match its checksum.")
        except FileNotFoundError as error:
            raise Damaged(f"{path} is missing.") from error

    @property
    def names(self) -> list[str]:
        return [name for entry in self.files.values() for name in entry["tensors"]]

    @property
    def bytes(self) -> int:
        return sum(entry["bytes"] for entry in self.files.values())

    @property
    def weights_fingerprint(self) -> str:
        return sha256_of_json(
            [entry["sha256"] for name, entry in self.files.items() if name.startswith("weights")]
        )

    def stored_tensors(self) -> dict[str, StoredTensor]:
        """The weights, to be read in pieces."""
        files = (self.folder / name for name in self.files if name.startswith("weights"))
        return {name: tensor for file in files for name, tensor in open_safetensors(file).items()}

    def tensor(self, name: str) -> "Tensor":
        """The file is opened anew each time, so that pages already read do not stay resident."""
        for file, entry in self.files.items():
            if name in entry["tensors"]:
                with safe_open(self.folder / file, "pt") as opened:
                    return opened.get_tensor(name)
        raise Damaged(f"{self.folder} has no tensor {name}; it was saved for another model.")


def lock_file(file: IO[bytes], shared: bool) -> bool:
    """Until it is closed. False if it is wanted alone and a reader has it.

    Windows needs no lock: it cannot rename a folder in which a file is open.
    """
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # Some network drives have no locks.
            return not isinstance(error, BlockingIOError)
    return True


def write_checkpoint(
    folder: Path,
    step: int,
    tensors: Iterable[tuple[str, "Tensor"]],
    meta: Mapping[str, Any],
    record: dict[str, Any] | None = None,
) -> Checkpoint:
    """Write aside, sync, then rename. `tensors` are taken one at a time and must be on the CPU."""
    from safetensors.torch import save_file

    files: dict[str, dict[str, Any]] = {}
    with written_aside(folder, folder=True) as partial, ThreadPoolExecutor(2) as pool:
        checksums = {}
        for kind, held in _in_files(tensors):
            name = f"{kind}-{sum(other.startswith(kind) for other in files):05}.safetensors"
            try:
                save_file(held, partial / name)
            except SafetensorError as error:
                raise OSError(str(error).removeprefix("Error while serializing: ")) from error
            files[name] = {"bytes": (partial / name).stat().st_size, "tensors": list(held)}
            checksums[name] = pool.submit(sha256_of, partial / name)
            held.clear()
        for name, checksum in checksums.items():
            files[name]["sha256"] = checksum.result()
        content = to_plain(
            {"step": step, "meta": meta, "files": files} | ({"record": record} if record else {})
        )
        write_versioned(
            partial / MANIFEST,
            "checkpoint",
            VERSION,
            content | {"checksum": sha256_of_json(content)},
            sealed=False,
        )
    return Checkpoint(folder, step, content["meta"], files, record)


def _in_files(tensors: Iterable[tuple[str, "Tensor"]]) -> Iterator[tuple[str, dict[str, "Tensor"]]]:
    held: dict[str, Tensor] = {}
    held_kind, size = "", 0
    for name, tensor in tensors:
        kind = "state" if name.startswith(STATE) else "weights"
        if held and (kind != held_kind or size + tensor.nbytes > FILE_BYTES):
            yield held_kind, held
            held, size = {}, 0
        held[name], held_kind, size = tensor.contiguous(), kind, size + tensor.nbytes
    if held:
        yield held_kind, held
