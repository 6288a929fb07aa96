"""The account of what became of every row."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from snuglm.config.command_line import as_flags
from snuglm.core.errors import UserError
from snuglm.core.events import Notice
from snuglm.data.chat.conversations import BadRow, UnknownShape, Unlearnable

Outcome = Literal["dropped", "cut", "left out", "changed", "used"]
HEADINGS: dict[Outcome, str] = {
    "dropped": "Dropped",
    "cut": "Truncated",
    "left out": "Left out",
    "changed": "Changed",
    "used": "Found",
}
# Keys can be data, such as ids, and would then give a reason for every row.
MOST_REASONS = 100
INCOMPLETE = "no prompt or no reply"
OWN_SHAPE = "none of the named columns, so the row is read by its own shape"
UNUSED_COLUMN = "the column "
LABELLED_BAD = "labelled as a bad example"
UNWRITABLE_CALL = "a tool call, which the model's chat template cannot write"


class Note(NamedTuple):
    """One thing that happened to a row."""

    outcome: Outcome
    reason: str
    detail: str = ""


@dataclass
class Reason:
    outcome: Outcome
    reason: str
    rows: int
    first: str  # The file and line.
    detail: str  # About the first.

    def __str__(self) -> str:
        rows = "1 row, at" if self.rows == 1 else f"{self.rows:,} rows, first"
        return f"{HEADINGS[self.outcome]}: {self.reason} ({rows} {self.first}). {self.detail}".rstrip()


@dataclass(frozen=True)
class Summary:
    """Every row read is trained or dropped. Those cut, and those held out later, are among the trained."""

    read: int
    trained: int
    cut: int
    dropped: int
    reasons: list[Reason]

    def notices(self) -> list[Notice]:
        return [Notice(str(reason), warning=reason.outcome != "used") for reason in self.reasons]


@dataclass(frozen=True)
class Refusal:
    """Why some files should not be trained on, and the flags that would read them if their shape is why."""

    message: str
    flags: dict[str, str] = field(default_factory=dict)

    def error(self) -> UserError:
        return UnknownColumns(self) if self.flags else UserError(self.message)


class UnknownColumns(UserError):
    """A caller that knows the whole command can offer it, with `flags` in place of those for columns."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(f"{refusal.message}\n`snug sft` reads them with {as_flags(refusal.flags)}")
        self.cause, self.flags = refusal.message, refusal.flags


class Tally:
    """Counts rows as they pass, in memory that does not grow with them."""

    def __init__(self) -> None:
        self._reasons: dict[tuple[str, str], Reason] = {}
        self._read: Counter[str] = Counter()
        self._bad: dict[str, dict[str, Reason]] = {}
        self._flags: dict[tuple[str, str], dict[str, str]] = {}

    def keep(self, file: str, place: str, notes: Iterable[Note]) -> None:
        self._read[file] += 1
        for note in {note[:2]: note for note in notes}.values():
            if note[:2] not in self._reasons and len(self._reasons) >= MOST_REASONS and note[0] == "left out":
                note = Note("left out", "yet other columns and keys", f"One is {note.reason}.")
            self._count(place, note)

    def drop(self, file: str, place: str, reason: str, detail: str = "") -> None:
        """A sound row that is not for this run."""
        self._read[file] += 1
        self._count(place, Note("dropped", reason, detail))

    def drop_bad(self, file: str, place: str, fault: BadRow) -> None:
        self.drop(file, place, fault.reason, fault.detail)
        if isinstance(fault, Unlearnable):
            return
        first = Reason("dropped", fault.reason, 0, place, fault.detail)
        self._bad.setdefault(file, {}).setdefault(fault.reason, first).rows += 1
        if isinstance(fault, UnknownShape):
            self._flags.setdefault((file, fault.reason), fault.flags)

    def _count(self, place: str, note: Note) -> None:
        if note[:2] not in self._reasons:
            self._reasons[note[:2]] = Reason(note.outcome, note.reason, 0, place, note.detail)
        self._reasons[note[:2]].rows += 1

    def summary(self) -> Summary:
        reasons = sorted(self._reasons.values(), key=lambda each: list(HEADINGS).index(each.outcome))
        dropped, cut = (sum(each.rows for each in reasons if each.outcome == o) for o in ("dropped", "cut"))
        return Summary(self._read.total(), self._read.total() - dropped, cut, dropped, reasons)

    def refusal(self) -> Refusal | None:
        """Of the first file in which more than half of the rows are bad, or of names that match nothing."""
        for file, faults in self._bad.items():
            bad, read = sum(fault.rows for fault in faults.values()), self._read[file]
            if 2 * bad <= read:
                continue
            ranked = sorted(faults.values(), key=lambda fault: -fault.rows)
            lines = [f"{bad:,} of the {read:,} rows of {file} cannot be used.", *map(str, ranked)]
            if bad < self._read.total():
                lines.append("Mend them, or train on the other rows with `snug sft --skip-bad-rows`.")
            return Refusal("\n".join(lines), self._flags.get((file, ranked[0].reason), {}))
        lacking = self._reasons.get(("used", OWN_SHAPE))
        if lacking and lacking.rows == self.summary().trained:
            cause = f"No row has the columns that were named. See {lacking.first}: {lacking.detail}"
            return Refusal(
                f"{cause} Correct the names, or drop the flags: the rows can be read without them."
            )
        return None
