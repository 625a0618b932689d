"""Finds out how each module of a network remembers, and so which stage has to run it."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torchrl.modules import GRUModule, LSTMModule, QValueModule, TransformerModule, set_recurrent_mode

from torchrl_ext._private import calls_by_position, has_hooks
from torchrl_ext.batch import DONE_NAMES, IS_INIT, Key, as_key
from torchrl_ext.training.sequences import Leaves, Sequences, is_under
from torchrl_ext.training.stages import (
    Attending,
    Bare,
    Memoryless,
    Part,
    Stage,
    Stepped,
    Windowed,
    from_windows,
    join,
    select,
)

ROWS, TIMES = 3, 5  # the example that modules are tried on
MASKED = 1e8  # values beyond this stand for illegal actions
STOCK = (LSTMModule, GRUModule)
FROM_ENV = {"observation", "pixels", "reward", *DONE_NAMES}  # what a network writes of these is a prediction


def modules_in_turn(network: TensorDictModuleBase, outermost: bool = True) -> list[TensorDictModuleBase]:
    """The members of nested `TensorDictSequential`s, as far as calling them in turn is all that those do."""
    if type(network).forward is not TensorDictSequential.forward or has_hooks(network) or network.partial_tolerant:
        return [network]
    members: Any = network.module
    if isinstance(members, nn.ModuleDict):
        members = members.values()
    if not outermost and any(key not in network.out_keys for member in members for key in member.out_keys):
        return [network]
    return [module for member in members for module in modules_in_turn(member, False)]


def fed_back(network: TensorDictModuleBase) -> list[Key]:
    """The inputs that the network writes under "next". Either key may name a tensordict that holds the other."""
    inputs, written = [as_key(key) for key in network.in_keys], _declared(network, "out_keys")
    inputs += [key for key in _declared(network, "in_keys") if not is_under(key, written)]
    after = [key[1:] for key in written if key[0] == "next" and key[1:]]
    found = [key for key in inputs if is_under(key, after)] + [key for key in after if is_under(key, inputs)]
    return [key for key in dict.fromkeys(found) if key != IS_INIT]


def stock_state(network: nn.Module) -> list[Key]:
    return [key for module in network.modules() if isinstance(module, STOCK) for key in fed_back(module)]


def state_of(network: TensorDictModuleBase, named: list[Key] | None) -> list[Key]:
    """Those of the inputs that are `fed_back` which an actor keeps. The env overwrites the others."""
    keys, stock = fed_back(network), stock_state(network)
    if named is None:
        return [key for key in keys if key in stock or FROM_ENV.isdisjoint(key)]
    for name in named:
        if not any(is_under(key, [name]) for key in keys):
            raise ValueError(f"state_keys has {name}, but the network does not read it and write {('next', *name)}.")
    return [key for key in keys if is_under(key, stock + named)]


def name_of(module: nn.Module) -> str:
    inner = module.module if type(module) is TensorDictModule else module
    return f"{getattr(inner, '__name__', type(inner).__name__)} (which writes {module.out_keys})"


@torch.compiler.disable
def plan(
    network: TensorDictModuleBase, sequences: Sequences, inputs: list[Key], keys: list[Key], action: Key
) -> list[Stage]:
    """The stages that run `network`, whose state is at `keys`. Copies of its modules are tried on a few steps."""
    modules, sample = modules_in_turn(network), sequences.sample
    groups = {as_key(key): value.shape[2:] for key, value in sample.items(True) if isinstance(value, TensorDictBase)}
    parts = [Part(module, groups) for module in modules]
    picked = np.random.default_rng(0).integers(len(sequences.main.time), size=ROWS * TIMES)
    given = select(sequences.inputs(inputs, sequences.main), sequences.tensor(picked))
    given |= select(sequences.before, sequences.tensor(sequences.main.sequence[picked]))
    given[IS_INIT][:ROWS], given[IS_INIT][ROWS:] = True, False

    stages: list[Stage] = []
    example, spans = given, _spans(modules, keys)
    devices = [] if sequences.on_cpu else [sequences.device]
    with torch.no_grad(), set_recurrent_mode(False), torch.random.fork_rng(devices, device_type=sequences.device.type):
        for first, last, own in spans:
            members, before = parts[first : last + 1], example
            for part in members:
                example, attends = _try(part, example, bool(own))
                part.by_position = _positions(part.module, example)
                if attends and own:
                    raise ValueError(
                        f"R2D2Loss cannot unroll {name_of(part.module)}: it keeps memory inside itself, and lies "
                        f"between where the state {own} is read and where it is written. Make them separate "
                        "members of a TensorDictSequential, one after the other."
                    )
            if own:
                stages.append(_recurrence(members, own, before, modules, action))
            else:
                stages.append(Attending([part], []) if attends else Memoryless(part))
    _refuse_overwritten(network, sequences, inputs, given, example)

    last_module = modules[-1]
    if type(last_module) is QValueModule and last_module.action_mask_key is None and spans[-1][2] == []:
        stages.pop()  # it leaves the values as they are
    for i, stage in enumerate(stages):
        if isinstance(stage, Memoryless):
            stage.feeds_memory = any(not isinstance(later, Memoryless) for later in stages[i:])
    return stages


def _declared(network: nn.Module, side: str) -> list[Key]:
    inside = (module for module in network.modules() if isinstance(module, TensorDictModuleBase))
    return [as_key(key) for module in inside for key in getattr(module, side, ())]


def _touches(module: nn.Module, side: str, key: Key) -> bool:
    return any(is_under(key, [own]) or is_under(own, [key]) for own in _declared(module, side))


def _spans(modules: list[TensorDictModuleBase], keys: list[Key]) -> list[tuple[int, int, list[Key]]]:
    """The first and last module of each stage, and its state. A stage holds all that read or write that state."""
    reach: list[tuple[int, int, list[Key]]] = [(i, i, []) for i in range(len(modules))]
    for key in keys:
        users = [
            i
            for i, module in enumerate(modules)
            if _touches(module, "in_keys", key) or _touches(module, "out_keys", ("next", *key))
        ]
        reach.append((users[0], users[-1], [key]))
    spans: list[tuple[int, int, list[Key]]] = []
    for first, last, own in sorted(reach):
        if spans and first <= spans[-1][1]:
            first, end, earlier = spans.pop()
            last, own = max(last, end), earlier + own
        spans.append((first, last, own))
    return spans


def _try(part: Part, example: Leaves, has_state: bool) -> tuple[Leaves, bool]:
    """The example with the module's outputs, and whether the module looks back without declared state."""
    if any(is_lazy(value) for value in (*part.module.parameters(), *part.module.buffers())):
        part.on_steps(_cloned(example))
    if any(isinstance(module, TransformerModule) for module in part.module.modules()):
        return _as_windows(part, example), True
    noise = torch.get_rng_state()
    try:
        stepped = _as_steps(_copy(part), example)
    except Exception as error:
        part.needs_time = True
        try:
            stepped = _as_steps(_copy(part), example)
        except Exception:
            raise ValueError(f"{name_of(part.module)} fails on a batch of single steps: {error!r}") from error
    if not torch.equal(noise, torch.get_rng_state()) or not _agree(stepped, _as_steps(_copy(part), example)):
        return stepped, False  # random outputs cannot be compared
    if part.needs_time and not has_state:
        return stepped, not _agree(stepped, _as_windows(part, example))
    for attends in (False, True):
        with suppress(Exception):  # a form that the module does not take
            out = _as_windows(part, example) if attends else _copy(part).on_steps(_cloned(example))
            if _agree(stepped, out):
                return stepped, attends
    raise ValueError(
        f"R2D2Loss cannot unroll {name_of(part.module)}: in eval mode, its output depends on earlier calls or on other "
        "rows of the batch. Pass its memory through the tensordict: read it as 'key', and write ('next', 'key')."
    )


def _positions(module: TensorDictModuleBase, example: Leaves) -> tuple[list[Key], list[Key]] | None:
    """The keys of a plain `TensorDictModule` whose function takes and gives only tensors."""
    if type(module) is not TensorDictModule or not calls_by_position(module) or module.inplace is not True:
        return None
    keys = [as_key(key) for key in module.in_keys], [as_key(key) for key in module.out_keys]
    return keys if all(key in example for key in (*keys[0], *keys[1])) else None


def _recurrence(
    parts: list[Part], keys: list[Key], example: Leaves, modules: list[TensorDictModuleBase], action: Key
) -> Stepped:
    """The fastest stage that is right for these modules."""
    part = parts[0]
    reads_action = any(_touches(later.module, "in_keys", action) for later in parts[1:])
    stepped = Stepped(parts, keys, action if reads_action else None)
    if (
        len(parts) > 1
        or set(keys) != set(stock_state(part.module))
        or any(isinstance(layer, nn.RNNBase) and layer.bidirectional for layer in part.module.modules())
        or any(_touches(module, "in_keys", ("next", *key)) for module in modules for key in keys)
    ):
        return stepped
    module = part.module
    plain = type(module) in STOCK and not has_hooks(module) and module.recurrent_backend in ("pad", "auto")
    plain = plain and type(module.lstm if type(module) is LSTMModule else module.gru) in (nn.LSTM, nn.GRU)
    if plain and [as_key(key) for key in module.out_keys[1:]] == [("next", *as_key(k)) for k in module.in_keys[1:-1]]:
        return Bare(parts)
    state = {key: value[:ROWS] for key, value in example.items() if key in keys}
    by_step = {key: value for key, value in example.items() if key not in keys}
    by_step[IS_INIT] = torch.zeros_like(by_step[IS_INIT])
    at_once = _cloned(by_step)
    after = Stepped([_copy(part)], keys).in_blocks(by_step, [(1, ROWS)] * TIMES, state)
    with suppress(Exception):  # its other layers may not take a time dimension
        also_after = Windowed([_copy(part)], keys).in_blocks(at_once, [(TIMES, ROWS)], state)
        if _agree(at_once | also_after, by_step | after):
            return Windowed(parts, keys)
    return stepped


def _refuse_overwritten(
    network: TensorDictModuleBase, sequences: Sequences, inputs: list[Key], given: Leaves, written: Leaves
) -> None:
    """If an actor's network overwrites an input, what it read is not stored."""
    outputs, follows = [as_key(key) for key in network.out_keys], sequences.tensor(sequences.follows)
    for key, values in sequences.under(inputs).items():
        if is_under(key, outputs) and not torch.equal(given[key], written[key]):
            after = sequences.sample.get(("next", *key))
            if torch.equal(values, after) or not torch.equal(values[:, 1:][follows], after[:, :-1][follows]):
                raise ValueError(
                    f"The network overwrites its input {key}, and the sample holds what it wrote instead of what it "
                    f"read. Write recurrent state to {('next', *key)}, and anything else to a key of its own."
                )


def _copy(part: Part) -> Part:
    """A copy in eval mode, which shares the weights. Any memory that a trial leaves in it is lost with it."""
    shared: dict[int, Any] = {id(parameter): parameter for parameter in part.module.parameters()}
    for value in _attributes(part.module):
        if isinstance(value, Tensor) and not value.is_leaf:
            shared[id(value)] = value.detach().clone()
        elif isinstance(value, (torch.Generator, np.random.Generator)):
            shared[id(value)] = value
        elif not isinstance(value, (nn.Module, Tensor, dict, list, tuple, set)):
            try:
                copy.deepcopy(value, shared)
            except Exception:  # a lock or a file, say
                shared[id(value)] = value
    return replace(part, module=copy.deepcopy(part.module, shared).eval())


def _attributes(network: nn.Module) -> Iterator[Any]:
    for module in network.modules():
        for value in vars(module).values():
            yield value
            if isinstance(value, (dict, list, tuple)):
                yield from value.values() if isinstance(value, dict) else value


def _cloned(data: Leaves) -> Leaves:
    return {key: value.clone() for key, value in data.items()}


def _as_steps(part: Part, example: Leaves) -> Leaves:
    steps = ({key: value[i * ROWS : (i + 1) * ROWS] for key, value in example.items()} for i in range(TIMES))
    return join([_cloned(part.on_steps(_cloned(step))) for step in steps])


def _as_windows(part: Part, example: Leaves) -> Leaves:
    """Each row by itself, so that a module which mixes rows gives something else than `_as_steps`."""
    rows = ({key: value[i::ROWS][None] for key, value in example.items()} for i in range(ROWS))
    out = join([_copy(part).on_windows(_cloned(row)) for row in rows])
    return {key: from_windows(value) for key, value in out.items()}


def _agree(one: Leaves, other: Leaves) -> bool:
    """Equal up to rounding. Integers are left out, since rounding can decide an argmax."""
    for key, value in one.items():
        if value.shape != other[key].shape:
            return False
        if value.is_floating_point() and value.numel():
            exact = value.is_cpu and value.element_size() >= 4 and not torch.is_autocast_enabled("cpu")
            tolerance = 1e-4 if exact else 5e-2
            sizes = value.float().abs()
            scale = sizes.where(sizes < MASKED, 0).max().item()
            if not torch.allclose(value, other[key], rtol=tolerance, atol=scale * tolerance, equal_nan=True):
                return False
    return True
