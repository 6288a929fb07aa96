import pytest

from snuglm.core.errors import UserError
from snuglm.evals.metrics import Reference, metrics_named, suitable_metric


def score(name, reply, expected, row=None):
    (metric,) = metrics_named([name])
    return metric.score(reply, Reference(expected, row or {}, "rows.csv, line 7"))


@pytest.mark.parametrize(
    ("name", "reply", "expected", "value"),
    [
        ("exact", " billing\n", "billing", 1),
        ("exact", "Billing", "billing", 0),
        ("exact", "<think>hm</think>\nbilling", "billing", 1),
        ("contains", "It is for billing.", "billing ", 1),
        ("contains", "bill", "billing", 0),
        ("number", "3 and 4 make $1,200.50.", "#### 1200.5", 1),
        ("number", "7, not 8", "7", 0),
        ("number", "It is -3", "3", 0),
        ("number", "It is \u22123", "-3", 1),
        ("number", "pages 2-3", "3", 1),
        ("number", "about .5", "0.5", 1),
        ("number", "none", "none", 0),
        ("json", '{"b": [1.0], "a": "x"}', '{"a":"x","b":[1]}', 1),
        ("json", '{"a": true}', '{"a": 1}', 0),
        ("json", "[1, 2]", "[2, 1]", 0),
        ("json", "{a", "{a", 0),
        ("json", "[" * 100_000, "[]", 0),
        ("overlap", "The cat sat", "the cat sat", 1),
        ("overlap", "sat cat the", "the cat sat", 0.6),
    ],
    ids=lambda value: str(value)[:12],
)
def test_built_in_metrics(name, reply, expected, value):
    assert score(name, reply, expected) == pytest.approx(value)


@pytest.mark.parametrize(
    ("reply", "name"),
    [
        ('{{"n": {}}}', "json"),
        ("{}.5", "number"),
        ("2001-02-{}", "exact"),
        ("She has three boxes, and each holds as many as the one before it.\n#### {}", "number"),
        ("Three boxes of it, and as many again as there were on the shelf. The answer is {}.", "number"),
        ("SELECT name, city FROM customers WHERE code = 'K{}' ORDER BY name LIMIT 10", "overlap"),
        ("SELECT name, city, country FROM customers WHERE active AND id = {}", "overlap"),
        ("Le train {} part de la gare ce soir.", "overlap"),
        ("Thank you for writing to us about order {}. We are sorry, and will look into it.", "overlap"),
    ],
)
def test_the_metric_suits_the_replies(reply, name):
    assert suitable_metric([reply.format(number) for number in range(30)]).name == name


def test_a_users_function_gets_the_reply_and_the_row(tmp_path):
    (tmp_path / "my.py").write_text("def near(reply, row):\n    return len(reply) / row['size']\n")
    assert score(f"{tmp_path}/my.py:near", "abc", "", {"size": 6}) == 0.5


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("def f(reply, row): return row['size']", "KeyError: 'size', for rows.csv, line 7"),
        ("def f(reply, row): return float('nan')", "gave nan for rows.csv, line 7"),
        ("def f(reply, row): pass", "gave None"),
        ("def g(reply, row): pass", "has no function f"),
        ("def f(", "SyntaxError"),
    ],
)
def test_a_users_function_that_fails_is_named_with_the_row(tmp_path, source, said):
    (tmp_path / "my.py").write_text(source)
    with pytest.raises(UserError, match=r"my\.py") as raised:
        score(f"{tmp_path}/my.py:f", "a", "b")
    assert said in str(raised.value)
