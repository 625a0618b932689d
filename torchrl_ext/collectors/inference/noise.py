"""Keeping each worker's noise its own, whichever workers happen to share a call."""

from __future__ import annotations

import gc
import pickle
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from torchrl_ext._private import TorchDispatchMode, schema_of
from torchrl_ext.collectors.tracing.graph import aten, found_in

# In these, no row of the result depends on another. Those that go by vector take one of one dimension as a row.
_IN_PLACE = {aten.normal_, aten.uniform_, aten.exponential_, aten.random_, aten.bernoulli_, aten.cauchy_}
_BY_ELEMENT = {aten.rand, aten.randn, aten.randint, aten.rand_like, aten.randn_like, aten.randint_like, aten.normal}
_BY_ELEMENT |= {aten.bernoulli, aten.poisson, aten.binomial, aten._standard_gamma, *_IN_PLACE}
_BY_VECTOR = {aten.multinomial, aten._sample_dirichlet}
_DRAWS = _BY_ELEMENT | _BY_VECTOR  # any other goes on from the latest seed
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)  # whose draws torch does not see


class Generators:
    """Those of Python and numpy that this process has, wherever a policy keeps them."""

    def __init__(self) -> None:
        self._found = [own for own in gc.get_objects() if type(own) in GENERATORS]

    def state(self) -> bytes:
        return pickle.dumps((random.getstate(), np.random.get_state(), self._found))

    def draws_in(self, call: Callable[[], Any]) -> set[tuple[str, int]]:
        """The name and size of each draw that the call makes. One that is not torch's counts as one number."""
        before = self.state()
        with torch.compiler.set_stance("force_eager"), _Draws() as draws:
            call()
        return draws.seen if self.state() == before else {("numpy or Python", 1)}


class _Draws(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[tuple[str, int]] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()):
            self.seen.add((str(op), next(found_in(result, torch.Tensor)).numel()))
        return result


class NoiseByWorker(TorchDispatchMode):
    """Makes each of torch's draws in parts, one for each worker's rows, from the seed that this worker sent.

    The number of the draw is kept in the high bits of the generator's seed, so that it is put back with the
    generator's state, as the check of a trace does.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._parts: Sequence[tuple[int, int]] = ()
        self._generators = [torch.default_generator]

    @property
    def draws(self) -> int:
        return torch.initial_seed() >> 32

    def begin(self, parts: Sequence[tuple[int, int]], device: torch.device | None, draws: int = 0) -> None:
        """Each part is a number of rows, and their seed."""
        self._parts, self._generators = parts, [torch.default_generator]
        if device and device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[torch.empty(0, device=device).device.index])
        self._seed(draws, parts[0][1])

    def _seed(self, draws: int, seed: int) -> None:
        for generator in self._generators:
            generator.manual_seed(draws << 32 | hash((draws, seed)) & 0xFFFFFFFF)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(op, "overloadpacket", None) not in _DRAWS or kwargs.get("generator"):
            return op(*args, **kwargs)
        draws, parts = self.draws + 1, self._parts
        pieces = _split(op, args, kwargs, [rows for rows, _ in parts]) if len(parts) > 1 else None
        if pieces is None:
            self._seed(draws, parts[0][1])
            return op(*args, **kwargs)
        results = []
        for (_, seed), piece in zip(parts, pieces):
            self._seed(draws, seed)
            results.append(op(*piece, **kwargs))
        return args[0] if op.overloadpacket in _IN_PLACE else torch.cat(results)


def _split(op: Any, args: Any, kwargs: Any, rows: list[int]) -> list[Sequence[Any]] | None:
    """The arguments of each part's draw; None if the first dimension of this one is not the rows."""
    kind = op.overloadpacket
    if any(map(torch.is_tensor, kwargs.values())):
        return None
    sized: dict[int, Any] = {i: arg.shape for i, arg in enumerate(args) if torch.is_tensor(arg) and arg.ndim}
    sized |= {i: tuple(args[i]) for i, own in enumerate(schema_of(op).arguments) if own.name == "size"}
    shape: Any = next(iter(sized.values()), ())
    if len(set(sized.values())) != 1 or len(shape) <= (kind in _BY_VECTOR) or shape[0] % sum(rows):
        return None
    sizes = [own * shape[0] // sum(rows) for own in rows]
    columns: list[Sequence[Any]] = [[arg] * len(rows) for arg in args]
    for i in sized:
        columns[i] = args[i].split_with_sizes(sizes) if torch.is_tensor(args[i]) else [[n, *shape[1:]] for n in sizes]
    return list(zip(*columns))
