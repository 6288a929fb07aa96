import json
import shutil
from pathlib import Path

NOTEBOOK = Path(__file__).parents[1] / "examples/kaggle_colab.ipynb"


def test_the_notebook_is_rerun_on_blank_machines_until_done(prose_folder, tmp_path, monkeypatch, capsys):
    cells = [
        "".join(cell["source"]) for cell in json.loads(NOTEBOOK.read_text())["cells"] if "outputs" in cell
    ]
    settings, _install, *work = cells
    monkeypatch.chdir(tmp_path)
    for stop_after, expected in ((1e-6, "Run this notebook again"), (None, "The model is in")):
        shutil.rmtree("run", ignore_errors=True)
        names = {}
        exec(settings, names)
        names |= {"TEXT": prose_folder, "HUB": "drive", "MINUTES": 0.1, "STOP_AFTER": stop_after}
        # Steps stand in for the clock, so that the machine's speed does not decide when it pauses.
        exec("\n".join(work).replace("minutes=MINUTES", "steps=4"), names)
        shown = capsys.readouterr()
        assert expected in shown.out
    assert "Restoring step 1" in shown.err
