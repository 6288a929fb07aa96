import pytest
from support import snug

from snuglm.cli.parser import parse
from snuglm.config.command_line import as_flags
from snuglm.config.settings import build, given_values
from snuglm.config.shape import Shape
from snuglm.core.units import parse_size
from snuglm.methods.pretrain import TrainJob


def test_presets_have_their_parameter_counts():
    assert Shape(preset="385m").resolve(8192).parameters == 385_033_472
    assert Shape(preset="1.5b").resolve(8192).parameters == 1_523_202_304
    assert round(Shape(preset="135m").resolve(49152).parameters / 1e6) == 135


def test_depth_sets_the_width_in_whole_heads():
    spec = Shape(depth=5, aspect_ratio=50, head_dim=32).resolve(100)
    assert (spec.layers, spec.width, spec.heads, spec.mlp) == (5, 256, 8, 704)


def test_windows_are_tiled_and_the_last_layer_is_long():
    spec = Shape(layers=6, width=64, context=64, window_pattern="SSSL").resolve(100)
    assert [spec.window_of(layer) for layer in range(6)] == [16, 16, 16, 0, 16, 0]


def test_sizes_are_bytes():
    assert [parse_size(text) for text in ("8GiB", "500MB", "1.5 kib", "12")] == [2**33, 5 * 10**8, 1536, 12]


def test_flags_win_over_the_settings_file(tmp_path):
    path = tmp_path / "run.toml"
    path.write_text('data = "d"\nsteps = 5\nbatch-size = 3\ncompile = true\nmemory_limit = "1GiB"\n')
    job = parse("train", "", TrainJob, ["--config", str(path), "--steps", "7", "--no-compile"]).settings
    assert (job.recipe.steps, job.recipe.batch_size) == (7, 3)
    assert (job.execution.compile, job.execution.memory_limit) == (False, 2**30)
    assert build(TrainJob, given_values(job)) == job
    path.write_text("stepz = 5\n")
    refused = snug("train", "--config", path)
    assert refused.code == 2 and "stepz" in refused.err and "run.toml" in refused.err


@pytest.mark.parametrize(
    ("flags", "hint"),
    [
        ("--preset huge", "1.5b"),
        ("--gpu Voodoo", "T4"),
        ("--memory-limit lots", "8GiB"),
        ("--width 100 --heads 3", "Choose from"),
        ("--width 64 --heads 4 --kv-heads 3", "1, 2, 4"),
        ("--window-pattern SXL", "SSSL"),
        ("--steps 0", "at least 1"),
        ("--lr nan", "number"),
        ("--steps 5 --minutes 2", "not both"),
        ("--optimizer sgd", "muon, adamw, lion"),
        ("--in-backward --clip 1", "clip"),
        ("--in-backward --batch-size 8 --micro-batch 2", "accumulate"),
        ("--in-backward --nproc 2 --no-shard", "DDP"),
        ("--no-such-flag", "--help"),
    ],
)
def test_a_bad_setting_gets_one_line_with_a_way_out(flags, hint):
    refused = snug("plan", *flags.split())
    assert refused.code == 2 and hint in refused.err and refused.err.count("\n") == 1 and not refused.out


@pytest.mark.parametrize("typed", ["5.5GiB", "4.7GiB", "8GB", "640MiB", "2000GiB", "1234567891"])
def test_an_offered_command_has_the_limit_as_it_was_typed(typed):
    assert as_flags({"memory_limit": parse_size(typed)}) == f"--memory-limit {typed}"
