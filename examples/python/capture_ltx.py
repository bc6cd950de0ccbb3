"""Captures the attention of a small LTX video transformer, with seeded weights.

The model passes its text mask to every cross-attention. For a prompt that fills its length the
mask has no effect, so the call is recorded as plain attention; for a padded prompt it is kept.

Usage: python capture_ltx.py [DIR], with diffusers installed
"""

import sys
import tempfile
from pathlib import Path

import torch
from diffusers.models.transformers import transformer_ltx as ltx
from torch import Tensor

from dropforge import capture

DEFINITIONS = Path(__file__).parents[1] / "dataset/definitions/attention"
FRAMES, HEIGHT, WIDTH = 3, 4, 6  # of the latent video

Inputs = dict[str, Tensor]


def unmasked(query: Tensor, key: Tensor, value: Tensor) -> Inputs:
    return {"q": query, "k": key, "v": value}


def masked(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None) -> Inputs | None:
    if attn_mask is None:
        return None
    bias = attn_mask.expand(-1, query.shape[2], query.shape[1], -1)
    return {"q": query, "k": key, "v": value, "bias": bias}


OPERATORS = [
    capture.Operator(ltx, "dispatch_attention_fn", DEFINITIONS / "attention.json", unmasked),
    capture.Operator(ltx, "dispatch_attention_fn", DEFINITIONS / "attention_biased.json", masked),
]


def seeded_model() -> torch.nn.Module:
    torch.manual_seed(0)
    sizes = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 64}
    sizes |= {"in_channels": 16, "caption_channels": 32, "cross_attention_dim": 128}
    model: torch.nn.Module = ltx.LTXVideoTransformer3DModel.from_config(sizes)
    return model.bfloat16().eval()


@torch.no_grad()
def denoise(model: torch.nn.Module, words: int, length: int) -> Tensor:
    """One step, for a prompt of `words` tokens that is padded to `length`."""
    video = torch.randn(1, FRAMES * HEIGHT * WIDTH, 16).bfloat16()
    text = torch.randn(1, length, 32).bfloat16()
    mask = torch.arange(length)[None] < words
    sample: Tensor = model(video, text, torch.tensor([500]), mask, FRAMES, HEIGHT, WIDTH).sample
    return sample


def main(dataset: str) -> None:
    model = seeded_model()
    with capture.record(
        dataset, OPERATORS, model="LTXVideoTransformer3DModel", revision="seed 0"
    ) as recording:
        denoise(model, words=16, length=16)
        denoise(model, words=9, length=16)
    print(f"{dataset}: {len(recording.saved)} workloads, {recording.duplicates} duplicates")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if len(sys.argv) > 1 else scratch)
