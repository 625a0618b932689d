"""The ways to run a network's modules over sequences so that they give what they gave an actor, step by step.

A stage reads the tensors of the burn-in and of the main steps, both in the order of `Steps`, and adds its outputs.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torchrl.modules import LSTMModule, set_recurrent_mode

from torchrl_ext._private import has_hooks
from torchrl_ext.batch import IS_INIT, Key, as_key, nest
from torchrl_ext.training.sequences import TAKEN, Leaves, Sequences, Steps, is_under, leaves_of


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
class Stepped:
    """Modules that pass state on under "next", called once for each step."""

    parts: list[Part]
    keys: list[Key]
    action: Key | None = None  # set if they read an action: they get the one that was taken

    def __call__(self, burn_in: Leaves, main: Leaves, sequences: Sequences, state: Leaves) -> None:
        state = self.warm_up(burn_in, self.own(state), sequences)
        self.in_blocks(main, self.blocks(sequences.main), state)

    def warm_up(self, data: Leaves, state: Leaves, sequences: Sequences) -> Leaves:
        """The state after the burn-in, which some sequences may lack."""
        steps = sequences.burn_in
        if not data:
            return state
        with torch.no_grad():
            if steps.sizes[-1] == len(steps.lengths):  # all are as long, and so in their own order
                return self.in_blocks(data, self.blocks(steps), state)
            order = sequences.tensor(steps.order)
            warm = self.in_blocks(data, self.blocks(steps), select(state, order))
        for key, value in warm.items():
            cold = state[key] if key in state else value.new_zeros(len(steps.lengths), *value.shape[1:])
            warm[key] = cold.to(value.dtype).index_copy(0, order, value)
        return warm

    def own(self, state: Leaves) -> Leaves:
        return {key: value for key, value in state.items() if is_under(key, self.keys)}

    def blocks(self, steps: Steps) -> list[tuple[int, int]]:
        """The numbers of times and of sequences in each call."""
        return [(1, size) for size in steps.sizes.tolist()]

    def in_blocks(self, data: Leaves, blocks: list[tuple[int, int]], state: Leaves) -> Leaves:
        """Add the outputs to `data`, and return the state after each sequence."""
        pieces = {key: value.split([times * size for times, size in blocks]) for key, value in data.items()}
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

    def __call__(self, burn_in: Leaves, main: Leaves, sequences: Sequences, state: Leaves) -> None:
        state = self.own(state)
        if sequences.fresh.any():  # they clear their state at "is_init" when they act, but not in recurrent mode
            fresh = sequences.tensor(sequences.fresh.nonzero()[0])
            state = {key: value.index_fill(0, fresh, 0) for key, value in state.items()}
        if torch.is_grad_enabled():
            state, burn_in = self.warm_up(burn_in, state, sequences), {}
        self.at_once(burn_in, main, sequences, state)

    def at_once(self, burn_in: Leaves, main: Leaves, sequences: Sequences, state: Leaves) -> None:
        """One call on the burn-in, if it is given, and the main steps."""
        size, first = len(sequences.begin), len(sequences.burn_in.at) if burn_in else 0
        data = join([self.needed(burn_in), self.needed(main)]) if burn_in else self.needed(main)
        if padding := sequences.padding(bool(burn_in)):
            out = select(self.advance(select(data, padding[0]), state, size)[0], padding[1])
        else:
            out = self.advance(data, state, size)[0]
        for key, value in out.items():
            main[key] = value[first:] if burn_in else value
            if burn_in:
                burn_in[key] = value[:first].detach()

    def needed(self, data: Leaves) -> Leaves:
        return data

    def blocks(self, steps: Steps) -> list[tuple[int, int]]:
        return [(len(list(times)), size) for size, times in groupby(steps.sizes.tolist())]

    def advance(self, data: Leaves, state: Leaves, size: int) -> tuple[Leaves, Leaves]:
        windows = {key: to_windows(value, size) for key, value in data.items()}
        times = windows[IS_INIT].shape[1]
        windows |= {key: value.unsqueeze(1).expand(size, times, *value.shape[1:]) for key, value in state.items()}
        out = self.parts[0].on_windows(windows)
        state = {key: value[:, -1] for key, value in self.next_state(out).items()}
        new = (key for key in out if out[key] is not windows.get(key) and key[1:] not in state)
        return {key: from_windows(out[key]) for key in new}, state


class Attending(Windowed):
    """A module that looks back over its episode without any state, as `TransformerModule` does."""

    def __call__(self, burn_in: Leaves, main: Leaves, sequences: Sequences, state: Leaves) -> None:
        self.at_once(burn_in, main, sequences, {})

    def advance(self, data: Leaves, state: Leaves, size: int) -> tuple[Leaves, Leaves]:
        is_init = torch.zeros_like(data[IS_INIT])
        is_init[:size] = True
        return super().advance(data | {IS_INIT: is_init}, state, size)


class Bare(Windowed):
    """A stock module itself. Calling its torch layer directly spares tensordicts, and a state for each step."""

    def __init__(self, parts: list[Part]) -> None:
        source, *keys = (as_key(key) for key in parts[0].module.in_keys[:-1])
        super().__init__(parts, keys)
        self.source, self.result = source, as_key(parts[0].module.out_keys[0])

    def needed(self, data: Leaves) -> Leaves:
        return {self.source: data[self.source]}

    def in_blocks(self, data: Leaves, blocks: list[tuple[int, int]], state: Leaves) -> Leaves:
        if len(blocks) == 1:
            out, state = self.advance(data, state, blocks[0][1])
            data.update(out)
            return state
        sizes = torch.tensor([size for times, size in blocks for _ in range(times)])
        packed, state = self._layer(PackedSequence(data[self.source], sizes), state)
        data[self.result] = packed.data
        return state

    def advance(self, data: Leaves, state: Leaves, size: int) -> tuple[Leaves, Leaves]:
        out, state = self._layer(to_windows(data[self.source], size), state)
        return {self.result: from_windows(out)}, state

    def _layer(self, inputs: Any, state: Leaves) -> tuple[Any, Leaves]:
        module = self.parts[0].module
        hidden = [state[key].transpose(0, 1).contiguous() for key in self.keys] if state else None
        if isinstance(module, LSTMModule):
            out, hidden = module.lstm(inputs, hidden and tuple(hidden))
        else:
            out, *hidden = module.gru(inputs, hidden and hidden[0])
        return out, {key: value.transpose(0, 1) for key, value in zip(self.keys, hidden or ())}


Stage = Memoryless | Stepped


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
