import hashlib

from snuglm.core import checksums


def test_a_model_is_read_once_in_a_process_until_its_file_changes(tmp_path, monkeypatch):
    path, read, sha256_of = tmp_path / "weights", [], checksums.sha256_of
    monkeypatch.setattr(checksums, "LEAST_REMEMBERED_BYTES", 1)
    monkeypatch.setattr(checksums, "sha256_of", lambda path: read.append(path) or sha256_of(path))
    for content in (b"first", b"second"):
        path.write_bytes(content)
        assert {checksums.remembered_sha256(path) for _ in range(3)} == {hashlib.sha256(content).hexdigest()}
    assert len(read) == 2
