"""Runs a gated MLP on the NVFP4 tensors of a checkpoint, and reads them back."""

import torch
from torch import nn
from torch.nn.functional import silu

from dropforge import gemm, weights
from dropforge.linear import Linear

device = "cuda" if torch.cuda.is_available() else "cpu"
hidden, inner = 512, 1536
torch.manual_seed(0)

# A stand-in for safetensors.torch.load_file, with the names that compressed-tensors uses.
checkpoint: dict[str, torch.Tensor] = {}
decoded = {}
for name in ("gate", "up", "down"):
    shape = (hidden, inner) if name == "down" else (inner, hidden)
    q = gemm.quantize(torch.randn(shape) * 0.02, "nvfp4")
    checkpoint |= weights.export(gemm.pack(q), f"mlp.{name}_proj", "compressed_tensors")
    decoded[name] = gemm.dequantize(q, dtype=torch.float32).to(device)

mlp = nn.Sequential(
    Linear.from_checkpoint(checkpoint, "mlp.gate_proj", up="mlp.up_proj"),
    down := Linear.from_checkpoint(checkpoint, "mlp.down_proj"),
).to(device)

x = torch.randn(2, 5, hidden, device=device).bfloat16()
y = mlp(x).float()

gate, up = x.float() @ decoded["gate"].T, x.float() @ decoded["up"].T
wanted = (silu(gate) * up) @ decoded["down"].T
difference = (y - wanted).norm() / wanted.norm()
print(f"on {device}, the MLP differs from fp32 on decoded weights by {difference:.1e}")

for name, tensor in weights.export(down.weight, "mlp.down_proj", "compressed_tensors").items():
    same = torch.equal(tensor.cpu().view(torch.uint8), checkpoint[name].view(torch.uint8))
    print(f"{name} comes back {'unchanged' if same else 'CHANGED'}")
