"""The recurrent n-step double-Q loss of R2D2 (Kapturowski et al., 2019), on replayed windows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, TensorDictParams
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.modules import QValueActor, QValueModule, signed_hyperbolic, signed_parabolic
from torchrl.objectives import LossModule, distance_loss

from torchrl_ext.batch import DONE, IS_INIT, LEARNING_MASK, MASK, VALIDITY_MASK, Key, as_key, nest


class R2D2Loss(LossModule):
    """Recurrent n-step Q-learning on the `[batch, time]` windows of a `SequenceReplayBuffer`.

    The online and target networks each run once over a window, from the state before its first real
    step, with no gradient through the burn-in. The target of learning step `t` is

        h(r[t] + ... + gamma^(k-1) r[t+k-1] + gamma^k h⁻¹(Q_target(s[t+k], argmax Q_online(s[t+k]))))

    where `k` is `n_step`, or the real steps left in the window if those are fewer. The last term is
    dropped after a termination and kept after a truncation. `h` is the identity unless `value_rescaling`.

    `forward` returns a tensordict with `"loss"`, and writes |δ| into its input as `"td_error"`, of shape
    `[batch, time, 1]` and zero outside `("collector", "mask")`.

    Args:
        value_network: a tensordict module that writes `"action_value"`. Its recurrent state is every
            input that it also writes under `"next"`, as `LSTMModule` and `GRUModule` do. It may have
            none. A plain `nn.Module` is taken to map `"observation"` to the values.
        gamma: the discount.
        n_step: rewards in a target. By default the windows' `bootstrap`, and at least 1.
        stored_state: start from the state in the sample; if False, or if it holds none, from zeros.
        value_rescaling: use `h(x) = sign(x) (sqrt(|x| + 1) - 1) + 0.001 x`.
        loss_function: `"l2"`, `"l1"` or `"smooth_l1"`.
        delay_value: keep target parameters, for `SoftUpdate` or `HardUpdate` to move.
        double_dqn: the online network picks the bootstrap action; if False, the target network does.
        action_space: only used to wrap a plain `nn.Module`. One-hot and categorical actions are told
            apart by their shape.
        reduction: `"mean"` over the learning steps (weighted as in `DQNLoss`: sum(w l) / sum(w)),
            `"sum"`, or `"none"` for `[batch, time]` with zeros outside the mask.
        use_prioritized_weights: weight by `"priority_weight"` where the sample has it.
    """

    @dataclass
    class _AcceptedKeys:
        """The keys that `set_keys` renames. Reward and done flags are read under `"next"`."""

        action_value: NestedKey = "action_value"
        action: NestedKey = "action"
        priority: NestedKey = "td_error"
        reward: NestedKey = "reward"
        done: NestedKey = "done"
        terminated: NestedKey = "terminated"
        priority_weight: NestedKey = "priority_weight"

    default_keys = _AcceptedKeys
    out_keys = ["loss"]  # noqa: RUF012

    value_network: TensorDictModuleBase
    value_network_params: TensorDictParams
    target_value_network_params: TensorDictParams

    def __init__(
        self,
        value_network: nn.Module,
        *,
        gamma: float = 0.997,
        n_step: int | None = None,
        stored_state: bool = True,
        value_rescaling: bool = False,
        loss_function: str = "l2",
        delay_value: bool = True,
        double_dqn: bool = True,
        action_space: str | None = None,
        reduction: str = "mean",
        use_prioritized_weights: bool | str = "auto",
    ) -> None:
        super().__init__()
        if not 0 <= gamma <= 1:
            raise ValueError(f"gamma must be between 0 and 1, got {gamma}.")
        if n_step is not None and (n_step < 1 or n_step != int(n_step)):
            raise ValueError(f"n_step must be a positive integer, got {n_step}.")
        if loss_function not in ("l2", "l1", "smooth_l1"):
            raise ValueError(f"loss_function must be 'l2', 'l1' or 'smooth_l1', got {loss_function!r}.")
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}.")
        if not isinstance(value_network, TensorDictModuleBase):
            value_network = QValueActor(value_network, action_space=action_space or "categorical")
        for module in value_network.modules():
            if isinstance(module, QValueModule) and module.action_space not in ("one_hot", "categorical"):
                raise ValueError(f"R2D2Loss needs one-hot or categorical actions, got {module.action_space}.")
        self.gamma = gamma
        self.n_step = None if n_step is None else int(n_step)
        self.stored_state = stored_state
        self.value_rescaling = value_rescaling
        self.loss_function = loss_function
        self.delay_value = delay_value
        self.double_dqn = double_dqn
        self.reduction = reduction
        self.use_prioritized_weights = use_prioritized_weights
        self.convert_to_functional(value_network, "value_network", create_target_params=delay_value)
        self.state_keys = _state_keys(value_network)
        inputs = map(as_key, self.value_network.in_keys)
        self.observation_keys = [key for key in inputs if key not in (*self.state_keys, IS_INIT)]

    @property
    def in_keys(self) -> list[NestedKey]:
        keys = self.tensor_keys
        under_next = [*self.observation_keys, keys.reward, keys.done, keys.terminated]
        return [
            *self.value_network.in_keys,
            keys.action,
            VALIDITY_MASK[0],
            LEARNING_MASK[0],
            *(as_key(("next", key)) for key in under_next),
        ]

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        keys = self.tensor_keys
        sample = tensordict if tensordict.ndim == 2 else tensordict.reshape(-1, tensordict.shape[-1])
        windows = _Windows(sample, keys.done)
        n_step = self.n_step or max(1, sample.shape[1] - windows.learn.stop)
        online, target = self._unroll(windows, n_step)

        action = windows.take(keys.action, windows.learn)
        if action.shape == online[:, : windows.length].shape:
            action = action.to(torch.uint8).argmax(-1)
        chosen = _pick(online[:, : windows.length], action)
        with torch.no_grad():
            values = _pick(target, (online if self.double_dqn else target).argmax(-1))
            returns = self._returns(windows, values, n_step).to(chosen.dtype)

        mask = _like(windows.mask, chosen)

        def widen(per_step: Tensor) -> Tensor:
            full = per_step.new_zeros(*sample.shape, *per_step.shape[2:])
            full[:, windows.learn] = per_step.where(mask, 0)
            return full.reshape(*tensordict.shape, *per_step.shape[2:])

        tensordict.set(keys.priority, widen((chosen.detach() - returns).abs()).unsqueeze(-1))
        weights = mask.to(chosen.dtype)
        if self.use_prioritized_weights and sample.get(keys.priority_weight, None) is not None:
            weights = weights * _like(windows.take(keys.priority_weight, windows.learn), chosen)
        loss = distance_loss(chosen, returns, self.loss_function) * weights
        if self.reduction == "none":
            return TensorDict(loss=widen(loss))
        total = weights.sum().clamp_min(torch.finfo(weights.dtype).tiny) if self.reduction == "mean" else 1
        return TensorDict(loss=loss.sum() / total)

    def _unroll(self, windows: _Windows, n_step: int) -> tuple[Tensor, Tensor]:
        """Online and target action values, from the first learning column to the last that a target reads."""
        stop = min(windows.learn.stop + n_step, int(windows.stop.max()) + 1)
        main = windows.inputs(self.observation_keys, slice(windows.learn.start, max(stop, windows.learn.stop)))
        warms_up = windows.first < windows.learn.start
        burn_in = None
        if self.state_keys and warms_up.any():
            columns = slice(int(windows.first.min()), windows.learn.start)
            burn_in = windows.inputs(self.observation_keys, columns)
        initial = {}
        for key in self.state_keys:
            if (stored := windows.sample.get(key, None)) is not None:
                state = stored[windows.rows, windows.first]
                initial[key] = state if self.stored_state else torch.zeros_like(state)

        def action_values(params: TensorDictBase) -> Tensor:
            state = dict(initial)
            with params.to_module(self.value_network, preserve_module_state=False):
                if burn_in is not None:
                    with torch.no_grad():
                        out = self._run(burn_in, initial)
                    for key in self.state_keys:
                        warm = out["next", key][:, -1:]
                        state[key] = warm.where(_like(warms_up, warm), initial.get(key, 0))
                return self._run(main, state)[self.tensor_keys.action_value]

        online = action_values(self.value_network_params)
        if not self.delay_value:
            return online, online.detach()
        with torch.no_grad():
            return online, action_values(self.target_value_network_params)

    def _run(self, inputs: dict[Key, Tensor], state: dict[Key, Tensor]) -> TensorDictBase:
        """Call the network on `[batch, time]` inputs, from a `[batch, 1]` state."""
        shape = inputs[IS_INIT].shape[:2]
        along_time = {key: value.expand(*shape, *value.shape[2:]) for key, value in state.items()}
        return self.value_network(nest({**inputs, **along_time}, shape))

    def _returns(self, windows: _Windows, values: Tensor, n_step: int) -> Tensor:
        """The learning columns' targets, given the state values from the first learning column on."""
        keys, start = self.tensor_keys, windows.learn.start
        columns = torch.arange(start, windows.learn.stop, device=values.device)
        reach = (columns + n_step).minimum(windows.stop)
        steps = (reach - columns).clamp_min(0)
        value = values[windows.rows, (reach - start).clamp_min(0)]
        value = value.to(torch.promote_types(value.dtype, torch.float32))
        if self.value_rescaling:
            value = signed_parabolic(value)
        terminated = windows.sample["next", keys.terminated][windows.rows, reach - 1]
        discount = self.gamma ** _like(steps, value).to(value.dtype)
        returns = (discount * value).masked_fill(_like(terminated, value), 0)
        for ahead in range(min(n_step, windows.sample.shape[1] - start)):
            reward = windows.take(("next", keys.reward), slice(start + ahead, windows.learn.stop + ahead))
            reward = _like(reward, value).to(value.dtype).where(_like(steps > ahead, value), 0)
            returns += self.gamma**ahead * reward
        return signed_hyperbolic(returns) if self.value_rescaling else returns


class _Windows:
    """Reads a sample's real steps, which lie in columns `first` to `stop` (both `[batch, 1]`)."""

    def __init__(self, sample: TensorDictBase, done_key: NestedKey) -> None:
        valid, learning = sample.get(VALIDITY_MASK, None), sample.get(LEARNING_MASK, None)
        if valid is None or learning is None:
            raise KeyError(
                f"R2D2Loss needs {VALIDITY_MASK[0]!r} and {LEARNING_MASK[0]!r}: give it a sample from a "
                "SequenceReplayBuffer, not a collector's batch."
            )
        valid, learning = valid.reshape(sample.shape), learning.reshape(sample.shape)
        learning_columns = learning.any(0).nonzero().flatten().tolist()
        if not learning_columns:
            raise ValueError(f"The sample has no learning step: {LEARNING_MASK[0]!r} is all False.")
        self.sample = sample
        self.learn = slice(learning_columns[0], learning_columns[-1] + 1)
        self.length = self.learn.stop - self.learn.start
        self.rows = torch.arange(len(valid), device=valid.device).unsqueeze(1)
        self.first = valid.to(torch.uint8).argmax(1, keepdim=True)
        self.stop = self.first + valid.sum(1, keepdim=True)
        self.mask = (valid & learning & sample.get(MASK, valid))[:, self.learn]

        columns = torch.arange(sample.shape[1], device=valid.device)
        flags = sample["next", done_key]
        if len(as_key(done_key)) > 1:  # an agent may be done while the episode goes on
            flags = sample.get(DONE, flags)
        done = flags.reshape(*sample.shape, -1).any(-1)  # the rule of `is_done`, on the sample's device
        broken = valid & ((columns >= self.stop) | (done & (columns < self.stop - 1)))
        if (broken.any(1) | ~valid[:, self.learn.start]).any():
            raise ValueError(
                "Each window must be consecutive steps of one episode, with a real step in its first "
                "learning column, as SequenceReplayBuffer samples them."
            )

    def take(self, key: NestedKey, columns: slice) -> Tensor:
        """A copy of these columns, with the nearest real step in place of padding."""
        wanted = torch.arange(columns.start, columns.stop, device=self.rows.device)
        return self.sample[key][self.rows, wanted.clamp(self.first, self.stop - 1)]

    def inputs(self, keys: list[Key], columns: slice) -> dict[Key, Tensor]:
        """Network inputs for these columns. The one after a row's last step holds that step's "next"."""
        wanted = torch.arange(columns.start, columns.stop, device=self.rows.device)
        row, column = (wanted == self.stop).nonzero(as_tuple=True)
        out: dict[Key, Any] = {}
        for key in keys:
            if (after := self.sample.get(("next", *key), None)) is None:
                raise KeyError(f"The network reads {key}, so its targets need {('next', *key)} in the sample.")
            out[key] = self.take(key, columns)
            out[key][row, column] = after[row, column + (columns.start - 1)]
        # Recurrent modules start afresh, from the state that they are given, where `is_init` is set.
        starts = self.first > 0
        if (is_init := self.sample.get(IS_INIT, None)) is not None:
            starts = starts | is_init[:, 0].reshape(len(starts), -1).any(1, keepdim=True)
        out[IS_INIT] = ((wanted == self.first) & starts).unsqueeze(-1)
        return out


def _state_keys(network: nn.Module) -> list[Key]:
    """The keys that some part of `network` reads, and writes under "next"."""
    found: dict[Key, None] = {}
    for module in network.modules():
        if isinstance(module, TensorDictModuleBase):
            written = {as_key(key) for key in getattr(module, "out_keys", ())}
            read = map(as_key, getattr(module, "in_keys", ()))
            found.update((key, None) for key in read if ("next", *key) in written)
    return list(found)


def _pick(action_values: Tensor, index: Tensor) -> Tensor:
    return action_values.gather(-1, index.long().reshape(*action_values.shape[:-1], 1)).squeeze(-1)


def _like(value: Tensor, other: Tensor) -> Tensor:
    """`value`, with singleton dimensions dropped or added on the right, broadcast to the shape of `other`."""
    while value.ndim > other.ndim and value.shape[-1] == 1:
        value = value.squeeze(-1)
    return value.reshape(*value.shape, *[1] * (other.ndim - value.ndim)).expand_as(other)
