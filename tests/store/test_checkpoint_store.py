import pickle

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from snuglm import CheckpointStore, SnugError, UserError


class Tied(nn.Module):
    """With tied weights, buffers and dropout."""

    def __init__(self, width=8):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, width), nn.Linear(width, 11)
        self.body = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Dropout(0.3))
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.body(self.embed(tokens)))


def assert_same(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


OPTIMIZERS = {
    "AdamW": {"amsgrad": True},
    "SGD": {"momentum": 0.9},
    "NAdam": {},
    "RMSprop": {"centered": True},
    "Adafactor": {},
    "LBFGS": {"max_iter": 3},
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, monkeypatch, name):
    def train(folder, until, seed):
        torch.manual_seed(seed)
        model = Tied()
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.05, **OPTIMIZERS[name])
        steps = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)  # Its state holds an infinity.
        extra = {"steps": steps, "plateau": plateau, "random": torch.default_generator}
        store = CheckpointStore(tmp_path / folder, model, optimizer, extra=extra)

        def closure():
            optimizer.zero_grad()
            tokens = torch.randint(11, (16,))
            loss = nn.functional.cross_entropy(model(tokens), tokens)
            loss.backward()
            return loss

        for _ in range(store.load(), until):
            optimizer.step(closure)
            steps.step()
        store.save(until)
        assert plateau.best == float("inf")
        return model

    for reader in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, reader, None)
    train("broken", 3, seed=0)
    resumed = train("broken", 7, seed=1)
    assert_same(resumed, train("whole", 7, seed=0))
    assert resumed.head.weight is resumed.embed.weight


def test_the_files_are_plain_safetensors_with_tied_weights_once(tmp_path):
    model = Tied().bfloat16()
    (file,) = CheckpointStore(tmp_path, model).save(1).glob("*.safetensors")
    stored = load_file(file)
    assert stored.keys() == model.state_dict().keys() - {"head.weight"}
    assert torch.equal(stored["embed.weight"], model.embed.weight)


def test_unusual_tensors_come_back(tmp_path):
    def build():
        model, flat = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last), torch.randn(8)
        tensors = [flat[:6], flat[2:], torch.randn(3, dtype=torch.complex128), torch.empty(0), flat > 0]
        for index, tensor in enumerate([*tensors, torch.randn(3, 3).to_sparse()]):
            model.register_buffer(f"buffer{index}", tensor)
        return model

    saved, loaded = build(), build()
    CheckpointStore(tmp_path, saved).save(1)
    CheckpointStore(tmp_path, loaded).load()
    assert_same(saved, loaded)


def test_saved_wrapped_and_compiled_and_loaded_plain_and_back(tmp_path):
    def wrap(model):
        model.body = torch.compile(model.body, backend="eager")
        return torch.compile(nn.DataParallel(model), backend="eager")

    first, plain, last = Tied(), Tied(), Tied()
    CheckpointStore(tmp_path, wrap(first)).save(1)
    CheckpointStore(tmp_path, plain).load()
    CheckpointStore(tmp_path, wrap(last)).load()
    assert torch.equal(plain.body[0].weight, first.body._orig_mod[0].weight.cpu())
    assert_same(first, last)


def test_a_cut_checkpoint_gives_way_to_the_one_before(tmp_path):
    store = CheckpointStore(tmp_path, Tied(), keep=3)
    newest = [store.save(step) for step in (1, 2, 3, 4)][-1]
    assert sorted(path.name[-1] for path in tmp_path.iterdir()) == ["2", "3", "4"]
    file = next(newest.glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-5])
    with pytest.warns(UserWarning, match="damaged.*Using step 3"):
        assert store.load() == 3
    assert store.save(4) == newest


def test_a_full_disk_leaves_the_earlier_checkpoint(tmp_path):
    resource = pytest.importorskip("resource")
    store = CheckpointStore(tmp_path, Tied(512), keep=1)
    earlier, limits = store.save(1), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, limits[1]))
    try:
        with pytest.raises(SnugError, match="Could not write"):
            store.save(2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (store.load(), list(tmp_path.iterdir())) == (1, [earlier])


def test_nan_never_replaces_a_good_checkpoint(tmp_path):
    model = Tied()
    store = CheckpointStore(tmp_path, model, keep=1)
    store.save(1)
    model.head.bias.data[0] = torch.nan
    with pytest.raises(SnugError, match=r"head\.bias holds NaN"):
        store.save(2)
    assert store.load() == 1
    assert model.head.bias.isfinite().all()


def test_another_runs_checkpoints_are_not_written_over(tmp_path):
    store = CheckpointStore(tmp_path, Tied())
    assert store.save(5) == store.save(5)
    for step in (4, 5):
        with pytest.raises(UserError, match="already holds step 5"):
            CheckpointStore(tmp_path, Tied()).save(step)


@pytest.mark.parametrize(
    ("width", "optimizer", "message"),
    [
        (16, lambda model: None, r"embed.weight of shape \[11, 8\], not \[11, 16\]"),
        (8, lambda model: torch.optim.SGD(model.parameters()), "holds AdamW as its optimizer, not SGD"),
        (
            8,
            lambda model: torch.optim.AdamW(model.head.parameters()),
            r"groups of \[6\] parameters, not \[2\]",
        ),
    ],
)
def test_a_mismatch_is_refused_before_anything_changes(tmp_path, width, optimizer, message):
    saved, model = Tied(), Tied(width)
    CheckpointStore(tmp_path, saved, torch.optim.AdamW(saved.parameters())).save(1)
    before = model.head.bias.clone()
    with pytest.raises(UserError, match=message):
        CheckpointStore(tmp_path, model, optimizer(model)).load()
    assert torch.equal(model.head.bias, before)


def test_state_that_would_need_pickle_is_refused(tmp_path):
    model = Tied()
    optimizer = torch.optim.SGD([{"params": model.parameters(), "owner": object()}])
    with pytest.raises(UserError, match="param_groups/0/owner"):
        CheckpointStore(tmp_path, model, optimizer).save(1)
    assert not list(tmp_path.iterdir())
