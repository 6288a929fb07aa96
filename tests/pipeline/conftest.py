import shutil

import pytest
from support import snug


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    programs = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, programs)), None)
    if path is None:
        pytest.skip("needs Chromium or Chrome on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a report, then checks that it loaded nothing else and that the browser had no complaint."""
    page, file, requests, complaints = browser.new_page(offline=True), tmp_path / "page.html", [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))

    def open_report(*runs):
        assert snug("report", *runs, "--out", file, "--json").json["bytes"] == file.stat().st_size
        page.goto(file.as_uri())
        return page

    yield open_report
    page.close()
    assert (requests, complaints) == ([file.as_uri()], [])
