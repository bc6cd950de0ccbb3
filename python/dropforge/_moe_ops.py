"""The exports of the mixture of experts, and their registration as PyTorch operators."""

from dropforge import _native, _operands

_ROUTER = {
    "score": "str",
    "bias": "Tensor?",
    "groups": "int",
    "top_groups": "int",
    "renormalize": "bool",
    "scale": "float",
    "shared_weight": "float?",
    "is_padding": "Tensor?",
    "shared_logits": "Tensor?",
}
_ROUTE_ARGS = {"logits": "Tensor", "weights": "Tensor(a!)", "ids": "Tensor(b!)", **_ROUTER}
_ALIGNMENT = {
    "experts": "SymInt",
    "block_size": "int",
    "slots": "Tensor(c!)",
    "block_experts": "Tensor(d!)",
    "total": "Tensor(e!)",
    "expert_map": "Tensor?",
    "drop_absent": "bool",
    "kept": "Tensor(f!)?",
}
_OPERANDS = {
    **_operands.schema("x"),
    **_operands.schema("gate_up"),
    **_operands.schema("down"),
    **_operands.GATE,
    "gate_up_bias": "Tensor?",
    "down_bias": "Tensor?",
    "quantize": "str?",
    "out": "Tensor(a!)",
}
_LAYER_ARGS = {
    **_OPERANDS,
    "expert_map": "Tensor?",
    "first_expert": "int",
    "all_experts": "int",
    "weigh_inputs": "bool",
    "backend": "str",
}

route = _native.operator("moe_route", "moe.route", _ROUTE_ARGS)
route_and_align = _native.operator("moe_route_and_align", "moe.route", _ROUTE_ARGS | _ALIGNMENT)
align = _native.operator("moe_align", "moe.align", {"ids": "Tensor", **_ALIGNMENT})
layer = _native.operator(
    "moe_layer", "moe.layer", _LAYER_ARGS | {"weights": "Tensor", "ids": "Tensor"}
)
routed_layer = _native.operator(
    "moe_routed_layer", "moe.layer", {**_LAYER_ARGS, "logits": "Tensor", "top_k": "int", **_ROUTER}
)
masked_layer = _native.operator(
    "moe_masked_layer",
    "moe.masked_layer",
    _OPERANDS | {"counts": "Tensor", "expected_rows": "SymInt", "backend": "str"},
)
