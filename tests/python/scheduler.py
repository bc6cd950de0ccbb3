"""The host's side of a serving engine, driven by a seed: which tokens run, and in which slots."""

import random
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import NamedTuple

SLOTS = 44
SEATS = 8  # requests that run at once
DRAFTS = 4  # the most tokens of a request that one step verifies
CHECKPOINTS = 2  # the most that one chunk saves
VOCABULARY = 1024  # token 0 is padding
LONGEST = 1400
BUDGET = 640  # tokens in a step
DECODES = 4  # the rows that a mixed batch keeps for them


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, then those that were accepted
    limit: int  # the length at which it ends
    seat: int = -1
    slots: list[int] = field(default_factory=list)
    column: int = 0  # which of them holds its state
    source: int | None = None  # the cached prefix's slot, until its first chunk has run
    first: int = 0  # tokens that the prefix spared it
    done: int = 0


class Row(NamedTuple):
    """One sequence of a batch. Without a request it is padding."""

    tokens: list[int]
    request: Request | None = None
    positions: tuple[int | None, ...] = ()  # of each token in its request; None if it is rejected
    read: int | None = None  # None for a request that starts from nothing
    column: int = 0
    parents: tuple[int, ...] = ()
    accepted: int = 0  # the last accepted token, from 1
    checkpoints: tuple[tuple[int, int], ...] = ()  # after how many tokens, and to which slot


class Step(NamedTuple):
    kind: str  # "decode", "verify" or "mixed"
    rows: list[Row]
    decodes: int = 0


class Scheduler:
    def __init__(self, seed, *, slot_per_draft):
        """With a slot for each draft, as in vLLM, slot 0 is reserved and drafts form chains."""
        self.rng = random.Random(seed)
        self.slot_per_draft = slot_per_draft
        self.free = list(range(slot_per_draft, SLOTS if slot_per_draft else SLOTS // 2))
        self.seats = list(range(SEATS))
        self.waiting = deque()
        self.running = []
        self.prefixes = {}  # by slot, oldest first
        self.events = Counter()

    def next_step(self):
        if self.rng.random() < 0.12 and len(self.waiting) < 4:
            self._arrive()
        while self.waiting and self.seats:
            self._admit(self.waiting.popleft())
        self.rng.shuffle(self.running)
        prompts = [r for r in self.running if r.done < len(r.tokens)]
        others = [r for r in self.running if r.done == len(r.tokens) and self.rng.random() < 0.9]
        # Only a verify can find a state that the last one left in a later column.
        decodable = [r for r in others if r.column == 0]
        if prompts and self.rng.random() < 0.6:
            return self._mixed(decodable[:DECODES], prompts)
        if self.rng.random() < 0.5:
            return Step("decode", self._padded([self._decode(r) for r in decodable], 1, 1))
        return Step("verify", self._padded([self._verify(r) for r in others], 0, DRAFTS))

    def leaving(self, *, everyone=False):
        """Yields the requests that end or are evicted after a step, and then frees their slots."""
        for request in list(self.running):
            ends = everyone or request.done >= request.limit
            if not request.done or request.source is not None:
                continue
            if ends or self.rng.random() < 0.005:
                yield request
                self.events["finished" if ends else "evicted"] += 1
                self.running.remove(request)
                self.seats.append(request.seat)
                self.free += request.slots
                if not ends:
                    self.waiting.append(Request(request.tokens, request.limit))

    def _new_tokens(self, count):
        return self.rng.choices(range(1, VOCABULARY), k=count)

    def _arrive(self):
        length = self.rng.randint(1, self.rng.choice([3, 40, 40, 150, 150, 700]))
        shared = [tokens for tokens in self.prefixes.values() if len(tokens) < 600]
        prefix = self.rng.choice(shared) if shared and self.rng.random() < 0.3 else []
        tokens = prefix + self._new_tokens(length)
        self.waiting.append(Request(tokens, len(tokens) + self.rng.randint(0, 80)))

    def _admit(self, request):
        count = DRAFTS if self.slot_per_draft else 1
        self._make_room(count)
        request.seat, request.slots = self.seats.pop(), [self._take() for _ in range(count)]
        for slot, prefix in self.prefixes.items():
            fits = request.done < len(prefix) < len(request.tokens)
            if fits and request.tokens[: len(prefix)] == prefix:
                request.source, request.first, request.done = slot, len(prefix), len(prefix)
        self.events["resumed from a checkpoint"] += request.source is not None
        self.running.append(request)

    def _make_room(self, count, busy=()):
        pinned = {*busy, *(request.source for request in self.running)}
        for slot in [slot for slot in self.prefixes if slot not in pinned]:
            if len(self.free) < count:
                del self.prefixes[slot]
                self.free.append(slot)

    def _take(self):
        return self.free.pop(self.rng.randrange(len(self.free)))

    def _padding(self, shortest, longest):
        self.events["padding"] += 1
        return Row([0] * self.rng.randint(shortest, longest))

    def _padded(self, rows, shortest, longest, sizes=(2, 4, SEATS + 2)):
        size = min(size for size in sizes if size >= len(rows))
        while len(rows) < size:
            rows.insert(self.rng.randint(0, len(rows)), self._padding(shortest, longest))
        return rows

    def _decode(self, request):
        request.tokens += self._new_tokens(1)
        request.done += 1
        self.events["decoded"] += 1
        return Row(request.tokens[-1:], request, (request.done - 1,), request.slots[0])

    def _verify(self, request):
        tokens = self._new_tokens(self.rng.randint(1, DRAFTS))
        parents = [-1] + [
            t - 1 if self.slot_per_draft else self.rng.randrange(t) for t in range(1, len(tokens))
        ]
        path = [self.rng.randrange(len(tokens))]
        while path[0]:
            path.insert(0, parents[path[0]])
        positions = [
            request.done + path.index(t) if t in path else None for t in range(len(tokens))
        ]
        column = request.column
        request.tokens += [tokens[t] for t in path]
        request.done += len(path)
        request.column = path[-1] if self.slot_per_draft else 0
        self.events.update(accepted=len(path), rejected=len(tokens) - len(path))
        return Row(tokens, request, positions, request.slots[column], column, parents, path[-1] + 1)

    def _mixed(self, decoding, prompts):
        rows = self._padded([self._decode(r) for r in decoding], 1, 1, (0, DECODES))
        decodes, room = len(rows), self.rng.choice([16, 64, 64, BUDGET]) - len(rows)
        busy = [request.source for request in prompts]
        for request in prompts:
            length = min(len(request.tokens) - request.done, room)
            if length:
                rows.append(self._chunk(request, length, busy))
                room -= length
        while len(rows) < decodes + SEATS:
            padding = self._padding(0, min(room, 3))
            rows.insert(self.rng.randint(decodes, len(rows)), padding)
            room -= len(padding.tokens)
        return Step("mixed", rows, decodes)

    def _chunk(self, request, length, busy):
        begin, end = request.done, request.done + length
        read = request.slots[0] if begin and request.source is None else request.source
        checkpoints = []
        count = self.rng.choice([0, 0, 1, CHECKPOINTS])
        for position in sorted(self.rng.sample(range(length + 1), count)):
            self._make_room(1, busy)
            if self.free:
                busy.append(slot := self._take())
                self.prefixes[slot] = request.tokens[: begin + position]
                checkpoints.append((position, slot))
        request.source, request.done = None, end
        self.events["chunked"] += end < len(request.tokens)
        tokens = request.tokens[begin:end]
        return Row(tokens, request, range(begin, end), read, checkpoints=checkpoints)
