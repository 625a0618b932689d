"""Which steps of a `[batch, time]` sample a network has to see, and in what order.

A window is cut into sequences, one for each episode in it that has a learning step. Padding is left out.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from functools import cached_property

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

    def __init__(self, lengths: np.ndarray) -> None:
        self.lengths = lengths
        self.order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
        present = np.arange(lengths.max())[:, None] < lengths[self.order]
        self.time, self.rank = present.nonzero()
        self.sequence = self.order[self.rank]
        self.sizes = present.sum(1)  # sequences at each time

    @cached_property
    def grid(self) -> np.ndarray:
        """`[time, rank]`: where each step lies. Past a sequence's end, that is its last step."""
        time = np.minimum(np.arange(len(self.sizes))[:, None], self.lengths[self.order] - 1)
        return (self.sizes.cumsum() - self.sizes).take(time) + np.arange(len(self.order))


class Sequences:
    """A sample's sequences, those with most main steps first. `Steps.sequence` indexes their arrays.

    Attributes:
        row, begin, last: a sequence's window, and its first and last column.
        start: its first column after the burn-in.
        before: the stored state at `begin`.
        first: whether it is the first in its window.
        fresh: whether it begins where its episode does.
        burn_in: the steps before `start`.
        main: the steps from `start` to the last that a target reads. Column `last + 1` is the "next" of `last`.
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
        learned, columns = valid & learning, valid.shape[1]
        if not learned.any():
            raise ValueError(f"The sample has no learning step: {LEARNING_MASK[0]!r} is False at every real step.")
        self.mask = learned & self._flags(MASK, True)
        self.n_step = min(n_step or max(1, int(np.flip(learning.any(0)).argmax())), columns)

        joined = valid[:, :-1] & valid[:, 1:]
        self.follows = joined & ~is_init[:, 1:]  # [batch, time - 1]: the next column is of the same episode
        if (valid.sum(1) - joined.sum(1) > 1).any() or (self.follows & self._flags(DONE)[:, :-1]).any():
            raise ValueError(
                "Each window must be consecutive steps of one episode, or of successive episodes with 'is_init' "
                "at each start, as SequenceReplayBuffer samples them."
            )
        begins, ends = valid.copy(), valid.copy()
        begins[:, 1:] &= ~self.follows
        ends[:, :-1] &= ~self.follows
        (row, begin), last = begins.nonzero(), ends.nonzero()[1]
        start = np.maximum(begin, learned.argmax(1)[row])
        final = np.minimum(last, np.where(learned, np.arange(columns), -1).max(1)[row])  # the last learning step
        over = self.under_next(terminated).numpy(force=True)[row, last].reshape(len(row), -1).all(1)
        lengths = (np.minimum(last + ~over, final + self.n_step) + 1 - start) * (start <= final)
        kept = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
        self.row, self.begin, self.start, self.last = row[kept], begin[kept], start[kept], last[kept]
        self.burn_in, self.main = Steps(self.start - self.begin), Steps(lengths[kept])
        self.first = self.begin == valid.argmax(1)[self.row]
        state = leaves_under(sample, state_keys)
        self.before = {key: self.take(values, self.row, self.begin) for key, values in state.items()}
        self.fresh = is_init[self.row, self.begin] & ~self._cut_short()

    def _flags(self, key: Key, default: bool = False) -> np.ndarray:
        flags = self.leaves.get(key)
        return np.full(self.sample.shape, default) if flags is None else is_done(flags.numpy(force=True), 2)

    def _cut_short(self) -> np.ndarray:
        """The replay sets "is_init" after padding, also where eviction or a gap has taken the episode's start."""
        padded = self.first & (self.begin > 0)
        if not padded.any():
            return padded
        if EPISODE_STEP in self.leaves:
            return padded & self._flags(EPISODE_STEP)[self.row, self.begin]
        remembers = np.zeros_like(padded)
        for state in self.before.values():
            remembers |= is_done(to_numpy(state) != 0)
        return padded & remembers

    def under_next(self, key: NestedKey) -> Tensor:
        if (path := as_key(("next", key))) not in self.leaves:
            raise KeyError(f"R2D2Loss needs {path} in the sample.")
        return self.leaves[path]

    def tensor(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self.on_cpu else tensor.to(self.device)

    def take(self, values: Tensor, rows: np.ndarray, columns: np.ndarray) -> Tensor:
        """A copy of `values[rows, columns]`."""
        if not values.is_contiguous():
            return values[self.tensor(rows), self.tensor(columns)]
        return values.flatten(0, 1).index_select(0, self.tensor(rows * values.shape[1] + columns))

    def inputs(self, keys: list[Key], steps: Steps, action: NestedKey | None = None) -> Leaves:
        """What the network reads at these steps, less its state. With `action`, also the action that was taken."""
        of = steps.sequence
        rows, wanted = self.row[of], (self.start if steps is self.main else self.begin)[of] + steps.time
        columns = np.minimum(wanted, self.last[of])
        (beyond,) = (wanted > columns).nonzero()
        out = {}
        for key, values in leaves_under(self.sample, keys, required=True).items():
            if (after := self.leaves.get(("next", *key))) is None:
                raise KeyError(
                    f"The network reads {key}, so its targets need {('next', *key)} in the sample. If that is "
                    "recurrent state, the network must write it there."
                )
            out[key] = self.take(values, rows, columns)
            if len(beyond):
                after = self.take(after, rows[beyond], columns[beyond])
                out[key].index_copy_(0, self.tensor(beyond), after.to(values.dtype))
        flag_shape = self.leaves.get(IS_INIT, self.mask[..., None]).shape[2:]
        is_init = self.fresh[of] & (wanted == self.begin[of])
        out[IS_INIT] = self.tensor(is_init.repeat(math.prod(flag_shape)).reshape(-1, *flag_shape))
        if action is not None:
            out[TAKEN] = self.take(self.sample.get(action), rows, columns)
        return out

    def initial_state(self, stored: bool) -> Leaves:
        """The state before each sequence. If not `stored`, a window's first starts from zeros."""
        if stored:
            return self.before
        first = self.tensor(self.first.nonzero()[0])
        return {key: state.index_fill(0, first, 0) for key, state in self.before.items()}

    def learning_steps(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The steps in `mask`: their places among the main steps, their rows and their columns."""
        of = self.main.sequence
        rows, columns = self.row[of], self.start[of] + self.main.time
        (steps,) = ((columns <= self.last[of]) & self.mask[rows, np.minimum(columns, self.last[of])]).nonzero()
        return steps, rows[steps], columns[steps]

    def leave_out_partial(self, name: str) -> bool:
        """For a network that needs whole episodes: unmask those whose start the replay has lost, if there are any."""
        partial = ~self.fresh
        if (self.begin[partial] == 0).any():
            raise ValueError(
                f"{name} keeps no state in the sample, so it needs each episode from its first step, but a window "
                "begins after that. Give the replay a burn_in as long as the longest episode."
            )
        for row, last in zip(self.row[partial], self.last[partial]):
            self.mask[row, : last + 1] = False
        return bool(partial.any())


def leaves_of(data: TensorDictBase, path: Key = ()) -> Leaves:
    """The tensors in a tensordict, by their key paths."""
    out = {}
    for name, value in entries(data):
        if isinstance(value, Tensor):
            out[(*path, name)] = value
        elif isinstance(value, TensorDictBase):
            out.update(leaves_of(value, (*path, name)))
    return out


def leaves_under(data: TensorDictBase, keys: Collection[Key], required: bool = False) -> Leaves:
    """The tensors at these keys, or in the tensordicts at them."""
    out = {}
    for key in keys:
        value = data.get(key, None)
        if isinstance(value, Tensor):
            out[key] = value
        elif isinstance(value, TensorDictBase):
            out.update(leaves_of(value, key))
        elif required:
            raise KeyError(f"The network reads {key}, which is no tensor of the sample.")
    return out
