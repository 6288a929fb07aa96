"""The report, mostly as a real browser shows it."""

import json
import math
import os

import pytest
from support import snug

from snuglm.config.execution import Execution
from snuglm.config.recipe import Recipe
from snuglm.config.shape import Shape
from snuglm.perf.page.chart import ticks
from snuglm.store.record import RunRecord
from snuglm.store.run import RunFolder

HOSTILE = "</pre><script>document.title='run'</script><img src=x> &amp; {0} 日本語"


def make_run(folder, steps=40, batch_size=8, stage="pretrain", text="to be", changes=None):
    run, spec = RunFolder(folder), Shape(preset="tiny").resolve(512)
    recipe, reasons = Recipe(batch_size, 128, steps), {"micro_batch": f"4: because {text}"}
    run.write_record(
        RunRecord(
            "id", stage, spec, recipe, "data", None, steps, None, False, Execution(4), text, reasons=reasons
        )
    )
    run.write_samples([{"prompt": text, "text": f"\n  {text}"}])
    with run.metrics.open("w") as file:
        for step in range(1, steps + 1):
            row = {"step": step, "loss": 2 + 4 / step, "lr": 0.004, "tokens": step * batch_size * 128}
            row |= {"tokens_per_second": 5000, "elapsed_seconds": step / 5, "peak_bytes": 2**28}
            row |= {"val_loss": 3 + 4 / step} if step % (steps // 4 or 1) == 0 else {}
            print(json.dumps(row | (changes or {}).get(step, {})), file=file)
    return folder


def lines(page, title, style="line"):
    """The visible curves of a chart, as lists of (x, y) on the screen."""
    return page.locator(f"figure:visible:has-text('{title}') .{style} polyline").evaluate_all(
        "all => all.map(line => [...line.points].map(point => [point.x, point.y]))"
    )


def test_one_run_shows_its_curves_settings_and_samples(opened, tmp_path):
    page = opened(make_run(tmp_path / "first"))
    captions = " ".join(page.locator("figcaption:visible").all_inner_texts())
    assert all(
        name in captions for name in ("Training loss", "Validation", "Learning rate", "Speed", "Memory")
    )
    (loss,) = lines(page, "Training loss")
    labels = page.locator("figure:visible").first.locator("text.y")
    height_of = dict(labels.evaluate_all("all => all.map(t => [t.textContent, +t.getAttribute('y')])"))
    assert (len(loss), loss[0][1], loss[1][1]) == (40, *(pytest.approx(height_of[n]) for n in "64"))
    assert page.locator("figure:visible circle").count() == 4
    assert "micro-batch 4 because to be" in " ".join(page.locator("#settings").inner_text().split())
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_runs_overlay_by_tokens_when_their_batches_differ(opened, tmp_path):
    page = opened(make_run(tmp_path / "a/run", 40, 8), make_run(tmp_path / "b/run", 20, 16))
    assert page.locator("h1").inner_text() == "a/run, b/run"
    first, second = lines(page, "Training loss")
    assert first[-1][0] == second[-1][0]
    page.get_by_label("steps", exact=True).check()
    first, second = lines(page, "Training loss")
    assert first[19][0] == second[-1][0]
    strokes = page.locator(".line polyline").evaluate_all("all => all.map(l => getComputedStyle(l).stroke)")
    assert len(set(strokes)) == 2
    assert page.locator(".differs th").all_inner_texts() == ["batch-size", "steps", "accumulation"]


def test_users_text_stays_text(opened, tmp_path):
    name = "a&amp;b" if os.name == "nt" else '<i>"a&amp;b'
    run = make_run(tmp_path / name, text=HOSTILE)
    make_run(run / "chat", stage="chat", text="half \ud83d a pair")
    page = opened(run)
    assert page.locator("script, img, i").count() == 0
    assert page.locator("pre").first.text_content() == f"{HOSTILE}\n  {HOSTILE}"
    assert page.locator("h1").inner_text() == f"{name}, {name}/chat"
    assert page.locator("#settings").text_content().count(HOSTILE) == 2
    assert set(page.locator("g > title").all_text_contents()) == {name, f"{name}/chat"}


def test_a_long_run_stays_small_and_keeps_its_spike(opened, tmp_path):
    changes = {7777: {"loss": 50}, 9: {"loss": None}, 10: {"loss": math.inf, "skipped": True}}
    run = make_run(tmp_path / "long", 20_000, changes=changes)
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 20001, "lo')
    page = opened(run)
    assert (tmp_path / "page.html").stat().st_size < 150_000
    assert page.locator("figure:visible").first.locator("text.y").last.text_content() == "50"
    assert "20,000 (1 skipped)" in page.locator("#summary").inner_text()


def test_runs_of_one_step_and_of_none(opened, tmp_path):
    page = opened(make_run(tmp_path / "one", 1), make_run(tmp_path / "none", 0))
    assert page.locator("figure:visible").first.locator(".line circle").is_visible()


@pytest.mark.parametrize(("low", "high"), [(0, 0), (3, 3), (0, 4e-5), (2.31, 2.32), (0, 7e12), (-1, 1e30)])
def test_ticks_cover_the_values(low, high):
    found = ticks(low, high)
    assert found[0] <= low <= high <= found[-1] * (1 + 1e-12)
    assert 3 <= len(found) <= 9


def test_only_a_report_is_replaced_unasked(tmp_path):
    run = make_run(tmp_path / "run")
    assert [snug("report", run).code for _ in range(2)] == [0, 0]
    (run / "report.html").write_text("<html>mine</html>")
    refused = snug("report", run)
    assert (refused.code, (run / "report.html").read_text()) == (2, "<html>mine</html>")
    assert snug("report", run, "--overwrite").code == 0
    assert "Training loss" in (run / "report.html").read_text(encoding="utf-8")


def test_wrong_places_are_explained(tmp_path):
    run = make_run(tmp_path / "run")
    assert f"Name one or more of: {run}" in snug("report", tmp_path).err
    assert "does not exist" in snug("report", tmp_path / "absent").err
    assert "is not a file" in snug("report", run, "--out", tmp_path).err
    assert list(tmp_path.iterdir()) == [run]
