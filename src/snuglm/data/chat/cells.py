"""Values as exporting tools spell them: blanks, truth values, and lists or objects within a cell."""

import ast
import json
import re
import unicodedata
from typing import Any

from snuglm.data.read.readers import normalized

# What pandas makes of a missing value in a column of strings, whatever file it then writes.
PANDAS_BLANKS = frozenset({"nan", "<NA>", "NaT"})
# A table has no null, so databases, R and spreadsheets write these.
TABLE_BLANKS = PANDAS_BLANKS | {"NaN", "NULL", "null", "NA", "\\N", "#N/A"}
# These can be a real reply too, so they are blanks only where a value is optional.
ALL_BLANKS = TABLE_BLANKS | {"None", "N/A", "n/a", "<noinput>"}
_TRUTHS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0", "good", "desirable", "chosen"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0", "-1", "bad", "undesirable", "rejected"), False),
}
_PYTHON_TOKEN = re.compile(
    r"""u?'(?:[^'\\]|\\.)*'|u?"(?:[^"\\]|\\.)*"|,\s*dtype=[^)]*|[\w.+-]+|\S""", re.DOTALL
)
_LITERALS = {"nan": "None", "null": "None", "true": "True", "false": "False"}


def is_blank(value: Any, spellings: frozenset[str] = frozenset()) -> bool:
    if isinstance(value, str):
        text = value.strip()
        return not text or text in spellings
    return value is None or value != value or (isinstance(value, list | dict) and not value)


def as_word(value: Any) -> str:
    """A role or a verdict without the differences that people do not mean, as in `User:`."""
    return unicodedata.normalize("NFKC", str(value)).strip().rstrip(".:").lower()


def truth(value: Any) -> bool | None:
    """None for a value that says neither yes nor no."""
    return _TRUTHS.get(as_word(value)) if isinstance(value, str | int | float) else None


def parsed(value: Any) -> Any:
    """The list or object that a text spells, as JSON or as Python or numpy print it; or else the value."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{", "array(")):
        return value
    for parse in (json.loads, _python_literal):
        try:
            return normalized(parse(value.strip()))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return value


def _python_literal(text: str) -> Any:
    """numpy leaves out the commas between items, and wraps an inner list as `array([...], dtype=object)`."""
    tokens = ["("]
    for token in _PYTHON_TOKEN.findall(text):
        if token in ("array", "list") or (token[0] == "," and "dtype=" in token):
            continue
        if tokens[-1] not in "[{(,:" and token not in "]}),:":
            tokens.append(",")
        tokens.append(_LITERALS.get(token, token))
    return json.loads(json.dumps(ast.literal_eval("".join(tokens[1:]))))


def without_nulls(value: Any) -> Any:
    """Arrow gives every object of a column every key, with null for those it lacks."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
