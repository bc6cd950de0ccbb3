"""TileGym's forward operators, as `tilegym.ops` names them.

Its suites reuse some of those names, so each has a module here: `liger` and `unsloth`. Liger's
functions whose names are free are in this one too.
"""

from dropforge.compat.tilegym import liger, unsloth
from dropforge.compat.tilegym._attention import decode_mla_kv_paged
from dropforge.compat.tilegym._dense import gemm_alpha_beta, linear_gluact_linear, matmul
from dropforge.compat.tilegym._modules import (
    get_fused_swiglu_module,
    get_rms_norm_module,
    get_swiglu,
    get_swiglu_module,
)
from dropforge.compat.tilegym._rows import (
    fused_linear_cross_entropy,
    geglu,
    gelu,
    relu,
    rms_norm,
    silu_and_mul,
)
from dropforge.compat.tilegym.liger import (
    cross_entropy,
    fused_add_rms_norm,
    modulated_rms_norm,
    relu_squared,
    swiglu,
)

__all__ = [
    "cross_entropy",
    "decode_mla_kv_paged",
    "fused_add_rms_norm",
    "fused_linear_cross_entropy",
    "geglu",
    "gelu",
    "gemm_alpha_beta",
    "get_fused_swiglu_module",
    "get_rms_norm_module",
    "get_swiglu",
    "get_swiglu_module",
    "liger",
    "linear_gluact_linear",
    "matmul",
    "modulated_rms_norm",
    "relu",
    "relu_squared",
    "rms_norm",
    "silu_and_mul",
    "swiglu",
    "unsloth",
]
