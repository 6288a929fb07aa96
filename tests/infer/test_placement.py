import pytest
from meta_guard import absent

from snuglm.config.model_jobs import Loading
from snuglm.config.spec import ModelSpec
from snuglm.core.errors import OutOfMemory
from snuglm.core.units import GIB, MIB
from snuglm.infer.placement import place

# Llama 3.1 8B.
SPEC = ModelSpec(128256, 32, 4096, 32, 8, 128, 14336, 8192)


def placed(card, **flags):
    notices = []
    choice = place(
        SPEC, "bf16", Loading(**flags), absent(card, host_memory=8 * GIB), "decoding", notices.append
    )
    return *choice, " ".join(notice.text for notice in notices)


def test_weights_that_do_not_fit_are_streamed_and_never_rounded_unasked():
    assert placed("H100")[:2] == ("bf16", "none")
    assert placed("H100", memory_limit=2 * GIB)[:2] == ("bf16", "disk")
    dtype, offload, said = placed("T4")
    assert (dtype, offload) == ("bf16", "disk") and "--dtype nf4 they would fit" in said
    assert placed("T4", dtype="nf4") == ("nf4", "none", "")


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ({"offload": "none"}, "--offload disk"),
        ({"offload": "host"}, "the host has"),
        ({"memory_limit": 300 * MIB}, "Raise it"),
    ],
)
def test_what_cannot_fit_is_refused_with_a_remedy(flags, remedy):
    with pytest.raises(OutOfMemory, match=remedy):
        placed("RTX 4060", **flags)
