"""The expert blocks of transformers' gpt-oss, Qwen3-Next and Qwen3.5 on the fused layer."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from dropforge import dense, gemm, moe
from dropforge.engines._transformers_block import is_mlp
from dropforge.engines._transformers_modules import (
    GPT_OSS,
    NEEDS_GRADIENTS,
    QWENS,
    bare_weights,
    class_name,
    is_intercepted,
    joined,
    needs_gradients,
)

_INTEGRATIONS = "transformers.integrations."
_MXFP4 = _INTEGRATIONS + "mxfp4.Mxfp4GptOss"
_FP8 = _INTEGRATIONS + "finegrained_fp8.FP8Experts"

# Each block's class, with its router's and those that its experts may have.
_BLOCKS = {
    f"{GPT_OSS}MLP": (f"{GPT_OSS}TopKRouter", f"{GPT_OSS}Experts", f"{_MXFP4}Experts"),
    f"{_MXFP4}MLP": (f"{GPT_OSS}TopKRouter", f"{_MXFP4}Experts"),
    **{f"{q}SparseMoeBlock": (f"{q}TopKRouter", f"{q}Experts", _FP8) for q in QWENS},
}
_BANKS = "gate_up_proj", "down_proj"
_MOST_CHOICES = 32
_16_BITS = torch.bfloat16, torch.float16

Packs = tuple[gemm.Packed, gemm.Packed] | None


def is_block(module: nn.Module) -> bool:
    return class_name(module) in _BLOCKS


def _foreign_parts(block: Any) -> str | None:
    """An adapter, for one, may put classes of its own there at any time."""
    router, experts = _router(block), block.experts
    router_class, *experts_classes = _BLOCKS[class_name(block)]
    if class_name(router) != router_class or class_name(experts) not in experts_classes:
        return f"its router and experts are a {class_name(router)} and a {class_name(experts)}"
    return None


def unsupported(block: Any) -> str | None:
    if reason := _foreign_parts(block):
        return reason
    router, experts = _router(block), block.experts
    if any(getattr(module, "_is_hooked", False) for module in (block, router, experts)):
        return "its experts are sharded"
    if router.num_experts > 1024 or router.top_k > _MOST_CHOICES:
        return f"it chooses {router.top_k} of {router.num_experts} experts, above 32 or 1024"
    if _is_qwen(block) and experts.config.hidden_act not in ("silu", "swish"):
        return f"its experts' activation is {experts.config.hidden_act}, not SiLU"
    for weight in (*router.parameters(), *experts.parameters()):
        if type(weight) is not nn.Parameter:
            return f"a weight of its experts is a {type(weight).__name__}"
        if not (weight.is_cuda or weight.is_cpu):
            return f"its experts are on the {weight.device.type} device"
    if class_name(experts) == f"{_MXFP4}Experts":
        loaded = all(getattr(experts, f"{bank}_precision_config") for bank in _BANKS)
        return None if loaded else "its MXFP4 experts have not been loaded"
    if class_name(experts) == _FP8:
        return _unsupported_fp8(experts)
    dtype = experts.gate_up_proj.dtype
    return None if dtype in _16_BITS else f"its experts are in {dtype}"


def _unsupported_fp8(experts: Any) -> str | None:
    block = tuple(experts.block_size or ())
    if block != (128, 128) or experts.gate_up_proj.dtype != torch.float8_e4m3fn:
        return "its quantised experts are not FP8 in blocks of 128 x 128"
    if experts.activation_scheme != "dynamic":
        return "its FP8 experts have static scales for their inputs"
    if experts.limit is not None or experts.swiglu_alpha is not None:
        return "its FP8 experts clamp their activation"
    return None


def unsupported_call(block: Any, x: Tensor) -> str | None:
    """For experts that are not MXFP4."""
    experts = block.experts
    if needs_gradients(block, x):
        return NEEDS_GRADIENTS
    if reason := _foreign_parts(block):
        return reason
    if is_intercepted(experts):
        return "its experts have a hook or a wrapper, which the fused layer would skip"
    bank = experts.gate_up_proj
    if x.dtype not in _16_BITS or bank.dtype not in (x.dtype, torch.float8_e4m3fn):
        return f"its experts are in {bank.dtype}, and their input is in {x.dtype}"
    if not _is_qwen(block) and (bank.stride(1) != 1 or experts.down_proj.stride(1) != 1):
        return "its experts' weights were replaced; call enable again"
    return None


def prepare(block: Any, packs: Packs) -> Packs:
    """Gives gpt-oss's banks, [E, K, N], a contiguous K. Returns them packed if they are MXFP4."""
    experts = block.experts
    if class_name(experts) == f"{_MXFP4}Experts":
        return packs or (_take_mxfp4(experts, _BANKS[0]), _take_mxfp4(experts, _BANKS[1]))
    if not _is_qwen(block):
        for bank in (experts.gate_up_proj, experts.down_proj):
            with torch.inference_mode(bank.is_inference()):
                bank.data = bank.data.mT.contiguous().mT
    return None


def restore(block: Any, packs: Packs) -> None:
    """Undoes `prepare`."""
    if packs is not None:
        for name, packed in zip(_BANKS, packs, strict=True):
            storage = getattr(block.experts, name).storage
            storage.data = storage.data.to(packed.bytes.device)
    elif not _is_qwen(block):
        for bank in block.experts.parameters():  # An adapter may have wrapped them since.
            with torch.inference_mode(bank.is_inference()):
                bank.data = bank.data.contiguous()


def _take_mxfp4(experts: Any, name: str) -> gemm.Packed:
    """Triton's copy goes to the host, from where the model can still be saved."""
    storages = (
        getattr(experts, name).storage,
        getattr(experts, f"{name}_precision_config").weight_scale.storage,
    )
    codes, scales = (each.layout.unswizzle_data(each.data).mT for each in storages)
    packed = gemm.pack(gemm.Quantized("mxfp4", codes, scales))
    storages[0].data = storages[0].data.cpu()
    return packed


def weights_to_join(block: Any) -> list[list[Any]]:
    """With these end to end, a shared expert of the others' size is the last of them."""
    if not _is_qwen(block) or _foreign_parts(block) or not is_mlp(shared := block.shared_expert):
        return []
    own = block.experts
    if class_name(own) == _FP8 or shared.intermediate_size != own.intermediate_dim:
        return []
    share, gate, up, down = (getattr(each, "weight", None) for each in _shared_projections(block))
    return [[block.gate.weight, share], [own.gate_up_proj, gate, up], [own.down_proj, down]]


def _shared_projections(block: Any) -> tuple[Any, ...]:
    shared = block.shared_expert
    return block.shared_expert_gate, shared.gate_proj, shared.up_proj, shared.down_proj


def _with_shared_expert(block: Any, x: Tensor) -> Tensor | None:
    """A Qwen's whole block as one layer, or None unless its weights have been joined."""
    router, shared, own = block.gate, block.shared_expert, block.experts
    if router.top_k == _MOST_CHOICES or not is_mlp(shared):
        return None
    if any(map(is_intercepted, (router, shared, shared.act_fn))):
        return None
    weights = bare_weights(x, *_shared_projections(block))
    if weights is None or class_name(shared.act_fn) != class_name(own.act_fn):
        return None
    share, gate, up, down = weights
    routers = joined([router.weight, share])
    first, second = joined([own.gate_up_proj, gate, up]), joined([own.down_proj, down])
    if routers is None or first is None or second is None:
        return None
    count, logits = len(routers), dense.multiply(x, routers)  # cuBLAS is slow for an odd count
    banks = first.view(count, -1, x.shape[1]), second.view(count, x.shape[1], -1)
    routing = moe.Router(
        logits[:, :-1],
        router.top_k,
        renormalize=getattr(router, "norm_topk_prob", True),
        shared_weight=1.0,
        shared_logits=logits[:, -1],
    )
    return moe.layer(x, moe.Experts(*banks, moe.Gate("gate_first")), routing)


def forward(block: Any, packs: Packs, hidden_states: Tensor) -> Any:
    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    if _is_qwen(block) and (whole := _with_shared_expert(block, x)) is not None:
        return whole.view(hidden_states.shape)
    router = _router(block)
    if is_intercepted(router):  # That is how transformers records its logits.
        logits, weights, ids = router(x)
    else:
        logits = linear(x, router.weight, getattr(router, "bias", None))
        renormalize = getattr(router, "norm_topk_prob", True)
        weights, ids, _ = moe.route(logits, router.top_k, renormalize=renormalize)
    out = moe.layer(x, _experts(block, packs), (weights, ids), all_experts=router.num_experts)
    if not _is_qwen(block):
        return out.view(hidden_states.shape), weights if packs is None else logits
    out = torch.addcmul(out, block.shared_expert_gate(x).sigmoid(), block.shared_expert(x))
    return out.view(hidden_states.shape)


def _experts(block: Any, packs: Packs) -> moe.Experts:
    own = block.experts
    if not _is_qwen(block):
        gate_up, down = (own.gate_up_proj.mT, own.down_proj.mT) if packs is None else packs
        gate = moe.Gate("interleaved", own.alpha, own.limit, 1.0)
        return moe.Experts(gate_up, down, gate, own.gate_up_proj_bias, own.down_proj_bias)
    if own.gate_up_proj.dtype != torch.float8_e4m3fn:
        return moe.Experts(own.gate_up_proj, own.down_proj, moe.Gate("gate_first"))
    return moe.Experts(
        gemm.Quantized("fp8", own.gate_up_proj, own.gate_up_proj_scale_inv, block_rows=128),
        gemm.Quantized("fp8", own.down_proj, own.down_proj_scale_inv, block_rows=128),
        moe.Gate("gate_first"),
    )


def _is_qwen(block: Any) -> bool:
    return "shared_expert" in block._modules


def _router(block: Any) -> Any:
    return block.gate if _is_qwen(block) else block.router
