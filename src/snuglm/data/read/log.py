"""Keeps count of what reading took in and left out."""

from collections import Counter
from dataclasses import dataclass, field

from snuglm.core.events import Notice, Reporter, silent

MOST_LISTED = 1000
MOST_NOTICES = 5


@dataclass(frozen=True)
class Skipped:
    path: str
    reason: str


@dataclass
class ReadLog:
    report: Reporter = silent
    files: int = 0
    document_files: int = 0  # Those in a document format, whether they were read as such or not.
    skipped: list[Skipped] = field(default_factory=list)
    reasons: Counter[str] = field(default_factory=Counter)
    notices: Counter[str] = field(default_factory=Counter)
    unreported: Counter[str] = field(default_factory=Counter)
    stored_bytes: int = 0  # The size of all files found, as stored,
    passed_bytes: int = 0  # and how far through them reading is.

    def skip(self, path: str, reason: str, warn: bool = False) -> None:
        if warn:
            self.notice("were skipped", f"Skipped {path}: {reason}.", warning=True)
        self.reasons[reason] += 1
        if len(self.skipped) < MOST_LISTED or self.reasons[reason] == 1:
            self.skipped.append(Skipped(path, reason))

    def skip_more(self, reason: str) -> None:
        """Count a further part of a file whose first is listed."""
        self.reasons[reason] += 1

    def notice(self, topic: str, text: str, warning: bool = False, most: int = MOST_NOTICES) -> None:
        """Report the first few on a topic, so that a large folder does not bury everything else."""
        self.notices[topic] += 1
        if self.notices[topic] <= most:
            self.report(Notice(text, warning))
        else:
            self.unreported[topic] += 1

    def finish(self, list_skipped: bool = False) -> None:
        for topic, count in self.unreported.items():
            self.report(Notice(f"More files that {topic}: {count:,}."))
        for line in self.summary() if list_skipped else ():
            self.report(Notice(f"Skipped {line}."))

    def summary(self) -> list[str]:
        """A line for each reason to skip, with the first path that it applied to."""
        first = {item.reason: item.path for item in reversed(self.skipped)}
        return [
            f"{first[reason]}{f' and {count - 1:,} more' if count > 1 else ''}: {reason}"
            for reason, count in self.reasons.most_common()
        ]
