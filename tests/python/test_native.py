"""The two ways into the library: borrowing Python's values, and TVM-FFI's conversion of them."""

import sys
import threading
import time
from contextlib import suppress
from fractions import Fraction

import pytest
import torch

from dropforge import _native, gdn
from reference import check, inputs, ints, pool


class Word(str):
    pass


def batch(device):
    return inputs(2, device) | {"state": pool(3, device), "state_indices": ints([2, 0], device)}


def is_converted(args):
    """Checks a decode, and says whether it went through TVM-FFI's conversion."""
    entered = set()

    def watch(frame, event, _):
        if event == "call" and frame.f_code.co_filename == _native.__file__:
            entered.add(frame.f_code.co_name)

    sys.setprofile(watch)
    try:
        check(gdn.decode, args, decode=True)
    finally:
        sys.setprofile(None)
    return "general" in entered


def test_plain_values_and_parameters_are_borrowed(device):
    a_log = torch.nn.Parameter(torch.randn(4, device=device))
    options = {"decay_form": "raw", "beta_form": "twice_sigmoid", "scale": 2, "l2_norm": True}
    assert not is_converted(batch(device) | options | {"a_log": a_log, "null_slot": 0})


def test_other_values_are_converted(device):
    assert is_converted(batch(device) | {"beta_form": Word("twice_sigmoid")})


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"decay_form": "log\0"}, ValueError, "decay_form: expected one of"),
        ({"decay_form": "\ud800"}, UnicodeEncodeError, "surrogates"),
        # TVM-FFI 0.1.11 refuses it, and 0.1.16 passes it on as a type of its own.
        ({"null_slot": 1 << 64}, (OverflowError, ValueError), "too large|null_slot: expected an"),
        ({"scale": torch.ones(())}, ValueError, r"scale: expected a number, got Tensor"),
    ],
)
def test_what_cannot_be_borrowed_is_refused(device, changes, error, message):
    with pytest.raises(error, match=message):
        gdn.decode(**batch(device) | changes)


@pytest.mark.parametrize(
    "scale", [0.5, Fraction(1, 2), float("inf")], ids=["borrowed", "converted", "refused"]
)
def test_a_call_keeps_no_reference(device, scale):
    word = b"sigmoid".decode()  # Python's attribute cache takes and drops the interned one.
    args = batch(device) | {"scale": scale, "beta_form": word}
    before = [sys.getrefcount(x) for x in args.values()]
    for _ in range(3):
        with suppress(ValueError):
            gdn.decode(**args)
    assert [sys.getrefcount(x) for x in args.values()] == before


def test_other_threads_run_during_a_call():
    args = inputs(2048, "cpu")
    args["out"] = torch.empty_like(args["v"])
    ticks, done = [], threading.Event()

    def tick():
        while not done.wait(1e-4):
            ticks.append(None)

    # Under so long an interval, a thread gets the GIL only when it is given up.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)
    thread = threading.Thread(target=tick)
    thread.start()
    try:
        ticks.clear()
        deadline = time.monotonic() + 10
        while not ticks and time.monotonic() < deadline:
            gdn.prefill(**args)
        assert ticks
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)
