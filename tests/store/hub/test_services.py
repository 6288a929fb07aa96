"""What is particular to S3 and to Hugging Face, through their real clients."""

import math
import os
import socket
import subprocess
import sys
import time
import traceback

import pytest
from hub_servers import (
    BUCKET,
    READ_TOKEN,
    SIGNATURE,
    WRITE_TOKEN,
    Repository,
    huggingface_server,
    s3_server,
    use_here,
)

from snuglm.core.errors import SnugError, UserError
from snuglm.store.hub import Hub, check_publish, publish

REPO = "someone/run"


@pytest.fixture
def s3(monkeypatch):
    with s3_server() as env:
        use_here(monkeypatch, env)
        yield env


@pytest.fixture
def service(monkeypatch):
    with huggingface_server() as service:
        use_here(monkeypatch, service)
        yield service


@pytest.fixture
def hub(service, events):
    hub = Hub(f"hf://{REPO}", events.append)
    hub.check_access()
    yield hub
    hub.close()


def push(hub, root, step):
    (root / "weights").write_bytes(b"weights %d" % step)
    hub.push("run", root, ["weights"], {}, step)


def commits(service):
    return sum("/commit/" in request for request in service.requests)


# Dies between the two pieces of a multipart upload.
CUT_OFF = """
import os, signal, sys
from pathlib import Path
import s3fs
from snuglm.store.hub import Hub

call = s3fs.S3FileSystem._call_s3

async def die(self, method, *arguments, **options):
    result = await call(self, method, *arguments, **options)
    if method == "upload_part":
        os.kill(os.getpid(), signal.SIGKILL)
    return result

s3fs.S3FileSystem._call_s3 = die
hub = Hub(sys.argv[1])
hub.push("run", Path(sys.argv[2]), ["large"], {}, 2)
hub.flush(None)
"""


def test_s3_upload_killed_midway_is_cleaned_by_the_next(s3, tmp_path):
    import s3fs

    fs = s3fs.S3FileSystem(skip_instance_cache=True)
    theirs = ["run/someone-elses", "someone/elses"]
    for key in theirs:
        fs.call_s3("create_multipart_upload", Bucket=BUCKET, Key=key)
    hub = Hub(f"s3://{BUCKET}")
    push(hub, tmp_path, 1)
    assert hub.flush(None)
    (tmp_path / "large").write_bytes(bytes(2**25))
    assert (
        subprocess.run([sys.executable, "-c", CUT_OFF, hub.location, tmp_path], timeout=60).returncode == -9
    )
    assert len(fs.list_multipart_uploads(BUCKET)) == 3
    assert hub.restore("run", tmp_path / "b").sequence == 1

    hub.push("run", tmp_path, ["large"], {}, 3)
    assert hub.flush(None)
    assert sorted(upload["Key"] for upload in fs.list_multipart_uploads(BUCKET)) == theirs
    hub.restore("run", tmp_path / "b")
    assert (tmp_path / "b/large").read_bytes() == bytes(2**25)


def test_s3_errors_name_the_remedy(s3, monkeypatch):
    with pytest.raises(UserError, match="create the bucket"):
        Hub("s3://no-such-bucket/run").check_access()
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name)
    with pytest.raises(UserError, match="AWS_ACCESS_KEY_ID"):
        Hub(f"s3://{BUCKET}/run").check_access()


def test_s3_outage_is_not_an_empty_hub(s3, monkeypatch):
    monkeypatch.setenv("SNUG_HUB_PATIENCE", "0")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(SnugError, match="Could not reach"):
            Hub(f"s3://{BUCKET}/run").latest("run")


def test_repositories_start_private_and_a_public_one_is_pointed_out(hub, service, events):
    assert service.repositories[REPO].private and not events
    service.repositories[REPO].private = False
    before = commits(service)
    hub.check_access()
    assert "is public" in events[0].text
    assert commits(service) == before


@pytest.mark.parametrize("token", [READ_TOKEN, "hf_dummyTokenThatHasExpired", ""])
def test_a_token_that_cannot_write_is_found_at_the_start(hub, monkeypatch, token):
    monkeypatch.setenv("HF_TOKEN", token)
    for check in (hub.check_access, lambda: check_publish("hf://someone/model")):
        with pytest.raises(UserError, match="HF_TOKEN") as caught:
            check()
        assert "dummy" not in "".join(traceback.format_exception(caught.value))
    if token != READ_TOKEN:
        with pytest.raises(UserError, match="HF_TOKEN"):
            hub.latest("run")


@pytest.mark.parametrize("status", [404, 429, 503])
def test_a_failing_service_is_not_an_empty_hub(hub, service, status):
    service.fail(status, math.inf)
    with pytest.raises(SnugError, match=f"Could not reach.*HTTP {status}"):
        hub.latest("run")


def test_failed_commits_are_retried_when_the_service_says(hub, service, tmp_path, events):
    service.fail(429, on="/commit/", headers={"RateLimit": '"api";r=0;t=1'})
    started = time.monotonic()
    push(hub, tmp_path, 1)
    assert hub.flush(None)  # Although the limit outlasts the patience.
    assert time.monotonic() - started >= 1
    assert [event.warning for event in events] == [True, False]
    assert sum(request.startswith("PUT") for request in service.requests) == 1
    assert hub.latest("run").sequence == 1


def test_a_commit_that_landed_despite_its_error_is_not_repeated(hub, service, tmp_path):
    before = commits(service)
    service.fail(504, on="/commit/", landed=True)
    push(hub, tmp_path, 1)
    assert hub.flush(20)
    assert commits(service) == before + 1
    assert hub.latest("run").sequence == 1


def test_a_restore_outlasts_failing_downloads(hub, service, tmp_path, monkeypatch):
    monkeypatch.setenv("SNUG_HUB_PATIENCE", "20")
    push(hub, tmp_path, 1)
    assert hub.flush(20)
    service.fail(502, on=".bin")
    hub.restore("run", tmp_path / "b")
    assert os.listdir(tmp_path / "b") == ["weights"]
    assert (tmp_path / "b/weights").read_bytes() == b"weights 1"
    assert service.faults[0].times == 0


def test_history_holds_no_quota_and_commits_stay_under_the_limit(hub, service, tmp_path):
    repository = service.repositories[REPO]
    repository.large["theirs"], repository.first_names["theirs"] = b"not ours", "run/old.bin"
    (tmp_path / "same").write_bytes(b"weights 1")
    for step in range(1, 6):
        before, requests_before = commits(service), len(service.requests)
        push(hub, tmp_path, step)
        hub.push("data", tmp_path, ["same"], {}, 0)
        assert hub.flush(20)
    assert set(repository.large.values()) == {b"not ours", b"weights 1", b"weights 4", b"weights 5"}
    assert (commits(service) - before) * 3600 / hub.min_interval < 128 / 2
    assert (len(service.requests) - requests_before) * 300 / hub.min_interval < 1000 / 10


def test_pushes_slow_down_if_history_cannot_be_purged(hub, service, tmp_path, events, monkeypatch):
    monkeypatch.setattr("snuglm.store.hub.huggingface_backend.UNPURGED_BYTES_PER_SECOND", 0.001)
    usual = hub.min_interval
    service.fail(403, math.inf, on="lfs-files")
    for step in (1, 2):
        push(hub, tmp_path, step)
        assert hub.flush(20)
    assert len(events) == 1 and "quota" in events[0].text
    assert hub.min_interval > 10 * usual


@pytest.mark.parametrize("status", [400, 403])
def test_a_full_account_is_named_and_not_waited_for(hub, service, tmp_path, events, status):
    full = {"X-Error-Message": "Private repository storage limit reached"}
    service.fail(status, math.inf, on="/commit/", headers=full)
    push(hub, tmp_path, 1)
    assert not hub.flush(3)
    assert "Free some of the account's storage" in events[0].text


# Leaves while an upload of two files is stuck on a connection that never answers.
ABANDONS = """
import sys, threading
from pathlib import Path
from huggingface_hub import _commit_api
from snuglm.store.hub import Hub

stuck = threading.Event()
_commit_api.lfs_upload = lambda **options: (stuck.set(), threading.Event().wait())
hub = Hub(sys.argv[1])
hub.push("run", Path(sys.argv[2]), ["one", "two"], {}, 1)
assert stuck.wait(15)
hub.close()
"""


def test_an_abandoned_upload_does_not_hold_up_the_exit(service, tmp_path):
    for name in ("one", "two"):
        (tmp_path / name).write_text(name)
    subprocess.run([sys.executable, "-c", ABANDONS, f"hf://{REPO}", tmp_path], timeout=20, check=True)
    assert Hub(f"hf://{REPO}").latest("run") is None


CHILD = """
import sys
from pathlib import Path
from snuglm.store.hub import Hub

hub = Hub(sys.argv[1], print)
hub.check_access()
hub.push("run", Path(sys.argv[2]), ["weights"], {}, 1)
assert hub.flush(30)
hub.restore("run", Path(sys.argv[2], "b"))
"""


def test_a_child_process_prints_and_stores_no_secret(service, tmp_path):
    (tmp_path / "weights").write_bytes(b"weights")
    service.fail(503, on="PUT /upload")  # The client retries this one itself, and would log the signed URL.
    service.fail(400, on="PUT /upload")
    command = [sys.executable, "-c", CHILD, f"hf://{REPO}", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert "HTTP 400" in done.stdout
    everything = done.stdout + repr(service.repositories[REPO].files)
    assert WRITE_TOKEN not in everything and SIGNATURE not in everything


def test_a_published_model_is_one_commit_in_a_private_repository(service, tmp_path):
    from huggingface_hub import snapshot_download

    files = {"snug.json": b"{}", "config.json": b"{}", "README.md": b"# Card", "model.safetensors": b"w"}
    (tmp_path / "export").mkdir()
    for name, content in files.items():
        (tmp_path / "export" / name).write_bytes(content)
    publish(tmp_path / "export", "hf://someone/model")
    assert service.repositories["someone/model"].private and commits(service) == 1
    snapshot_download("someone/model", local_dir=tmp_path / "b", endpoint=service["HF_ENDPOINT"])
    assert {name: (tmp_path / "b" / name).read_bytes() for name in files} == files

    service.repositories["someone/other"] = Repository(commits=[{"README.md": b"theirs"}])
    with pytest.raises(UserError, match=r"such as README\.md"):
        publish(tmp_path / "export", "hf://someone/other")
