"""The exports of the grouped products, and their registration as PyTorch operators."""

from dropforge import _native, _operands

_OPERANDS = _operands.schema("a") | _operands.schema("b") | {"out": "Tensor(a!)"}
_GROUPS = {
    "groups": "str",
    "groups.index": "Tensor",
    "groups.experts": "Tensor?",
    "groups.total": "Tensor?",
    "groups.parameter": "int?",
    "groups.top_k": "int?",
    "groups.first_expert": "int?",
}
_OPTIONS = {"quantize": "str?", "backend": "str"}

multiply = _native.operator(
    "grouped_multiply",
    "grouped.multiply",
    {
        **_OPERANDS,
        **_GROUPS,
        "bias": "Tensor?",
        "gated": "bool",
        **_operands.GATE,
        "input_weights": "Tensor?",
        "expected_rows": "SymInt",
        **_OPTIONS,
    },
)
# The export takes these once for each product, and PyTorch's operator takes one product.
multiply_list = _native.operator(
    "grouped_multiply_list",
    "gemm.multiply",
    {**_OPERANDS, "bias": "Tensor?", "gated": "bool", **_OPTIONS},
)
suitable_block_size = _native.load("grouped_suitable_block_size", "grouped.suitable_block_size", [])
