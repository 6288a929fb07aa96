"""What must hold of the fused kernels, on a CPU, on a GPU, and on a stand-in for one."""

import pytest
import torch
import torch.nn.functional as F

from snuglm.model import nf4, plain
from snuglm.model.frozen import DenseWeight
from snuglm.model.fused import block
from snuglm.model.loss import Head, summed_loss, token_losses
from snuglm.model.projection import Weights

EPS = 1e-5
# Of a result's norm: a few roundings.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def drawn(*shape, dtype=torch.float32, mean=0.0, spread=1.0):
    return (mean + spread * torch.randn(shape)).to(dtype)


def assert_same(ours, reference, inputs, device, dtype):
    """Both functions' results and all gradients. The reference runs on the CPU, in fp32."""
    found = []
    for function, given in (
        (ours, [each.to(device) for each in inputs]),
        (reference, [each.float() for each in inputs]),
    ):
        leaves = [each.detach().requires_grad_() for each in given]
        results, generator = function(*leaves), torch.Generator().manual_seed(0)
        grads = [torch.randn(each.shape, generator=generator).to(dtype).to(each) for each in results]
        found.append([*results, *torch.autograd.grad(results, leaves, grads)])
    for at, (own, right) in enumerate(zip(*found, strict=True)):
        assert own.shape == right.shape
        assert (own.cpu().float() - right).norm() <= TOLERANCES[dtype] * right.norm(), at


def check_norms(device, dtype, gain_dtype, rows, width):
    def through(ops, dtype):
        def results(x, gain, first, second):
            outs = ops.normed_linears(x, gain, EPS, dtype, [Weights(first), Weights(second)])
            return [*outs, ops.rms_norm(x, gain, EPS), ops.added(x, outs[0][:, :1].expand_as(x))]

        return results

    inputs = [drawn(rows, width, spread=0.5), drawn(width, dtype=gain_dtype, mean=1, spread=0.3)]
    inputs += [drawn(8, width, dtype=dtype, spread=width**-0.5) for _ in range(2)]
    coarsest = max(dtype, gain_dtype, key=TOLERANCES.get)
    assert_same(through(block, dtype), through(plain, torch.float32), inputs, device, coarsest)


def check_rotation(device, dtype, normed, shape):
    angles = 6 * torch.rand(shape[1], 1, shape[3] // 2)
    tables = torch.cat((angles.cos(), angles.cos()), -1), torch.cat((-angles.sin(), angles.sin()), -1)

    def through(ops):
        def results(x, gain=None):
            # Attention hands back its gradient with the heads first.
            return [
                ops.norm_and_rotate(x, gain, EPS, *(each.to(x.device) for each in tables)).transpose(1, 2)
            ]

        return results

    inputs = [drawn(*shape, dtype=dtype, spread=3), *[drawn(shape[3], mean=1, spread=0.3)] * normed]
    assert_same(through(block), through(plain), inputs, device, dtype)


def check_gate(device, dtype, rows, width):
    def through(ops):
        return lambda gate, up, down: [ops.gated_linear(gate, up, Weights(down))]

    gate, up = drawn(rows, width, dtype=dtype, spread=3), drawn(rows, width, dtype=dtype)
    gate[:1, :2] = torch.tensor([-200.0, 100.0])  # Their exponentials overflow.
    down = drawn(8, width, dtype=dtype, spread=width**-0.5)
    assert_same(through(block), through(plain), [gate, up, down], device, dtype)


def check_nf4(device, dtype, count):
    blocks = nf4.quantize(drawn(count + 1, 64) * torch.rand(count + 1, 1))
    ours, right = torch.empty(count, 64, dtype=dtype, device=device), torch.empty(count, 64, dtype=dtype)
    nf4.dequantize_fused(blocks.to(device)[1:], ours)  # A piece may begin at any block.
    nf4.dequantize(blocks[1:], right)
    assert torch.equal(ours.cpu(), right)


class InThirds(DenseWeight):
    @property
    def rows_per_piece(self):
        return self.shape[0] // 3 // 8 * 8 + 8


def check_loss(device, dtype, count, vocabulary, head):
    """The `head` is trained, frozen, in pieces, or in pieces with a learned token."""
    targets, counted = torch.randint(vocabulary, (count,)), (torch.rand(count) < 0.8).float()
    targets[:3] = torch.tensor([0, vocabulary - 1, 3])
    # Whole numbers, so that the logits are exact in every precision.
    hidden, weight = torch.randint(-2, 3, (count, 16)).float(), torch.randint(-1, 2, (vocabulary, 16)).float()
    bias, ids = drawn(vocabulary), (3,) * (head == "learned token")
    learned = {"trained": [weight], "learned token": [drawn(1, 16)]}.get(head, [])

    def ours(hidden, more=None):
        held = (DenseWeight if head == "frozen" else InThirds)(weight.to(device, dtype))
        rest = bias.to(device), None, ids, more if ids else None, True
        given = hidden, Head(more if head == "trained" else held, *rest), targets.to(device), dtype, 7
        with torch.no_grad():
            scored = token_losses(*given)
        losses = token_losses(*given)
        torch.testing.assert_close(scored, losses, atol=1e-4, rtol=1e-5)
        return [losses, summed_loss(*given, counted.to(device))]

    def reference(hidden, more=None):
        table = more if head == "trained" else weight.index_add(0, torch.tensor(ids), more) if ids else weight
        losses = F.cross_entropy(F.linear(hidden, table, bias), targets, reduction="none")
        return [losses, losses @ counted]

    assert_same(ours, reference, [hidden, *learned], device, dtype)


def check_overflow(device):
    """The loss scale can only fall if the loss shows it."""
    hidden, weight = torch.full((2, 16), 200.0, device=device), torch.full((64, 16), 200.0, device=device)
    targets = torch.tensor([0, 63], device=device)
    for held in (DenseWeight, InThirds):
        loss = summed_loss(
            hidden.requires_grad_(), Head(held(weight.half()), fused=True), targets, torch.float16, 7
        )
        assert not loss.isfinite() and not torch.autograd.grad(loss, hidden)[0].isfinite().any()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
