"""The three parts of `tune`'s data: rows to train on, to choose the checkpoint, and to judge the result."""

import hashlib
from base64 import b64decode, b64encode
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from snuglm.core.errors import UserError
from snuglm.core.events import Notice
from snuglm.core.files import read_versioned, write_versioned
from snuglm.data.batches import Example
from snuglm.data.chat.batches import ChatData
from snuglm.data.chat.example_file import ExampleFile, Selection
from snuglm.data.chat.near_duplicates import duplicate_groups
from snuglm.data.tokenizer.tokenizer import Tokenizer

# With fewer distinct rows, each is worth more as a lesson: no test could tell anything from the rest.
FEWEST_TO_SPLIT = 30
# Fewer rows than this would choose a checkpoint by chance.
FEWEST_TO_CHOOSE = 10
MOST_JUDGED, ENOUGH_DISTINCT = 200, 24
SPLIT, PARTS = "split.json", ("trained", "choosing", "judged")


@dataclass(frozen=True)
class Sides:
    """The rows of each part, by a hash of their prompts, which is the same for every method."""

    trained: np.ndarray
    choosing: np.ndarray
    judged: np.ndarray
    # For another kind of lesson, prompts that were trained on may be held out if the others are too few.
    may_judge_trained: bool = False


def write_sides(path: Path, sides: Sides) -> None:
    write_versioned(
        path, "split", 1, {name: b64encode(getattr(sides, name).tobytes()).decode() for name in PARTS}
    )


def read_sides(path: Path) -> Sides:
    stored = read_versioned(path, "split", 1)
    trained, choosing, judged = (np.frombuffer(b64decode(stored[name]), "S8") for name in PARTS)
    return Sides(trained, choosing, judged)


@dataclass(frozen=True)
class SplitData(ChatData):
    judged: dict[int, int]  # The rows of the verdict by their numbers in their files, each with its group.
    judged_are_trained: bool  # Whether there were too few to hold any out.
    val_is_held_out: bool
    sides: Sides


def asked_in(example: Example, tokenizer: Tokenizer) -> str:
    """All before the last reply; of plain text, all of it."""
    assert example.trained is not None
    start = int(np.flatnonzero(~example.trained)[-1]) + 1
    return tokenizer.decode(example.tokens[: start if start > 1 else None].tolist())


def _reply_in(example: Example) -> bytes | None:
    assert example.trained is not None
    if not example.targets:  # What is a good reply may well depend on the prompt's numbers.
        return example.tokens.tobytes()
    return None if example.trained[1:].all() else example.tokens[example.trained].tobytes()


def split_data(
    data: ChatData, given_val: bool, tokenizer: Tokenizer, chooses: bool = True, earlier: Sides | None = None
) -> SplitData:
    """By content, and with near-duplicates always on one side. Rows of --val are the ones judged.

    Rows that an `earlier` run had stay on their sides, and only new ones fill up the parts that are held out.
    """
    files = [data.train.file, data.val.file] if given_val else [data.train.file]
    # A conversation may be several examples. Its last one has the most of it.
    lasts = [np.flatnonzero(np.append(file.index["part"][1:] == 0, True)) for file in files]
    own = len(lasts[0])

    def example(at: int) -> Example:
        return files[0].example(lasts[0][at]) if at < own else files[1].example(lasts[1][at - own])

    keys = np.zeros(sum(map(len, lasts)), "S8")

    def asked(at: int) -> str:
        text = asked_in(example(at), tokenizer)
        keys[at] = hashlib.sha256(text.encode()).digest()[:8]
        return text

    groups = duplicate_groups(len(keys), asked, lambda at: _reply_in(example(at)))
    digests = np.concatenate([file.index["digest"][last] for file, last in zip(files, lasts, strict=True)])
    by_content = np.argsort(digests, kind="stable")
    order, firsts = np.unique(groups[by_content], return_index=True)
    # Hashed again, or a large group would come early, having more chances of a low digest.
    order = order[np.argsort([hashlib.sha256(each).hexdigest() for each in digests[by_content[firsts]]])]
    sizes = np.bincount(groups)
    was = earlier or Sides(keys[:0], keys[:0], keys[:0])
    seen = np.isin(order, groups[np.isin(keys, was.trained)])
    was_choosing, was_judged = (
        order[np.isin(order, groups[np.isin(keys, each)]) & ~seen] for each in (was.choosing, was.judged)
    )
    new = order[~seen & ~np.isin(order, [*was_choosing, *was_judged])]
    if was.may_judge_trained:
        new = np.concatenate((new, order[seen]))

    def filled(kept: np.ndarray, free: np.ndarray, rows: float, fewest: int = 0) -> np.ndarray:
        """At most a third of the new rows are taken, where there are earlier ones."""
        more = _first_groups(free, sizes, max(0, rows - sizes[kept].sum()), max(0, fewest - len(kept)))
        return np.concatenate(
            (kept, more[: len(free) // 3] if len(new) < len(order) and not was.may_judge_trained else more)
        )

    if given_val:
        judged = np.unique(groups[own:])
    elif len(order) >= FEWEST_TO_SPLIT:
        wanted = min(MOST_JUDGED, max(min(0.2 * own, 50), 0.1 * own))
        judged = filled(was_judged, new, wanted, min(ENOUGH_DISTINCT, len(order) // 4))
    else:
        judged = order[:0]
    rest = order[~np.isin(order, judged)]
    if not len(rest):
        raise UserError(
            "Every row is also in --val, or nearly so, and --val is never trained on. Give another."
        )
    free, was_choosing = new[~np.isin(new, judged)], was_choosing[~np.isin(was_choosing, judged)]
    choosing = filled(was_choosing, free, min(100, max(min(0.1 * own, 24), 0.03 * own)))
    if not chooses:
        choosing = choosing[:0]
    elif len(choosing) < FEWEST_TO_CHOOSE:
        smallest = np.concatenate((was_choosing, free[np.argsort(sizes[free], kind="stable")]))
        choosing = smallest[: FEWEST_TO_CHOOSE if len(free) >= 7 * FEWEST_TO_CHOOSE else len(was_choosing)]

    def examples_of(chosen: np.ndarray) -> Selection:
        return _examples(files[0], np.isin(groups[:own], chosen))

    train, val = examples_of(rest[~np.isin(rest, choosing)]), examples_of(choosing)
    scored = np.arange(own, len(groups))
    if not given_val:
        scored = np.flatnonzero(np.isin(groups, judged))[: 5 * MOST_JUDGED] if len(judged) else np.sort(order)
    rows = np.concatenate([file.index["row"][last] for file, last in zip(files, lasts, strict=True)])
    parts = [train.column("digest"), val.column("digest"), digests[scored]]
    counts = [int(np.isin(groups[:own], each).sum()) for each in (judged, choosing)]
    notices = [*data.summary.notices(), *(data.val_summary.notices() if data.val_summary else [])]
    notices += _notices(own, len(order), counts, len(scored) if given_val else None)
    if known := int(np.isin(keys[:own], np.concatenate([getattr(was, name) for name in PARTS])).sum()):
        sides = "stay on their sides" + (" as far as can be" if was.may_judge_trained else "")
        notices.append(
            Notice(f"The {known:,} rows that the earlier run had {sides}; {own - known:,} are new.")
        )
    held = [np.isin(groups, each) for each in (choosing, judged)]
    trained = np.union1d(np.setdiff1d(was.trained, keys), keys[~(held[0] | held[1])])
    changed = replace(
        data,
        train=train,
        val=val or train[:FEWEST_TO_CHOOSE],
        fingerprint=hashlib.sha256(b"/".join(part.tobytes() for part in parts)).hexdigest(),
        notices=notices,
    )
    return SplitData(
        **vars(changed),
        judged=dict(zip(rows[scored].tolist(), groups[scored].tolist(), strict=True)),
        judged_are_trained=not len(judged),
        val_is_held_out=bool(val),
        sides=Sides(trained, keys[held[0]], keys[held[1]]),
    )


def _first_groups(order: np.ndarray, sizes: np.ndarray, rows: float, fewest: int = 0) -> np.ndarray:
    """Of about so many rows. A group that would be most of them by itself stays in training."""
    small = order[sizes[order] <= max(1, rows / 2)]
    return small[: max(fewest, int(np.sum(np.cumsum(sizes[small]) - sizes[small] < round(rows))))]


def _examples(file: ExampleFile, conversations: np.ndarray) -> Selection:
    return Selection(file, np.flatnonzero(conversations[np.cumsum(file.index["part"] == 0) - 1]))


def _notices(rows: int, groups: int, counts: Sequence[int], in_val: int | None) -> list[Notice]:
    judged, choosing = counts
    parts = [f"{rows - judged - choosing:,} to train on"]
    if choosing:
        parts.append(f"{choosing:,} to choose the checkpoint")
    if in_val or judged:
        parts.append(f"{in_val or judged:,} to judge the result")
    notices = [Notice(f"Rows: {', '.join(parts)}.")]
    if in_val and judged:
        notices.append(Notice(f"Left out of training, since --val has them or nearly: {judged:,} rows."))
    elif not in_val and not judged:
        text = f"With {groups:,} distinct rows, none is held out, so there will be no verdict. See --val."
        notices.append(Notice(text, warning=True))
    elif not in_val and groups < rows:
        notices.append(Notice(f"{rows - groups:,} rows repeat another, or nearly, and stay on its side."))
    return notices
