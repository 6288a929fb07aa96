import pytest
from support import prose, snug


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
