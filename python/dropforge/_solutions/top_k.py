"""The top-k by PyTorch's own operators."""

from collections.abc import Callable

from torch import Tensor

from dropforge._worker.errors import skip_unless


def exact_top_k(scores: Tensor, lengths: Tensor | None, count: int) -> Callable[[], Tensor]:
    skip_unless(lengths is None and count <= scores.shape[1], "it takes k of every whole row")

    def call() -> Tensor:
        return scores.topk(count, sorted=False).indices.int().sort().values

    earliest = scores.argsort(dim=1, descending=True, stable=True)[:, :count].int().sort().values
    skip_unless(call().equal(earliest), "it takes others of the scores that tie")
    return call
