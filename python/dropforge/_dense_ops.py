"""The exports of the dense product and the MLP, and their registration as PyTorch operators."""

from dropforge import _native

_OPTIONS = {"activation": "str", "max_sms": "SymInt", "backend": "str"}

multiply = _native.operator(
    "dense_multiply",
    "dense.multiply",
    {
        "a": "Tensor",
        "b": "Tensor",
        "out": "Tensor(a!)",
        "bias": "Tensor?",
        "alpha": "float",
        "beta": "float",
        "gate": "Tensor?",
        **_OPTIONS,
    },
)

mlp = _native.operator(
    "dense_mlp",
    "dense.mlp",
    {
        "x": "Tensor",
        "gate": "Tensor",
        "up": "Tensor",
        "down": "Tensor",
        "out": "Tensor(a!)",
        **_OPTIONS,
    },
)
