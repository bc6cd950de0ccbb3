"""A seeded simulation of serving, in each convention for drafts. On CUDA each step replays a graph.

Every request must match its own lone run, and pages that a step does not name must keep their bits.
"""

import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dropforge import gdn
from reference import FP32_BOUND, TENSOR_CORE_BOUND, assert_within
from scheduler import (
    BUDGET,
    CHECKPOINTS,
    DECODES,
    DRAFTS,
    LONGEST,
    SEATS,
    SLOTS,
    VOCABULARY,
    Scheduler,
)

STEPS = 10_000
KEY_HEADS, HEADS, WIDTH = 1, 2, 4
ROWS = DECODES + SEATS
PAGES = SLOTS + 3  # a guard on either side of the pool, and a last one for the engine's own litter
DISCARDED = SEATS * LONGEST  # the row of the log that takes rejected drafts and padding
NO_SLOT = [-1, -1, -9, SLOTS, 2**31 - 1]

# What the host sends for a step, at fixed addresses.
TABLES = {
    "tokens": (BUDGET,),
    "places": (BUDGET,),  # each token's row of the log
    "offsets": (ROWS + 1,),
    "read": (ROWS,),
    "write": (ROWS,),
    "continues": (ROWS,),
    "positions": (ROWS, CHECKPOINTS),
    "saves": (ROWS, CHECKPOINTS),
    "slots": (ROWS, DRAFTS),
    "previous": (ROWS,),  # how many tokens the last verify accepted
    "parents": (ROWS, DRAFTS),
    "seats": (ROWS,),
    "accepted": (ROWS,),
    "commits": (ROWS,),  # the page that takes the accepted token's snapshot
    "named": (PAGES,),
}
SIZES = [int(np.prod(shape)) for shape in TABLES.values()]


def tables_in(buffer):
    pieces = zip(TABLES.items(), buffer.split(SIZES), strict=True)
    return {name: piece.view(shape) for (name, shape), piece in pieces}


class Model:
    """One layer, whose projections are looked up by token. Those of padding are NaN."""

    def __init__(self, device):
        self.size, self.dtype = (128, torch.bfloat16) if device == "cuda" else (16, torch.float32)
        self.channels = (2 * KEY_HEADS + HEADS) * self.size
        self.widths = [self.channels, HEADS * self.size, HEADS, HEADS, 8 - 2 * HEADS]
        self.projections = torch.randn(VOCABULARY, sum(self.widths)).to(device, self.dtype)
        self.projections[0] = torch.nan
        self.weight = (0.5 * torch.randn(self.channels, WIDTH)).to(device, self.dtype)
        self.norm_weight = 0.5 + torch.rand(self.size, device=device)
        # The first head remembers for hundreds of tokens, so that a wrong state shows to the end.
        self.a_log = torch.linspace(-6, -1, HEADS, device=device)
        self.dt_bias = torch.randn(HEADS, device=device)

    def __call__(self, tokens, histories, states, windows=None, **args):
        qkv, z, a, b, _ = self.projections[tokens].split(self.widths, dim=-1)
        return gdn.layer(
            qkv,
            gdn.Conv(self.weight, histories, windows=windows),
            gdn.Norm(z.unflatten(-1, (HEADS, -1)), self.norm_weight),
            state=states,
            g=a,
            beta=b,
            a_log=self.a_log,
            dt_bias=self.dt_bias,
            decay_form="raw",
            beta_form="sigmoid",
            l2_norm=True,
            **args,
        )


class Engine:
    def __init__(self, device, convention):
        self.device, self.convention, self.rng = device, convention, random.Random(0)
        self.model = model = Model(device)
        self.null_slot = 0 if convention == "slots" else -1
        nans = lambda *shape, **options: torch.full(shape, torch.nan, device=device, **options)  # noqa: E731

        # A page holds a slot of both pools and a gap. vLLM lays a history out by token.
        size, channels = model.size, model.channels
        columns = WIDTH - 1 + (DRAFTS - 1) * (convention == "slots")
        lengths = [HEADS * size * size, columns * channels * model.dtype.itemsize // 4, 8]
        self.pages = nans(PAGES, sum(lengths))
        states, histories, _ = self.pages.split(lengths, dim=1)
        self.page_states = states.unflatten(1, (HEADS, size, size))
        histories = histories.view(model.dtype)
        if convention == "slots":
            self.page_histories = histories.unflatten(1, (columns, channels)).mT
        else:
            self.page_histories = histories.unflatten(1, (channels, columns))
        self.states, self.histories = self.page_states[1:-2], self.page_histories[1:-2]

        self.snapshots = nans(SEATS, DRAFTS, HEADS, size, size)
        self.windows = nans(SEATS, DRAFTS, channels, WIDTH - 1, dtype=model.dtype)
        self.journal = [
            nans(ROWS, DRAFTS, *shape) for shape in [[HEADS], [KEY_HEADS, size], [HEADS, size]]
        ]
        self.log = nans(DISCARDED + 1, HEADS, size, dtype=model.dtype)
        self.harmed_pages = torch.zeros(PAGES, dtype=torch.bool, device=device)
        self.dirty_padding = torch.zeros((), dtype=torch.bool, device=device)

        self.outbox = torch.zeros(sum(SIZES), dtype=torch.int32)
        self.inbox = self.outbox.to(device, copy=True)
        self.host = SimpleNamespace(**{n: x.numpy() for n, x in tables_in(self.outbox).items()})
        self.tables = tables_in(self.inbox)
        self.graphs = {}

    def run(self, step):
        count = len(step.rows)
        used = self._describe(step)
        self.inbox.copy_(self.outbox, non_blocking=True)
        tokens = {"decode": count, "verify": count * DRAFTS, "mixed": 64 if used <= 64 else BUDGET}
        shape = (step.kind, count, tokens[step.kind], step.decodes)
        if self.device == "cpu":
            self._launch(*shape)
            return
        if shape not in self.graphs:
            self.graphs[shape] = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graphs[shape]):
                self._launch(*shape)
        self.graphs[shape].replay()

    def _describe(self, step):
        """Fills the tables, and returns the number of tokens. What is not needed is left stale."""
        host, end = self.host, 0
        host.tokens[:], host.places[:], host.named[:-1], host.named[-1] = 0, DISCARDED, 0, 1
        for n, row in enumerate(step.rows):
            begin, end = end, end + len(row.tokens)
            host.offsets[n + 1] = end
            if row.request is None:
                self._describe_padding(n)
                continue
            slots, seat = row.request.slots, row.request.seat
            host.tokens[begin:end] = row.tokens
            host.places[begin:end] = [
                DISCARDED if position is None else seat * LONGEST + position
                for position in row.positions
            ]
            host.read[n], host.write[n] = slots[0] if row.read is None else row.read, slots[0]
            host.continues[n] = row.read is not None
            host.positions[n] = -1
            for c, (position, slot) in enumerate(row.checkpoints):
                host.positions[n, c], host.saves[n, c], host.named[1 + slot] = position, slot, 1
            host.slots[n], host.previous[n] = slots, row.column + 1
            host.parents[n, : len(row.parents)] = row.parents
            host.seats[n], host.accepted[n], host.commits[n] = seat, row.accepted, 1 + slots[0]
            for slot in slots[: len(row.tokens) if step.kind == "verify" else 1]:
                host.named[1 + slot] = 1
        return end

    def _describe_padding(self, n):
        """Its other entries stay as an earlier step left them, naming other requests' slots."""
        host, nothing = self.host, self.rng.choice([self.null_slot, *NO_SLOT])
        host.read[n], host.commits[n] = nothing, PAGES - 1
        if self.rng.random() < 0.5:
            host.slots[n] = nothing
        else:
            host.previous[n] = self.rng.choice([0, -1, DRAFTS + 1, 2**31 - 1])

    def _launch(self, kind, count, tokens, decodes):
        lengths = {"tokens": tokens, "places": tokens, "offsets": count + 1, "named": PAGES}
        x = SimpleNamespace(**{n: t[: lengths.get(n, count)] for n, t in self.tables.items()})
        before = self.pages.view(torch.int32).clone()
        layer = partial(
            self.model, histories=self.histories, states=self.states, null_slot=self.null_slot
        )
        if kind == "decode":
            out = layer(x.tokens[:, None], state_indices=x.read)[:, 0]
        elif kind == "verify":
            out = self._verify(partial(layer, x.tokens, offsets=x.offsets), x)
        else:
            out = layer(
                x.tokens,
                offsets=x.offsets,
                state_indices=x.read,
                final_state_indices=x.write,
                has_initial_state=x.continues.bool(),
                checkpoints=gdn.Checkpoints(x.positions, x.saves),
                decodes=decodes,
            )
        self.log[x.places] = out
        self.dirty_padding |= ((out != 0).flatten(1).any(1) & (x.tokens == 0)).any()
        self.harmed_pages |= (self.pages.view(torch.int32) != before).any(1) & (x.named == 0)

    def _verify(self, layer, x):
        if self.convention == "slots":
            return layer(drafts=gdn.Drafts(slots=x.slots, accepted=x.previous))
        layer = partial(layer, state_indices=x.read, update_state=False, windows=self.windows)
        drafts, chosen = gdn.Drafts(rows=x.seats, parents=x.parents), (x.seats, x.accepted - 1)
        if self.convention == "snapshots":
            out = layer(drafts=drafts._replace(states=self.snapshots))
            self.page_states[x.commits] = self.snapshots[chosen]
        else:
            journal = gdn.Journal(*(table[: len(x.read)] for table in self.journal))
            out = layer(drafts=drafts, journal=journal)
            gdn.commit(journal, x.accepted, self.states, state_indices=x.read, parents=x.parents)
        self.page_histories[x.commits] = self.windows[chosen]
        return out

    def check(self, request):
        """Against the accepted tokens, alone and in one call, in fp32 arithmetic."""
        tokens = torch.tensor(request.tokens[: request.done]).to(self.device)
        history = torch.zeros_like(self.histories[:1, :, : WIDTH - 1])
        state = torch.zeros_like(self.states[:1])
        out = self.model(tokens, history, state, backend="general")

        bound = TENSOR_CORE_BOUND if self.device == "cuda" else FP32_BOUND
        logged = self.log[request.seat * LONGEST :][request.first : request.done]
        assert_within(logged, out[request.first :], bound, (0, 2))
        assert_within(self.states[request.slots[request.column]], state[0], bound, (1, 2))
        kept = self.histories[request.slots[0], :, request.column :][:, : WIDTH - 1]
        assert torch.equal(kept, history[0])
        assert not self.harmed_pages.any(), "a page that no request named has changed"
        assert not self.dirty_padding, "a row of padding is not zero"


@pytest.mark.parametrize("convention", ["slots", "snapshots", "journal"])
def test_every_request_matches_its_lone_run(device, convention):
    """Drafts are kept in vLLM's slot for each, in SGLang's snapshots, or in a journal."""
    engine = Engine(device, convention)
    scheduler = Scheduler(convention, slot_per_draft=convention == "slots")
    for step in range(1, STEPS + 1):
        engine.run(scheduler.next_step())
        for request in scheduler.leaving(everyone=step == STEPS):
            engine.check(request)
    assert len(scheduler.events) == 8
    assert min(scheduler.events.values()) > 100, scheduler.events
