"""The exports of the row-wise operators, and their registration as PyTorch operators."""

from dropforge import _native

activate = _native.operator(
    "rowwise_activate",
    "rowwise.activate",
    {
        "x": "Tensor",
        "up": "Tensor?",
        "out": "Tensor(a!)",
        "activation": "str",
        "x_scale": "float",
        "out_scale": "float",
        "limit": "float?",
        "up_offset": "float",
    },
)

rms_norm = _native.operator(
    "rowwise_rms_norm",
    "rowwise.rms_norm",
    {
        "x": "Tensor",
        "out": "Tensor(a!)",
        "residual": "Tensor?",
        "sum_out": "Tensor(b!)?",
        "weight": "Tensor?",
        "scale": "Tensor?",
        "shift": "Tensor?",
        "eps": "float",
        "weight_offset": "float",
        "round_sum": "bool",
        "round_normalized": "bool",
    },
)

cross_entropy = _native.operator(
    "rowwise_cross_entropy",
    "rowwise.cross_entropy",
    {
        "logits": "Tensor",
        "weight": "Tensor?",
        "bias": "Tensor?",
        "chunk_rows": "SymInt?",
        "labels": "Tensor",
        "loss": "Tensor(a!)",
        "z_loss": "Tensor(b!)?",
        "accuracy": "Tensor(c!)?",
        "predictions": "Tensor(d!)?",
        "class_weights": "Tensor?",
        "reduction": "str",
        "ignore_index": "SymInt",
        "smoothing": "float",
        "z_scale": "float",
        "logit_scale": "float",
        "softcap": "float",
    },
)
