import pytest
from chat_support import tokenizer_with
from feedback import without_workers
from models import reference_model

from snuglm.pipeline import train as supervisor


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    reference_model(folder, tokenizer=tokenizer_with("plain"))
    return folder


@pytest.fixture(scope="module")
def in_this_process():
    launch = supervisor.launch
    without_workers()
    yield
    supervisor.launch = launch
