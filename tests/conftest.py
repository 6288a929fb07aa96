import gc
import subprocess
import sys
from types import SimpleNamespace

import pytest
from support import prose, snug

from snuglm.data.tokenizer import conversion, converter


@pytest.fixture
def converts_here(monkeypatch):
    """Convert tokenizers in this process, which saves importing transformers each time. Lists the calls."""
    calls = []

    def run(command, **_):
        calls.append(command)
        converter.main(*command[-2:])
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(conversion, "subprocess", SimpleNamespace(run=run, DEVNULL=None))
    return calls


@pytest.fixture(scope="module", autouse=True)
def cheap_collections():
    """Otherwise each collection that a command asks for walks all that the tests have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Tests neither read nor fill the cache of whoever runs them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SNUG_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", params=["native", "haswell"])
def compiled_for(request):
    """The fused kernels. AVX2 has other tiles than AVX-512, and no bf16 instructions."""
    from snuglm.model.fused import cpu

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "COMMAND", cpu.COMMAND.replace("native", request.param))
        cpu._library.cache_clear(), cpu._function.cache_clear()
        yield
    cpu._library.cache_clear(), cpu._function.cache_clear()


@pytest.fixture(autouse=True)
def no_own_products_left_over():
    """Building a model chooses them for the whole process."""
    yield
    if products := sys.modules.get("snuglm.model.products"):
        products.choose_own(False)


@pytest.fixture(scope="session")
def prose_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prose")
    for number in range(30):
        (folder / f"{number}.txt").write_text(prose(number))
    return folder


@pytest.fixture(scope="session")
def prose_data(prose_folder, tmp_path_factory):
    """About 20,000 prepared tokens. Shared, so never change them."""
    out = tmp_path_factory.mktemp("prepared") / "data"
    assert snug("prepare", prose_folder, "--out", out, "--vocab-size", 320).code == 0
    return out
