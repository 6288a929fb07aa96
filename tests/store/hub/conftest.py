import pytest
from hub_servers import BUCKET, huggingface_server, s3_server, use_here

from snuglm.store.hub import Hub
from snuglm.store.hub.retrying import BACK_OFF


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setenv("SNUG_HUB_PATIENCE", "0.1")
    monkeypatch.setattr(BACK_OFF, "multiplier", 0.02)


@pytest.fixture(params=["folder", "memory", "s3", "hf"])
def location(request, tmp_path, monkeypatch):
    if request.param in ("folder", "memory"):
        yield str(tmp_path / "hub") if request.param == "folder" else f"memory://{tmp_path}"
        return
    with s3_server() if request.param == "s3" else huggingface_server() as env:
        use_here(monkeypatch, env)
        yield f"s3://{BUCKET}/some/run" if request.param == "s3" else "hf://someone/run"


@pytest.fixture
def events():
    return []


@pytest.fixture
def hub(tmp_path, events):
    hub = Hub(str(tmp_path / "hub"), events.append)
    hub.check_access()
    yield hub
    hub.close()
