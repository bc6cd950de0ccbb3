"""GPU MODE's mxfp4-mm and NVFP4 problems, with their layouts and at their tolerances."""

import pytest
import torch
from torch.nn.functional import silu

from dropforge import gemm
from dropforge.compat.aiter import gemm_a16wfp4_preshuffle
from dropforge.gemm import Quantized
from narrow import E4M3, E8M0, FP4, as_mxfp4, product, shuffle, swizzle


def shapes(names, quick, slow):
    on_cuda = [pytest.param("cuda", *shape, marks=pytest.mark.cuda) for shape in [*quick, *slow]]
    on_cpu = [("cpu", *shape) for shape in quick]
    return pytest.mark.parametrize(("device", *names.split()), [*on_cpu, *on_cuda])


@shapes(
    "m n k",
    [(256, 2880, 512), (16, 3072, 1536), (4, 2880, 512), (32, 4096, 512), (32, 2880, 512)],
    [(8, 2112, 7168), (64, 3072, 1536), (16, 2112, 7168), (64, 7168, 2048), (256, 3072, 1536)],
)
def test_mxfp4_mm(device, m, n, k):
    a = torch.randn(m, k, device=device).bfloat16()
    b = as_mxfp4(torch.randn(n, k, device=device).bfloat16())
    _, codes, scales, *_ = shuffle(b)
    w, w_scales = codes.view(FP4).view(n // 16, -1), scales.view(E8M0).view(len(scales) // 32, -1)
    wanted = product(a, b, quantize="mxfp4").bfloat16()
    torch.testing.assert_close(
        gemm_a16wfp4_preshuffle(a, w, w_scales), wanted, rtol=1e-2, atol=1e-2
    )


class Operand:
    """As the hackathon passes it: L is the last axis of each tensor, and outermost in memory."""

    def __init__(self, rows, k, batch, device, mask=0xFF):
        codes = torch.randint(256, (batch, rows, k // 2), dtype=torch.uint8, device=device) & mask
        scales = (torch.randint(4, (batch, rows, k // 16), device=device) / 4).to(E4M3)
        self.codes = codes.view(FP4).permute(1, 2, 0)
        self.scales = scales.permute(1, 2, 0)
        tiles = swizzle(scales).view(batch, -1, k // 64, 32, 4, 4)
        self.scales_permuted = tiles.permute(3, 4, 1, 5, 2, 0)

    def plain(self, rows=None):
        codes, scales = (x.permute(2, 0, 1)[:, :rows] for x in (self.codes, self.scales))
        return Quantized("nvfp4", codes, scales)

    def swizzled(self, rows=None):
        scales = self.scales_permuted.permute(5, 2, 4, 0, 1, 3).flatten(1)
        return self.plain(rows)._replace(scales=scales, layout="swizzled_scales")


def output(m, n, batch, device):
    return torch.full((batch, m, n), torch.nan, dtype=torch.float16, device=device).permute(1, 2, 0)


def assert_passes(c, wanted):
    torch.testing.assert_close(c, wanted.half().permute(1, 2, 0), rtol=1e-3, atol=1e-3)


layouts = pytest.mark.parametrize("view", [Operand.plain, Operand.swizzled])


@layouts
@shapes(
    "m n k batch",
    [(128, 1, 256, 1), (512, 1, 512, 2)],
    [(2432, 1, 4608, 2), (7168, 1, 16384, 1), (4096, 1, 7168, 8), (7168, 1, 2048, 4)],
)
def test_nvfp4_gemv(device, view, m, n, k, batch):
    """The matrix is the weights, and the vector is padded to 128 rows."""
    a, b, c = (
        Operand(m, k, batch, device),
        Operand(128, k, batch, device),
        output(m, n, batch, device),
    )
    gemm.multiply(view(b, rows=1), gemm.pack(view(a)), out=c.permute(2, 1, 0))
    assert_passes(c, product(a.plain(), b.plain(rows=1)))


@layouts
@shapes(
    "m n k batch",
    [(128, 256, 256, 1), (128, 256, 512, 2)],
    [(128, 7168, 16384, 1), (128, 4096, 7168, 1), (128, 7168, 2048, 1)],
)
def test_nvfp4_gemm(device, view, m, n, k, batch):
    a, b, c = (
        Operand(m, k, batch, device),
        Operand(n, k, batch, device),
        output(m, n, batch, device),
    )
    gemm.multiply(view(a), gemm.pack(view(b)), out=c.permute(2, 0, 1))
    assert_passes(c, product(a.plain(), b.plain()))


@layouts
@shapes(
    "m n k batch",
    [(256, 512, 256, 1)],
    [(256, 4096, 7168, 1), (512, 4096, 7168, 1), (256, 3072, 4096, 1), (512, 3072, 7168, 1)],
)
def test_nvfp4_dual_gemm(device, view, m, n, k, batch):
    """As in the problem, codes are at most 1.5, so that float16 holds the products."""
    a, b1, b2 = (Operand(rows, k, batch, device, mask=0xBB) for rows in (m, n, n))
    c = output(m, n, batch, device)
    gemm.multiply(view(a), gemm.pack(view(b1), view(b2)), gated=True, out=c.permute(2, 0, 1))
    assert_passes(c, silu(product(a.plain(), b1.plain())) * product(a.plain(), b2.plain()))
