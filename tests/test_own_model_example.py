import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[1] / "examples" / "own_model.py"


@pytest.fixture
def example(tmp_path, monkeypatch, capsys):
    def run(folder, *flags):
        arguments = [
            "--device",
            "cpu",
            "--checkpoint",
            tmp_path / folder,
            "--hidden",
            32,
            "--lr",
            0.01,
            *flags,
        ]
        monkeypatch.setattr(sys, "argv", [EXAMPLE.name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        rows = re.findall(
            r"step +(\d+)  loss (\S+)  time +(\S+) ms  memory (\S+) MiB", capsys.readouterr().out
        )
        assert all(float(ms) > 0 and float(memory) > 1 for _, _, ms, memory in rows)
        return {int(step): float(loss) for step, loss, _, _ in rows}

    return run


def test_it_learns_and_resumes_exactly(example):
    whole = example("whole", "--steps", 60)
    assert whole[60] < whole[1] / 3
    first, rest = example("broken", "--steps", 25), example("broken", "--steps", 60)
    assert min(rest) == 26
    assert first | rest == whole
    assert example("broken", "--steps", 60) == {}


def test_other_sizes_are_refused_in_one_line(example):
    example("run", "--steps", 1)
    with pytest.raises(SystemExit, match=r"shape \[32, 64\], not \[32, 5\]"):
        example("run", "--inputs", 5)
