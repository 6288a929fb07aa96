"""Decides which files of a folder or an archive are left out, and why."""

import dataclasses
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

from pathspec import GitIgnoreSpec

from snuglm.config.reading import Reading
from snuglm.core.errors import UserError
from snuglm.data.read.ignore_rules import IgnoreRules, upwards
from snuglm.data.read.log import ReadLog

OWN_OUTPUT = "snuglm's own output"
SECRET = "holds secrets, which a model would repeat"
_OWN_FILES = ("run.json", "manifest.json", "snug.json")
RULE_FILE_BYTES = 2**20
_NAME_THAT_NO_RULE_SPELLS = "\x02"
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
_CONTROL_CHARACTER = re.compile(r"[\x00-\x06\x0e-\x19\x1c-\x1f]")
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z0-9 ]*PRIVATE KEY( BLOCK)?-----(\s|\\[rn])+[\w+/]{4}")


def is_rule_file(path: str) -> bool:
    """Whether a filter asks for a file's content, of which RULE_FILE_BYTES are enough."""
    return path.rpartition("/")[2] in (".gitignore", *_OWN_FILES)


def has_secret_name(name: str) -> bool:
    return bool(_FILE_PATTERNS[SECRET].fullmatch(name.lower()))


def is_binary(head: str) -> bool:
    """Tables of numbers, such as time zones, can decode without an error. Text may hold a stray NUL."""
    start = head[:1024]
    return len(_CONTROL_CHARACTER.findall(start)) > len(start) / 20


def is_private_key(head: str) -> bool:
    """A small file with a key in it, or one that starts with a key. A corpus that quotes one is neither."""
    match = _PRIVATE_KEY.search(head) if "PRIVATE KEY" in head else None
    return match is not None and (len(head) < 2**15 or match.start() == 0)


@dataclass(frozen=True)
class FileFilter:
    """The rules in force in one folder. Paths are relative to the source, and a folder's ends in `/`."""

    exclude: IgnoreRules
    exclude_as_typed: IgnoreRules
    gitignore: bool
    # For each .gitignore, outermost first: what to cut from a path, what to put before it, and the rules.
    ignores: tuple[tuple[int, str, IgnoreRules], ...] = ()

    @classmethod
    def of(cls, reading: Reading) -> "FileFilter":
        patterns = [pattern.removeprefix("./") for pattern in reading.exclude]
        # A path may also be given from the current folder. A bare `tests` must not match ~/tests/corpus.
        typed = [pattern for pattern in patterns if re.match(r"!|(?!/\*)[^*]*/.", pattern)]
        try:
            GitIgnoreSpec.from_lines(patterns)  # As typed: `IgnoreRules` rewrites them, which hides faults.
        except (ValueError, re.error) as error:
            raise UserError(f"--exclude has a bad pattern ({error}). Write it as in .gitignore.") from error
        return cls(IgnoreRules(patterns), IgnoreRules(typed), reading.gitignore)

    def with_ignore_file(self, content: bytes, folder: str, above: str = "") -> "FileFilter":
        """Add a .gitignore that lies in `folder`, or that lies above the source and knows it as `above`."""
        if not self.gitignore:
            return self
        wide = content[:2] in (b"\xff\xfe", b"\xfe\xff")  # PowerShell's `>` writes UTF-16.
        lines = content.decode("utf-16" if wide else "utf-8-sig", "replace").splitlines()
        rules = IgnoreRules(_valid(lines))
        return dataclasses.replace(self, ignores=(*self.ignores, (len(folder), above, rules)))

    def enter(self, folder: str, names: Collection[str], read: Callable[[str], bytes]) -> "FileFilter | str":
        """The rules within a folder, or the reason to skip it that its content gives."""
        if any(name in names and _OWN_FORMAT.search(read(name)) for name in _OWN_FILES):
            return OWN_OUTPUT
        if folder and ("pyvenv.cfg" in names or "conda-meta" in names):
            return "a virtual environment"
        return self.with_ignore_file(read(".gitignore"), folder) if ".gitignore" in names else self

    def skip_reason(self, path: str, shown: str = "") -> str | None:
        """Why to skip a path, if at all. `shown` is the path as the user would type it."""
        name = path.rstrip("/").rpartition("/")[2].lower()
        if self.exclude.verdict(path) or (shown and self._excluded_as_typed(path, shown)):
            return "matches --exclude"
        if path.endswith("/"):
            built_in = _FOLDERS.get(name)
        else:
            built_in = next((why for why, pattern in _FILE_PATTERNS.items() if pattern.fullmatch(name)), None)
        return built_in or ("in .gitignore (--no-gitignore reads it)" if self._in_gitignore(path) else None)

    def ignores_everything(self) -> bool:
        """Whether a rule such as `data/` or `data/*` covers the source itself. The nearest one decides."""
        outer = [(rules, upwards(above + _NAME_THAT_NO_RULE_SPELLS)) for _, above, rules in self.ignores]
        levels = range(max((len(paths) for _, paths in outer), default=0))
        return _first(
            rules.verdict(paths[up]) for up in levels for rules, paths in outer[::-1] if up < len(paths)
        )

    def _excluded_as_typed(self, path: str, shown: str) -> bool:
        """The source and the folders above it are asked about along with its own entries."""
        is_deeper = "/" in path.rstrip("/")
        return any(map(self.exclude_as_typed.verdict, [shown] if is_deeper else upwards(shown)))

    def _in_gitignore(self, path: str) -> bool:
        return _first(rules.verdict(above + path[cut:]) for cut, above, rules in reversed(self.ignores))


def _first(verdicts: Iterable[bool | None]) -> bool:
    return next((verdict for verdict in verdicts if verdict is not None), False)


def filter_listing(
    paths: Iterable[str], rule_files: Mapping[str, bytes], name: str, file_filter: FileFilter, log: ReadLog
) -> list[str]:
    """The paths to read from a flat listing, as of an archive. `rule_files` holds those files' content."""
    tree: dict[str, dict[str, None]] = {"": {}}
    for path in paths:
        folder = ""
        for part in path.split("/")[:-1]:
            tree.setdefault(folder, {})[part + "/"] = None
            folder += part + "/"
        tree.setdefault(folder, {})[path[len(folder) :]] = None

    kept: list[str] = []
    pending = [("", file_filter)]
    while pending:
        path, rules = pending.pop()
        verdict: FileFilter | str | None = rules.skip_reason(path) if path else None
        if verdict is None and path in tree:
            names = {child.rstrip("/") for child in tree[path]}
            verdict = rules.enter(path, names, lambda child: rule_files.get(path + child, b""))  # noqa: B023
        if isinstance(verdict, str):
            log.skip(f"{name}/{path}".rstrip("/"), verdict)
        elif verdict is None:
            kept.append(path)
        else:
            children = sorted(tree[path], key=lambda child: child.rstrip("/"), reverse=True)
            pending += [(path + child, verdict) for child in children if child]
    return kept


def _valid(lines: Iterable[str]) -> Iterable[str]:
    """Git passes over a pattern that it cannot parse."""
    for line in lines:
        try:
            GitIgnoreSpec.from_lines([line])
        except (ValueError, re.error):
            continue
        yield line
