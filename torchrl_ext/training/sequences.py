"""Which steps of a `[batch, time]` sample a network has to see, and in what order.

A window is cut into sequences, one for each episode in it that has a learning step. Padding is left out.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from torchrl_ext._private import entries
from torchrl_ext.batch import (
    DONE,
    EPISODE_STEP,
    IS_INIT,
    LEARNING_MASK,
    MASK,
    VALIDITY_MASK,
    Key,
    as_key,
    is_done,
    to_numpy,
)

Leaves = dict[Key, Tensor]

TAKEN = ("r2d2_taken_action",)


class Steps:
    """The steps of several sequences in one dimension: all first steps, then all second steps, and so on.

    As in a `PackedSequence`, longer sequences come first, so those that go on are always a prefix.
    """

    def __init__(self, firsts: np.ndarray, lengths: np.ndarray) -> None:
        self.lengths = lengths
        self.order = (-lengths).argsort(kind="stable")[: np.count_nonzero(lengths)]
        present = np.arange(lengths.max())[:, None] < lengths[self.order]
        self.time, rank = present.nonzero()
        self.sequence = self.order[rank]
        self.at = firsts[self.sequence] + self.time
        self.sizes = present.sum(1)  # sequences at each time


class Sequences:
    """A sample's sequences, those with most main steps first. `Steps.sequence` indexes their arrays.

    Attributes:
        begin, last: a sequence's first and last step. These and every `at` are places in the flattened sample.
        before: the stored state at `begin`.
        first: whether it is the first in its window.
        fresh: whether it begins where its episode does.
        burn_in: the steps before its window's first learning step.
        main: the others, up to the last that a target reads. Step `last + 1` is the "next" of `last`.
        mask: `[batch, time]`, the steps to learn from.
        n_step: the most rewards in a target.
    """

    def __init__(
        self, sample: TensorDictBase, state_keys: list[Key], terminated: NestedKey, n_step: int | None
    ) -> None:
        self.sample, self.leaves = sample, leaves_of(sample)
        if VALIDITY_MASK not in self.leaves or LEARNING_MASK not in self.leaves:
            raise KeyError(
                f"R2D2Loss needs {VALIDITY_MASK[0]!r} and {LEARNING_MASK[0]!r}: give it a sample from a "
                "SequenceReplayBuffer, not a collector's batch."
            )
        self.device = self.leaves[VALIDITY_MASK].device
        self.on_cpu = self.device.type == "cpu"
        valid, learning, is_init = self._flags(VALIDITY_MASK), self._flags(LEARNING_MASK), self._flags(IS_INIT)
        self.columns = columns = valid.shape[1]
        learned = valid & learning
        if not learned.any():
            raise ValueError(f"The sample has no learning step: {LEARNING_MASK[0]!r} is False at every real step.")
        self.mask = learned & self._flags(MASK, True)
        self.n_step = min(n_step or max(1, int(np.flip(learning.any(0)).argmax())), columns)

        joined = valid[:, :-1] & valid[:, 1:]
        self.follows = joined & ~is_init[:, 1:]  # [batch, time - 1]: the next column is of the same episode
        if (valid.sum(1) - joined.sum(1)).max() > 1 or (self.follows & self._flags(DONE)[:, :-1]).any():
            raise ValueError(
                "Each window must be consecutive steps of one episode, or of successive episodes with 'is_init' "
                "at each start, as SequenceReplayBuffer samples them."
            )
        begins, ends = valid.copy(), valid.copy()
        begins[:, 1:] ^= self.follows
        ends[:, :-1] ^= self.follows
        (begin,), (last,) = begins.ravel().nonzero(), ends.ravel().nonzero()
        row, places = begin // columns, np.arange(valid.size).reshape(valid.shape)
        start = np.maximum(begin, row * columns + learned.argmax(1)[row])
        final = np.minimum(last, np.where(learned, places, -1).max(1)[row])  # the last learning step
        over = self.under_next(terminated).numpy(force=True).reshape(valid.size, -1)[last].all(1)
        lengths = (np.minimum(last + ~over, final + self.n_step) + 1 - start) * (start <= final)
        kept = (-lengths).argsort(kind="stable")[: np.count_nonzero(lengths)]
        self.begin, self.last, start = begin[kept], last[kept], start[kept]
        self.burn_in, self.main = Steps(self.begin, start - self.begin), Steps(start, lengths[kept])
        self.first = self.begin % columns == valid.argmax(1)[row[kept]]
        self.before = {key: self.take(values, self.begin) for key, values in self.under(state_keys).items()}
        self.fresh = is_init.take(self.begin) & ~self._cut_short()

    def _flags(self, key: Key, default: bool = False) -> np.ndarray:
        flags = self.leaves.get(key)
        return np.full(self.sample.shape, default) if flags is None else is_done(flags.numpy(force=True), 2)

    def _cut_short(self) -> np.ndarray:
        """The replay sets "is_init" after padding, also where eviction or a gap has taken the episode's start."""
        padded = self.first & (self.begin % self.columns > 0)
        if not padded.any():
            return padded
        if EPISODE_STEP in self.leaves:
            return padded & self._flags(EPISODE_STEP).take(self.begin)
        remembers = np.zeros_like(padded)
        for state in self.before.values():
            remembers |= is_done(to_numpy(state) != 0)
        return padded & remembers

    def under(self, keys: Collection[Key]) -> Leaves:
        """The sample's tensors at these keys, or in the tensordicts at them."""
        if all(key in self.leaves for key in keys):
            return {key: self.leaves[key] for key in keys}
        return {key: value for key, value in self.leaves.items() if is_under(key, keys)}

    def under_next(self, key: NestedKey) -> Tensor:
        if (path := ("next", *as_key(key))) not in self.leaves:
            raise KeyError(f"R2D2Loss needs {path} in the sample.")
        return self.leaves[path]

    def tensor(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self.on_cpu else tensor.to(self.device)

    def take(self, values: Tensor, at: np.ndarray) -> Tensor:
        """A copy of these steps of a `[batch, time, ...]` tensor."""
        if values.is_contiguous():
            return values.flatten(0, 1).index_select(0, self.tensor(at))
        return values[self.tensor(at // self.columns), self.tensor(at % self.columns)]

    def inputs(self, keys: list[Key], steps: Steps, action: NestedKey | None = None) -> Leaves:
        """What the network reads at these steps, less its state. With `action`, also the action that was taken."""
        at = np.minimum(steps.at, self.last[steps.sequence])
        (beyond,) = (steps.at > at).nonzero()
        out = {}
        for key, values in self.under(keys).items():
            if (after := self.leaves.get(("next", *key))) is None:
                raise KeyError(
                    f"The network reads {key}, so its targets need {('next', *key)} in the sample. If that is "
                    "recurrent state, the network must write it there."
                )
            out[key] = self.take(values, at)
            if len(beyond):
                out[key].index_copy_(0, self.tensor(beyond), self.take(after, at[beyond]).to(values.dtype))
        for key in keys:
            if key not in out and not any(is_under(own, [key]) for own in out):
                raise KeyError(f"The network reads {key}, which is no tensor of the sample.")
        is_init = np.zeros((len(at), *self.leaves.get(IS_INIT, self.mask[..., None]).shape[2:]), bool)
        is_init[(steps.at == np.where(self.fresh, self.begin, -1)[steps.sequence])] = True
        out[IS_INIT] = self.tensor(is_init)
        if action is not None:
            out[TAKEN] = self.take(self.sample.get(action), at)
        return out

    def initial_state(self, stored: bool) -> Leaves:
        """The state before each sequence. If not `stored`, a window's first starts from zeros."""
        if stored:
            return self.before
        first = self.tensor(self.first.nonzero()[0])
        return {key: state.index_fill(0, first, 0) for key, state in self.before.items()}

    def padding(self, with_burn_in: bool) -> tuple[Tensor, Tensor] | None:
        """Indices that make all sequences as long by repeating last steps, and that undo it. None if they are."""
        before, main, size = self.burn_in, self.main, len(self.begin)
        if main.sizes[-1] == size and (not with_burn_in or before.sizes[-1] == size):
            return None
        of, time = main.sequence, main.time
        if with_burn_in:
            of, time = np.append(before.sequence, of), np.append(before.time, time + before.lengths[of])
        grid = np.zeros((time.max() + 1, size), np.int64)
        grid[time, of] = np.arange(len(of))
        return self.tensor(np.maximum.accumulate(grid).ravel()), self.tensor(time * size + of)

    def learning_steps(self) -> np.ndarray:
        """Which of the main steps are in `mask`."""
        main = self.main
        return ((main.at <= self.last[main.sequence]) & self.mask.take(main.at, mode="clip")).nonzero()[0]

    def leave_out_partial(self, name: str) -> bool:
        """For a network that needs whole episodes: unmask those whose start the replay has lost, if there are any."""
        partial = ~self.fresh
        if (self.begin[partial] % self.columns == 0).any():
            raise ValueError(
                f"{name} keeps no state in the sample, so it needs each episode from its first step, but a window "
                "begins after that. Give the replay a burn_in as long as the longest episode."
            )
        for begin, last in zip(self.begin[partial], self.last[partial]):
            self.mask.flat[begin : last + 1] = False
        return bool(partial.any())


def is_under(key: Key, prefixes: Collection[Key]) -> bool:
    return key in prefixes or any(key[: len(prefix)] == prefix for prefix in prefixes)


def leaves_of(data: TensorDictBase, path: Key = ()) -> Leaves:
    """The tensors in a tensordict, by their key paths."""
    out = {}
    for name, value in entries(data):
        if isinstance(value, Tensor):
            out[(*path, name)] = value
        elif isinstance(value, TensorDictBase):
            out.update(leaves_of(value, (*path, name)))
    return out
