import os
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.nn.functional as F
from support import snug
from torch.utils._python_dispatch import TorchDispatchMode

from snuglm.cli.doctor import show
from snuglm.config.perf_jobs import DoctorJob
from snuglm.model import transformer
from snuglm.model.attention import attend
from snuglm.perf.doctor import examine, gradients, proofs
from snuglm.runtime import inventory
from snuglm.runtime.system import System

# A child that claims a T4 and imports no torch. Each test adds the function that goes wrong.
T4 = """
import ctypes, os, time
def read_build():
    return {"version": "2.13.0", "kind": "cuda", "toolkit": "12.8", "targets": ["sm_75"], "triton": True}
CPU = {"device": "cpu", "index": 0, "name": "CPU", "target": "", "memory_bytes": 1}
CPU["native_precisions"] = ["fp32"]
GPU = CPU | {"device": "cuda", "name": "T4", "target": "sm_75", "native_precisions": ["fp32", "fp16"]}
def list_devices(only_cpu=False): return [CPU] if only_cpu else [GPU, CPU]
def mlp(*arguments): os.write(1, b"a driver's chatter\\n"); return True, "fine"
transformer = matmul = attention = gradients = mlp
"""


@pytest.fixture
def examined(tmp_path, monkeypatch):
    def run(fault, **flags):
        (tmp_path / "faulty.py").write_text(T4 + fault)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        monkeypatch.setattr(examine, "read_system", System)
        before = psutil.Process().children()
        found = examine.doctor(DoctorJob(**flags), proofs="faulty")
        assert psutil.Process().children() == before
        return found, {check.name: check for check in found.checks}

    return run


def test_the_cpu_is_proved(monkeypatch):
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "11.0.0")
    result = snug("doctor", "--device", "cpu", "--json").json
    assert result["ok"]
    assert result["build"]["version"] == torch.__version__
    assert result["system"]["environment"]["HSA_OVERRIDE_GFX_VERSION"] == "11.0.0"
    assert result["devices"][-1]["memory_bytes"] <= psutil.virtual_memory().total
    checks = {check["name"]: check for check in result["checks"]}
    assert "20 steps, tensors on cpu" in checks["mlp"]["detail"]
    for name in (f"{kind} {each}" for kind in ("matmul", "attention") for each in ("fp32", "bf16", "fp16")):
        assert "forward and backward within" in checks[name]["detail"]
    assert all(
        "gradients within" in checks[f"gradients {each}"]["detail"] for each in ("fp32", "bf16", "fp16")
    )


def test_an_absent_device_fails_and_nothing_else_is_proved_instead(examined):
    found, checks = examined("", device="xpu")
    assert (found.exit_code, found.device) == (1, None)
    assert "--device xpu is not available" in checks["device"].detail
    assert "mlp" not in checks


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such signals")
@pytest.mark.parametrize(("crash", "name"), [("os.abort()", "SIGABRT"), ("ctypes.string_at(0)", "SIGSEGV")])
def test_a_crash_is_a_finding_and_the_other_checks_go_on(examined, capsys, crash, name):
    found, checks = examined(
        f"def matmul(device, precision): return {crash} if precision == 'fp16' else mlp()"
    )
    assert [check.name for check in found.checks if not check.ok] == ["matmul fp16"]
    assert checks["matmul fp16"].detail.startswith(f"crashed with {name}")
    assert checks["attention fp16"].detail == "fine"
    show(found)
    assert "matmul fp16: Train with --precision fp32" in capsys.readouterr().out


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such signals")
def test_a_kill_is_put_down_to_memory(examined):
    _, checks = examined("def mlp(*arguments): os.kill(os.getpid(), 9)")
    assert "raise the memory limit" in checks["mlp"].remedy


def test_a_hang_is_a_finding_and_is_not_waited_for_again_and_again(examined):
    found, checks = examined("def matmul(*arguments): time.sleep(600)\nattention = matmul", timeout=1.5)
    assert found.exit_code == 1
    assert checks["matmul fp32"].detail == "hung: no answer in 1.5 s"
    assert "--timeout" in checks["matmul fp32"].remedy
    assert "not run" in checks["matmul bf16"].detail


def test_a_fault_in_an_emulated_precision_only_warns(examined):
    found, checks = examined("def attention(device, precision): return precision != 'bf16', 'numbers'")
    assert found.ok
    assert "Do not use --precision bf16" in checks["attention bf16"].remedy


def test_a_pytorch_that_does_not_load(examined, capsys):
    found, checks = examined("raise ImportError('libcudnn.so.9: cannot open shared object file')")
    assert found.exit_code == 1
    assert "libcudnn.so.9" in checks["pytorch"].detail
    show(found)
    assert "Reinstall PyTorch" in capsys.readouterr().out


def test_the_cpu_is_still_proved_when_the_driver_crashes(examined):
    found, checks = examined("def list_devices(only_cpu=False): return [CPU] if only_cpu else os._exit(3)")
    assert "exit status 3" in checks["devices"].detail
    assert (found.ok, found.device, checks["mlp"].ok) == (False, "cpu", True)


@pytest.mark.parametrize("wrong", [100.0, float("nan")])
def test_one_wrong_number_at_one_shape_is_caught(monkeypatch, wrong):
    linear = F.linear

    def faulty(inputs, weight):
        output = linear(inputs, weight)
        if output.dtype == torch.float32 and len(weight) % 2:
            output[-1, -1] += wrong
        return output

    monkeypatch.setattr(F, "linear", faulty)
    monkeypatch.setattr(proofs, "PRODUCTS", ((64, 64, 64), proofs.PRODUCTS[-1]))
    holds, detail = proofs.matmul("cpu", "fp32")
    assert not holds
    assert "333 x 577 x 1001" in detail


def test_attention_that_is_wrong_only_in_backward_is_caught(monkeypatch):
    fused = F.scaled_dot_product_attention

    def faulty(queries, keys, values, **options):
        return fused(queries, 0.99 * keys + 0.01 * keys.detach(), values, **options)

    monkeypatch.setattr(proofs, "ATTENTIONS", ((4, 2, 64, 32, 0),))  # Too short for bands, as on a GPU.
    assert proofs.attention("cpu", "fp32")[0]
    monkeypatch.setattr(F, "scaled_dot_product_attention", faulty)
    assert not proofs.attention("cpu", "fp32")[0]


class Lossy(TorchDispatchMode):
    """A device on which an operator writes nothing into a view that starts inside its tensor."""

    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten.copy_.default and args[0].storage_offset():
            target = args[0]
            if target.dtype == self.dtype and target.shape[-1:] == (gradients.SPEC.width,):
                return target.zero_()
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16)])
def test_a_loss_whose_later_chunks_get_no_gradient_is_caught(precision, dtype):
    with Lossy(dtype):
        holds, detail = proofs.gradients("cpu", precision)
    assert not holds and "wrong numbers for model." in detail


def test_packed_examples_that_see_each_other_are_caught(monkeypatch):
    monkeypatch.setattr(transformer, "attend_packed", lambda q, k, v, _, *rest: attend(q, k, v, *rest))
    assert not proofs.gradients("cpu", "fp32")[0]


def test_a_device_that_does_not_learn_is_caught(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "sub_", lambda tensor, other, alpha: tensor)
    assert not proofs.mlp("cpu")[0]


@pytest.mark.parametrize(
    ("hip", "target", "native"),
    [(None, "sm_75", ["fp32", "fp16"]), ("7.1", "gfx1151", ["fp32", "bf16", "fp16"])],
)
def test_a_t4_has_no_native_bf16_and_rocm_needs_no_cuda_version(monkeypatch, hip, target, native):
    card = SimpleNamespace(name="card", total_memory=2**34, major=7, minor=5, gcnArchName="gfx1151:xnack-")
    card.is_integrated = bool(hip)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.version, "cuda", None if hip else "12.8")
    monkeypatch.setattr(inventory, "available_devices", lambda: ["cuda"])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    assert inventory.read_build().kind == ("rocm" if hip else "cuda")
    found = [(each["target"], each["native_precisions"]) for each in inventory.list_devices()]
    assert found == [(target, native)] * 2
