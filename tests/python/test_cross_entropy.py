"""dropforge.rowwise.cross_entropy."""

import math

import pytest
import torch

from attending import nans, randn
from dropforge.rowwise import Projection, cross_entropy
from mixture import compiled, replay
from narrow import assert_same_bits
from reference import ints
from rowing import LAYOUTS, assert_losses, every_dtype, labels_for, losses

every_reduction = pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
# Smoothing takes the kernel that has every option.
both_kernels = pytest.mark.parametrize("smoothing", [0.0, 0.1])


@every_dtype
@both_kernels
@pytest.mark.parametrize("classes", [1, 3, 8, 9, 100, 1023, 4097, 50257, 262144])
def test_any_vocabulary(device, dtype, classes, smoothing):
    logits = 3 * randn(9, classes, device=device, dtype=dtype)
    before, labels = logits.clone(), labels_for(logits)
    labels[2], labels[4] = 0, classes - 1
    loss = cross_entropy(logits, labels, reduction="none", smoothing=smoothing)
    assert_losses(loss, losses(logits, labels, reduction="none", smoothing=smoothing)[0])
    assert_same_bits(logits, before)


@every_reduction
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("weighted", [False, True])
def test_every_option_on_shifted_views(device, reduction, layout, weighted):
    logits = LAYOUTS[layout](4 * randn(3, 12, 1001, device=device))[:, :-1]
    labels = ints([[0] * 12] * 3, device)[:, 1:].copy_(labels_for(logits))
    weights = torch.rand(2002, device=device)[::2] if weighted else None
    shape = labels.shape if reduction == "none" else ()
    z_loss, accuracy = nans(2, *shape, device=device, dtype=torch.float32)
    predictions = torch.full_like(labels, 7, dtype=torch.int64)
    options = {"reduction": reduction, "smoothing": 0.2, "z_scale": 1e-2}
    loss = cross_entropy(
        logits,
        labels,
        class_weights=weights,
        logit_scale=0.5,
        softcap=30.0,
        z_loss=z_loss,
        accuracy=accuracy,
        predictions=predictions,
        **options,
    )
    wanted, wanted_z = losses(30 * (logits.double() / 60).tanh(), labels, weights, **options)
    assert_losses(loss, wanted)
    assert_losses(z_loss, wanted_z)
    assert torch.equal(predictions, torch.where(labels == -100, -1, logits.argmax(-1)))
    hits = (predictions == labels).double()
    assert_losses(accuracy, hits if reduction == "none" else hits[labels != -100].mean())


@every_reduction
@pytest.mark.parametrize("rows", [4, 5000])
def test_weights_and_the_z_loss_on_the_plain_kernel(device, reduction, rows):
    logits, weights = torch.randn(rows, 3, device=device), torch.rand(3, device=device).half()
    labels = labels_for(logits)
    loss = cross_entropy(logits, labels, class_weights=weights, reduction=reduction, z_scale=0.5)
    assert_losses(loss, losses(logits, labels, weights, reduction, z_scale=0.5)[0])


@pytest.mark.parametrize("cap", [0.5, 30.0, 64.0, 1e4])
@pytest.mark.parametrize("size", [1e-6, 1.0, 100.0])
def test_any_cap_on_logits_of_any_size(device, cap, size):
    logits = size * randn(9, 1001, device=device, dtype=torch.float32)
    labels, capped = labels_for(logits), cap * (logits.double() / cap).tanh()
    loss = cross_entropy(logits, labels, reduction="none", softcap=cap)
    assert_losses(loss, losses(capped, labels, reduction="none")[0])


def test_a_cap_keeps_the_order_of_tiny_logits(device):
    logits = 1e-7 * randn(9, 1001, device=device, dtype=torch.float32)
    labels = logits.argmax(-1)
    predictions = torch.empty_like(labels)
    cross_entropy(logits, labels, softcap=30.0, predictions=predictions)
    assert torch.equal(predictions, labels)


def test_an_ignore_index_past_the_vocabulary(device):
    logits, labels = torch.randn(6, 3, device=device), ints([0, 1, 255, 0, 1, 2], device)
    logits[2] = math.nan
    loss = cross_entropy(logits, labels, ignore_index=255, reduction="none")
    assert loss[2] == 0
    assert_losses(loss, losses(logits, labels.where(labels != 255, -100), reduction="none")[0])


@both_kernels
@pytest.mark.parametrize("label", [-1, 40, (1 << 32) + 1, -(1 << 63)])
def test_a_label_out_of_range_shows_as_nan(device, label, smoothing):
    logits, labels = torch.randn(3, 40, device=device), ints([1, label, 39], device, torch.int64)
    options = {"class_weights": torch.ones(40, device=device), "smoothing": smoothing}
    loss = cross_entropy(logits, labels, reduction="none", **options)
    assert loss.isnan().tolist() == [False, True, False]
    assert cross_entropy(logits, labels, **options).isnan()


@pytest.mark.parametrize("rows", [0, 3])
@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_no_row_counts(device, rows, reduction):
    loss, z_loss, accuracy = results = nans(3, device=device)
    labels = ints([-100] * rows, device)
    options = {"reduction": reduction, "z_loss": z_loss, "accuracy": accuracy, "z_scale": 1.0}
    cross_entropy(nans(rows, 5, device=device), labels, loss=loss, **options)
    assert results.tolist() == [0, 0, 0]


@both_kernels
@pytest.mark.parametrize("offset", [-1e6, 1e6])
def test_an_offset_costs_no_accuracy(device, offset, smoothing):
    logits = 3 * torch.randn(8, 5000, device=device) + offset
    labels, options = labels_for(logits), {"reduction": "none", "smoothing": smoothing}
    assert_losses(cross_entropy(logits, labels, **options), losses(logits, labels, **options)[0])


@every_dtype
def test_masked_and_broken_logits_do_what_they_do_in_pytorch(device, dtype):
    logits = randn(7, 3000, device=device, dtype=dtype)
    logits[0, :2900], logits[1, 2950], logits[2] = -math.inf, -math.inf, -math.inf
    logits[3, 5], logits[4, 5] = math.nan, math.inf
    logits[5, :2900], logits[6] = (torch.finfo(dtype).min,) * 2
    labels = ints([2950] * 7, device, torch.int64)
    wanted = torch.nn.functional.cross_entropy(logits.double(), labels, reduction="none")
    assert_losses(cross_entropy(logits, labels, reduction="none"), wanted)


def test_the_first_of_equal_logits_is_predicted(device):
    logits = torch.zeros(4, 70001, dtype=torch.bfloat16, device=device)
    logits[1, 70000], logits[2, 4095::4096], logits[3, [9, 8, 40000]] = 1, 1, 1
    for label in (0, 8, 9, 8191):
        predictions = ints([7] * 4, device, torch.int64)
        cross_entropy(logits, ints([label] * 4, device), predictions=predictions)
        assert predictions.tolist() == [0, 70000, 4095, 8]


def test_rows_on_both_sides_of_2_to_the_31(device):
    logits = torch.empty(16745, 128256, dtype=torch.bfloat16, device=device)
    labels = torch.full((16745,), -100, device=device)
    logits[-2:], labels[-2:] = randn(2, 128256, device=device), 128255
    assert_losses(cross_entropy(logits, labels), losses(logits[-2:], labels[-2:])[0])


@every_dtype
@every_reduction
@pytest.mark.parametrize("chunk_rows", [1, 16, 1024])
def test_a_projection_is_scored_in_chunks(device, dtype, reduction, chunk_rows):
    # Small integers, so that the logits are the same in every dtype and order of summation.
    hidden, weight = (torch.randint(-1, 2, (n, 64), device=device).to(dtype) for n in (37, 1003))
    bias = torch.randint(-3, 4, (1003,), device=device).float()
    logits = hidden.double() @ weight.double().T + bias
    labels, options = labels_for(logits), {"reduction": reduction, "smoothing": 0.1}
    predictions = torch.empty_like(labels)
    projection = Projection(hidden, weight, bias, chunk_rows)
    loss = cross_entropy(projection, labels, predictions=predictions, **options)
    assert_losses(loss, losses(logits, labels, **options)[0])
    assert torch.equal(predictions, torch.where(labels == -100, -1, logits.argmax(-1)))


def test_a_projection_of_no_rows(device):
    projection = Projection(randn(0, 64, device=device), randn(9, 64, device=device))
    assert cross_entropy(projection, ints([], device)) == 0


@pytest.mark.parametrize("mode", ["graph", pytest.param("inductor", marks=pytest.mark.inductor)])
def test_captured_and_compiled_calls_count_their_rows_anew(device, mode):
    hidden, weight = randn(20, 64, device=device), randn(300, 64, device=device)
    logits, labels = randn(20, 300, device=device), ints([0] * 20, device)

    def both(labels):
        return cross_entropy(logits, labels), cross_entropy(Projection(hidden, weight), labels)

    def change():
        labels.random_(300)[: torch.randint(19, ())] = -100

    both(labels)
    function = both if mode == "graph" else compiled(both, mode)
    for plain, fused in replay(
        device if mode == "graph" else "cpu", lambda: function(labels), change
    ):
        assert_losses(plain, losses(logits, labels)[0])
        assert fused == both(labels)[1]


LOGITS, LABELS = torch.zeros(4, 3), torch.zeros(4, dtype=torch.int64)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"logits": LOGITS.long()}, "logits: expected dtype"),
        ({"logits": LOGITS[:, :0]}, "logits: expected 1 to 1073741824 classes, got 0"),
        ({"labels": LABELS[:3]}, r"labels: expected shape \[4\], got \[3\]"),
        ({"labels": LABELS.float()}, "labels: expected dtype int32 or int64"),
        ({"class_weights": LOGITS[:, 0]}, r"class_weights: expected shape \[3\]"),
        ({"reduction": "none"}, r"loss: expected shape \[4\], got \[\]"),
        ({"reduction": "batchmean"}, "reduction: .*batchmean"),
        ({"z_loss": LOGITS[:, 0]}, r"z_loss: expected shape \[\]"),
        ({"predictions": LABELS.int()}, "predictions: expected dtype int64"),
        ({"smoothing": 1.5}, "smoothing: expected 0 to 1"),
        ({"smoothing": math.nan}, "smoothing: expected 0 to 1"),
        ({"softcap": -1.0}, "softcap: expected a finite number, at least 0"),
        ({"logit_scale": 0.0}, "logit_scale: expected a positive number"),
        ({"logits": Projection(LOGITS[None], LOGITS)}, "hidden: expected 2 axes"),
        ({"logits": Projection(LOGITS, None)}, "logits.weight: expected a tensor, got None"),
        ({"logits": Projection(LOGITS, LOGITS.mT)}, "weight: expected shape"),
        ({"logits": Projection(LOGITS, LOGITS.half())}, "weight: expected dtype float32"),
        ({"logits": Projection(LOGITS, LOGITS, LOGITS[0])}, r"bias: expected shape \[4\]"),
        ({"logits": Projection(LOGITS, LOGITS, chunk_rows=0)}, "chunk_rows: expected 1 to"),
    ],
)
def test_refusals(changes, message):
    loss = torch.tensor(math.nan)
    with pytest.raises(ValueError, match=f"^rowwise.cross_entropy: {message}"):
        cross_entropy(**{"logits": LOGITS, "labels": LABELS, "loss": loss} | changes)
    assert loss.isnan()
