"""Tells by a tree's names whether it is a program, and which files came with a page or a chat export."""

import dataclasses
import re
from collections.abc import Iterator, Sequence

from snuglm.data.read.files import CODE_SUFFIXES, SourceFile, suffix_of

PAGE_ASSET = "saved with a web page, to draw it"
EXPORT_DETAILS = "came with a chat export and holds no messages (name it to read it)"
# Browsers name the folder after the page, in their own language.
_ASSET_FOLDER = re.compile(r"(.*?)[_.-](?:files?|dateien|fichiers|archivos|arquivos|bestanden|pliki|filer)/")
# A file that marks an export, with the export's folder as the group; and what else lies in that folder.
_EXPORTS = [
    (
        re.compile(r"(.*/)conversations(?:-\d+)?\.json"),
        re.compile(
            r"chat\.html|(users?|user_settings|projects|projects/.*|memories|message_feedback|model_comparisons"
            r"|shared_conversations|export_manifest|sora|shopping)\.json"
        ),
    ),
    (
        re.compile(r"(.*/)[^/]+/\d{4}-\d\d-\d\d\.json"),
        re.compile(
            r"(users|org_users|channels|groups|dms|mpims|integration_logs|canvases|lists|file_conversations"
            r"|huddle_transcripts)\.json"
        ),
    ),
    (re.compile(r"(.*/)messages/c?\d+/messages\.(?:json|csv)"), re.compile(r"readme\.txt|[^/]+/.*\.json")),
    (
        re.compile(r"(.*?/)(?:your_\w+/)?messages/inbox/[^/]+/message_1\.json"),
        re.compile(r"[^/]+/(.*\.json|(.*/)?no-data\.txt)"),
    ),
    (re.compile(r"(.*/)(?:messages|export_results)\.html"), re.compile(r"css/style\.css|js/script\.js")),
]
# Manuals and notes have styles, notebooks and a generator's scripts too.
_NOT_A_PROGRAM = re.compile(r".*\.(css|ipynb)|.*/(_static/.*|_sources/.*|searchindex\.js)")


def with_companions(files: Sequence[SourceFile], in_program: bool = False) -> list[SourceFile]:
    """The files of one tree, with `companion` and `in_program` filled in."""
    paths = ["/" + file.name.replace("\\", "/").lower() for file in files]
    reasons = list(_reasons(paths))
    in_program = in_program or any(
        not reason and suffix_of(path) in CODE_SUFFIXES and not _NOT_A_PROGRAM.fullmatch(path)
        for path, reason in zip(paths, reasons, strict=True)
    )
    return [
        dataclasses.replace(file, companion=reason, in_program=in_program) if reason or in_program else file
        for file, reason in zip(files, reasons, strict=True)
    ]


def _reasons(paths: list[str]) -> Iterator[str]:
    pages = {path.rpartition(".")[0] for path in paths if path.endswith((".html", ".htm"))}
    exports: dict[str, set[re.Pattern[str]]] = {}
    for path in paths:
        for marker, others in _EXPORTS if path.endswith((".json", ".csv", ".html")) else ():
            if match := marker.fullmatch(path):
                exports.setdefault(match[1], set()).add(others)
    for path in paths:
        ends = [slash.end() for slash in re.finditer("/", path)] if pages or exports else []
        folders = filter(None, (_ASSET_FOLDER.fullmatch(path, 0, end) for end in ends))
        if any(folder[1] in pages for folder in folders):
            yield PAGE_ASSET
        elif any(others.fullmatch(path, end) for end in ends for others in exports.get(path[:end], ())):
            yield EXPORT_DETAILS
        else:
            yield ""
