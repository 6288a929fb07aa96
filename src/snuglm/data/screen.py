"""Decides which files of a folder or an archive are left out, and why."""

import dataclasses
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from pathspec import GitIgnoreSpec

from snuglm.config.errors import UserError
from snuglm.config.reading import Reading

OWN_OUTPUT = "snuglm's own output"
SECRET = "holds secrets, which a model would repeat"
_RECORDS = ("run.json", "manifest.json", "snug.json")
# The files whose content, or its first CONTROL_BYTES, a screen asks for.
CONTROL_FILES = frozenset({".gitignore", *_RECORDS})
CONTROL_BYTES = 2**20
_OWN_FORMAT = re.compile(rb'"format"\s*:\s*"snuglm-')

_FOLDERS = (
    dict.fromkeys((".git", ".hg", ".svn", ".bzr", "_darcs", ".jj"), "version control")
    | dict.fromkeys((".venv", ".tox", ".nox"), "a virtual environment")
    | dict.fromkeys(("node_modules", "site-packages"), "installed packages")
    | dict.fromkeys(("__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".cache"), "a cache")
    | dict.fromkeys((".ipynb_checkpoints", "__macosx"), "a cache")
    | dict.fromkeys((".ssh", ".gnupg", ".aws", ".kube"), SECRET)
)
_FILES = {
    SECRET: r"\.env(rc|[.-](?!example$|sample$|template$).*)?|.*\.(env|p12|pfx|ppk|jks|kdbx|tfstate)"
    r"|id_(rsa|dsa|ecdsa|ed25519)|[._]netrc|\.(pgpass|npmrc|pypirc|htpasswd|git-credentials)"
    r"|(\.?credentials|\.?secrets?|client_secrets?.*)\.(json|ya?ml|toml|ini)|kaggle\.json",
    "version control": r"\.git(ignore|attributes|modules|keep)?",
    "left by the system or an editor": r"\._.*|\.ds_store|thumbs\.db|desktop\.ini|~\$.*|\.~lock\..*",
    "describes a dataset": r"dataset[-_](infos?|dict|metadata)\.json",
    "binary": r".*\.(bin|so|o|a|dll|exe|pyc|class|jar|whl|np[yz]|pt|pth|pkl|ckpt|safetensors|gguf|onnx"
    r"|png|jpe?g|gif|webp|ico|mp[34]|wav|ttf|woff2?)",
}
_FILE_PATTERNS = {reason: re.compile(pattern, re.DOTALL) for reason, pattern in _FILES.items()}
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z0-9 ]*PRIVATE KEY( BLOCK)?-----(\s|\\[rn])+[\w+/]{4}")


def has_secret_name(name: str) -> bool:
    return bool(_FILE_PATTERNS[SECRET].fullmatch(name.lower()))


def is_private_key(head: str) -> bool:
    """A small file with a key in it, or one that starts with a key. A corpus that quotes one is neither."""
    match = _PRIVATE_KEY.search(head) if "PRIVATE KEY" in head else None
    return match is not None and (len(head) < 2**15 or match.start() == 0)


@dataclass(frozen=True)
class Screen:
    """The rules in force in one folder. Paths are relative to the source, and a folder's ends in `/`."""

    exclude: GitIgnoreSpec
    exclude_as_typed: GitIgnoreSpec
    gitignore: bool
    # For each .gitignore, outermost first: what to cut from a path, what to put before it, and the rules.
    ignores: tuple[tuple[int, str, GitIgnoreSpec], ...] = ()

    @classmethod
    def of(cls, reading: Reading) -> "Screen":
        patterns = [pattern.removeprefix("./") for pattern in reading.exclude]
        # A path may also be given from the current folder. A bare `tests` must not match ~/tests/corpus.
        typed = [pattern for pattern in patterns if re.match(r"!|[^*]*/.", pattern)]
        try:
            return cls(GitIgnoreSpec.from_lines(patterns), GitIgnoreSpec.from_lines(typed), reading.gitignore)
        except (ValueError, re.error) as error:
            raise UserError(f"--exclude has a bad pattern ({error}). Write it as in .gitignore.") from error

    def with_ignore_file(self, content: bytes, folder: str, above: str = "") -> "Screen":
        """Add a .gitignore that lies in `folder`, or that lies above the source and knows it as `above`."""
        if not self.gitignore:
            return self
        wide = content[:2] in (b"\xff\xfe", b"\xfe\xff")  # PowerShell's `>` writes UTF-16.
        lines = content.decode("utf-16" if wide else "utf-8-sig", "replace").splitlines()
        rules = GitIgnoreSpec.from_lines(list(_valid(lines)))
        return dataclasses.replace(self, ignores=(*self.ignores, (len(folder), above, rules)))

    def enter(self, folder: str, names: Collection[str], read: Callable[[str], bytes]) -> "Screen | str":
        """The rules within a folder, or the reason to skip it that its content gives."""
        if any(name in names and _OWN_FORMAT.search(read(name)) for name in _RECORDS):
            return OWN_OUTPUT
        if folder and ("pyvenv.cfg" in names or "conda-meta" in names):
            return "a virtual environment"
        return self.with_ignore_file(read(".gitignore"), folder) if ".gitignore" in names else self

    def reason(self, path: str, shown: str = "") -> str | None:
        """Why to skip a path, if at all. `shown` is the path as the user would type it."""
        name = path.rstrip("/").rpartition("/")[2].lower()
        if self.exclude and (self.exclude.match_file(path) or self.exclude_as_typed.match_file(shown)):
            return "matches --exclude"
        if path.endswith("/"):
            built_in = _FOLDERS.get(name)
        else:
            built_in = next((why for why, pattern in _FILE_PATTERNS.items() if pattern.fullmatch(name)), None)
        return built_in or ("in .gitignore (--no-gitignore reads it)" if self.ignored(path) else None)

    def ignored(self, path: str) -> bool:
        for cut, above, rules in reversed(self.ignores):
            verdict = rules.check_file(above + path[cut:]).include
            if verdict is not None:
                return verdict
        return False


def _valid(lines: Iterable[str]) -> Iterable[str]:
    """Git passes over a pattern that it cannot parse."""
    for line in lines:
        try:
            GitIgnoreSpec.from_lines([line])
        except (ValueError, re.error):
            continue
        yield line
