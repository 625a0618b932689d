"""The ways to run a network's modules over sequences so that they give what they gave an actor, step by step.

A stage reads the tensors of the burn-in and of the main steps, both in the order of `Steps`, and adds its outputs.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.modules import LSTMModule, set_recurrent_mode

from torchrl_ext._private import has_hooks
from torchrl_ext.batch import IS_INIT, Key, as_key, nest
from torchrl_ext.training.sequences import TAKEN, Leaves, Sequences, Steps, leaves_of


@dataclass
class Part:
    """One of the modules that a network calls in turn."""

    module: TensorDictModuleBase
    groups: dict[Key, Sequence[int]]  # the further batch dimensions of the sample's nested tensordicts
    needs_time: bool = False  # it fails without a time dimension
    by_position: tuple[list[Key], list[Key]] | None = None  # its keys, if it only hands tensors to a function

    def on_steps(self, data: Leaves) -> Leaves:
        """`data`, with the module's outputs for these separate steps. Recurrent mode must be off."""
        if not self.needs_time:
            return self._call(data, 1)
        out = self.on_windows({key: value.unsqueeze(1) for key, value in data.items()})
        return {key: value.squeeze(1) for key, value in out.items()}

    def on_windows(self, data: Leaves) -> Leaves:
        with set_recurrent_mode(True):
            return self._call(data, 2)

    def _call(self, data: Leaves, dims: int) -> Leaves:
        if self.by_position and not has_hooks(self.module):  # spares a tensordict for each call
            out = self.module.module(*[data.get(key) for key in self.by_position[0]])
            if not isinstance(out, (Tensor, tuple)):
                out = tuple(out[key] for key in self.module.out_keys)
            return data | dict(zip(self.by_position[1], out if isinstance(out, tuple) else (out,)))
        return data | leaves_of(self.module(nest(data, data[IS_INIT].shape[:dims], self.groups, timed=dims == 2)))


@dataclass
class Memoryless:
    """A module that takes each step by itself. It gets them in one batch dimension, as in an actor."""

    part: Part
    feeds_memory: bool = False

    def __call__(self, burn_in: Leaves, main: Leaves, sequences: Sequences, state: Leaves) -> None:
        if burn_in and self.feeds_memory:
            with torch.no_grad():
                burn_in.update(self.part.on_steps(burn_in))
        main.update(self.part.on_steps(main))


@dataclass
class Attending:
    """A module that looks back over its episode without any state, as `TransformerModule` does."""

    part: Part

    def __call__(self, burn_in: Leaves, main: Leaves, sequences: Sequences, state: Leaves) -> None:
        before, after = sequences.burn_in, sequences.main
        of = np.concatenate([before.sequence, after.sequence])
        time = np.concatenate([before.time, after.time + before.lengths[after.sequence]])
        grid = np.zeros((len(after.lengths), time.max() + 1), np.int64)
        grid[of, time] = np.arange(len(of))
        index = sequences.tensor(np.maximum.accumulate(grid, 1))
        steps = {key: torch.cat([burn_in[key], value]) if burn_in else value for key, value in main.items()}
        windows = {key: value[index] for key, value in steps.items()}
        windows[IS_INIT][:, 0], windows[IS_INIT][:, 1:] = True, False
        for key, value in self.part.on_windows(windows).items():
            if value is not windows.get(key):
                value = sequences.take(value, of, time)
                main[key] = value[len(before.time) :]
                if burn_in:
                    burn_in[key] = value[: len(before.time)].detach()


@dataclass
class Stepped:
    """Modules that pass state on under "next", called once for each step."""

    parts: list[Part]
    keys: list[Key]
    action: Key | None = None  # set if they read an action: they get the one that was taken

    def __call__(self, burn_in: Leaves, main: Leaves, sequences: Sequences, state: Leaves) -> None:
        state = self.own(state, sequences)
        if burn_in:
            with torch.no_grad():
                state = self.warm_up(burn_in, state, sequences)
        self.run(main, sequences.main, state, sequences)

    def warm_up(self, data: Leaves, state: Leaves, sequences: Sequences) -> Leaves:
        """The state after the burn-in, which some sequences may lack."""
        steps = sequences.burn_in
        if steps.sizes[-1] == len(steps.lengths):  # all are as long, and so in their own order
            return self.run(data, steps, state, sequences)
        order = sequences.tensor(steps.order)
        warm = self.run(data, steps, select(state, order), sequences)
        for key, value in warm.items():
            cold = state[key] if key in state else value.new_zeros(len(steps.lengths), *value.shape[1:])
            warm[key] = cold.to(value.dtype).index_copy(0, order, value)
        return warm

    def own(self, state: Leaves, sequences: Sequences) -> Leaves:
        return {key: value for key, value in state.items() if key in self.keys or is_under(key, self.keys)}

    def needed(self, data: Leaves) -> Leaves:
        return data

    def run(self, data: Leaves, steps: Steps, state: Leaves, sequences: Sequences) -> Leaves:
        """Add the outputs to `data`, and return the state after each sequence."""
        return self.in_blocks(data, [(1, size) for size in steps.sizes.tolist()], state)

    def in_blocks(self, data: Leaves, blocks: list[tuple[int, int]], state: Leaves) -> Leaves:
        """`run`, for blocks of (times, sequences)."""
        if len(blocks) == 1:
            out, state = self.advance(self.needed(data), state, blocks[0][1])
            data.update(out)
            return state
        pieces = {
            key: value.split([times * size for times, size in blocks]) for key, value in self.needed(data).items()
        }
        outputs, ended = [], []
        for i, (_, size) in enumerate(blocks):
            if i and size < blocks[i - 1][1]:
                ended.append({key: value[size:] for key, value in state.items()})
                state = {key: value[:size] for key, value in state.items()}
            out, state = self.advance({key: piece[i] for key, piece in pieces.items()}, state, size)
            outputs.append(out)
        data.update(join(outputs))
        return join([state, *reversed(ended)])

    def advance(self, data: Leaves, state: Leaves, size: int) -> tuple[Leaves, Leaves]:
        """The outputs for one block, and the state after it."""
        out = {key: value.clone() for key, value in (data | state).items()}  # a cell may write to its inputs
        for part in self.parts:
            out = part.on_steps(out)
            if self.action in out:
                out[self.action] = out[TAKEN]
        return out, self.next_state(out)

    def next_state(self, out: Leaves) -> Leaves:
        return {key[1:]: value for key, value in out.items() if key[0] == "next" and is_under(key[1:], self.keys)}


class Windowed(Stepped):
    """A module whose state is all that of stock `LSTMModule`s and `GRUModule`s, which take many steps a call."""

    def own(self, state: Leaves, sequences: Sequences) -> Leaves:
        """They clear their state at "is_init" when they act, but not in recurrent mode."""
        if not sequences.fresh.any():
            return super().own(state, sequences)
        fresh = sequences.tensor(sequences.fresh.nonzero()[0])
        return {key: value.index_fill(0, fresh, 0) for key, value in super().own(state, sequences).items()}

    def run(self, data: Leaves, steps: Steps, state: Leaves, sequences: Sequences) -> Leaves:
        blocks = [(len(list(times)), size) for size, times in groupby(steps.sizes.tolist())]
        if steps is sequences.burn_in or len(blocks) == 1:
            return self.in_blocks(data, blocks, state)
        # The last state is not needed, so one call on padded sequences will do.
        size = len(steps.order)
        out, _ = self.advance(select(self.needed(data), sequences.tensor(steps.grid.ravel())), state, size)
        data.update(select(out, sequences.tensor(steps.time * size + steps.rank)))
        return {}

    def advance(self, data: Leaves, state: Leaves, size: int) -> tuple[Leaves, Leaves]:
        windows = {key: to_windows(value, size) for key, value in data.items()}
        times = windows[IS_INIT].shape[1]
        windows |= {key: value.unsqueeze(1).expand(size, times, *value.shape[1:]) for key, value in state.items()}
        out = self.parts[0].on_windows(windows)
        state = {key: value[:, -1] for key, value in self.next_state(out).items()}
        new = (key for key in out if out[key] is not windows.get(key) and key[1:] not in state)
        return {key: from_windows(out[key]) for key in new}, state


class Bare(Windowed):
    """A stock module itself. Calling its torch layer directly spares tensordicts, and a state for each step."""

    def __init__(self, parts: list[Part]) -> None:
        source, *keys = (as_key(key) for key in parts[0].module.in_keys[:-1])
        super().__init__(parts, keys)
        self.source, self.result = source, as_key(parts[0].module.out_keys[0])

    def needed(self, data: Leaves) -> Leaves:
        return {self.source: data[self.source]}

    def advance(self, data: Leaves, state: Leaves, size: int) -> tuple[Leaves, Leaves]:
        module, keys, inputs = self.parts[0].module, self.keys, to_windows(data[self.source], size)
        hidden = [state[key].transpose(0, 1).contiguous() for key in keys] if state else None
        if isinstance(module, LSTMModule):
            out, hidden = module.lstm(inputs, hidden and tuple(hidden))
        else:
            out, *hidden = module.gru(inputs, hidden and hidden[0])
        state = {key: value.transpose(0, 1) for key, value in zip(keys, hidden or ())}
        return {self.result: from_windows(out)}, state


Stage = Memoryless | Attending | Stepped


def is_under(key: Key, prefixes: Collection[Key]) -> bool:
    return any(key[: len(prefix)] == prefix for prefix in prefixes)


def select(data: Leaves, index: Tensor) -> Leaves:
    return {key: value.index_select(0, index) for key, value in data.items()}


def join(pieces: list[Leaves]) -> Leaves:
    if len(pieces) == 1:
        return pieces[0]
    return {key: torch.cat([piece[key] for piece in pieces]) for key in pieces[0]}


def to_windows(steps: Tensor, size: int) -> Tensor:
    return torch.unflatten(steps, 0, (-1, size)).transpose(0, 1)


def from_windows(windows: Tensor) -> Tensor:
    return windows.transpose(0, 1).flatten(0, 1)
