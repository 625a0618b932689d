"""The recurrent n-step double-Q loss of R2D2 (Kapturowski et al., 2019), on replayed windows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, TensorDictParams
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.modules import (
    DistributionalQValueModule,
    QValueActor,
    QValueModule,
    set_recurrent_mode,
    signed_hyperbolic,
    signed_parabolic,
)
from torchrl.objectives import LossModule, distance_loss

from torchrl_ext._private import call_with_weights, unchecked_tensordict
from torchrl_ext.batch import IS_INIT, LEARNING_MASK, MASK, VALIDITY_MASK, as_key, is_done
from torchrl_ext.training.plan import name_of, plan, state_of, stock_state
from torchrl_ext.training.sequences import Sequences, is_under
from torchrl_ext.training.stages import Attending, Memoryless, Stage, Stepped


class R2D2Loss(LossModule):
    """Recurrent n-step Q-learning on the `[batch, time]` windows of a `SequenceReplayBuffer`.

    The online and target networks give the values that they would give an actor, step by step, from the
    state before a window's first real step. They start afresh with each episode in the window, and no
    gradient flows back into the burn-in. The target of learning step `t` is

        h(r[t] + ... + gamma^(k-1) r[t+k-1] + gamma^k h⁻¹(Q_target(s[t+k], argmax Q_online(s[t+k]))))

    where `k` is `n_step`, or fewer if a done or terminated flag or the window's end comes first. The last
    term is dropped after a termination and kept otherwise. `h` is the identity unless `value_rescaling`.

    `forward` returns a tensordict with `"loss"`, and writes |δ| into its input as `"td_error"`, of shape
    `[batch, time, 1]` and zero outside `("collector", "mask")`.

    `set_keys` renames `action_value`, `action`, `reward`, `done`, `terminated`, `priority` and
    `priority_weight`. With `terminated="end-of-life"`, returns stop at a lost life and memory goes on.

    Args:
        value_network: a tensordict module that writes `"action_value"`. A plain `nn.Module` is taken to
            map `"observation"` to the values. Recurrent state is every input that the network also writes
            under `"next"`, as `LSTMModule`, `GRUModule` and hand-written cells do; it may have none. A
            `TransformerModule` needs a `burn_in` that reaches back to each episode's start. Other memory
            that is kept inside a module is refused.
        gamma: the discount of each step, from 0 to 1.
        n_step: the most rewards in a target. By default the windows' `bootstrap`, and at least 1.
        state_keys: which inputs are recurrent state, besides those of `LSTMModule`s and `GRUModule`s. Others
            that the network writes under `"next"` are predictions, and are read from the sample. By default
            only `"observation"`, `"pixels"`, `"reward"` and the done flags are, and a key is refused if it
            is the only input or holds more than one number at the starts of episodes.
        stored_state: start a window from the state in the sample; if False, or if it holds none, from zeros.
        value_rescaling: learn values on the scale `h(x) = sign(x) (sqrt(|x| + 1) - 1) + 0.001 x`, so that
            rewards need no clipping.
        loss_function: the distance between a value and its target: `"l2"`, `"l1"` or `"smooth_l1"`.
        delay_value: keep target parameters, for `SoftUpdate` or `HardUpdate` to move. If False, the online
            network is its own target.
        double_dqn: the online network picks the bootstrap action; if False, the target network does.
        action_space: `"categorical"` (the default) or `"one_hot"`, only used to wrap a plain `nn.Module`.
            The sample's actions are told apart by their shape.
        reduction: `"mean"` over the learning steps (weighted as in `DQNLoss`: sum(w l) / sum(w)),
            `"sum"`, or `"none"` for `[batch, time]` with zeros outside the mask.
        use_prioritized_weights: with `"auto"` or True, weight each step by `"priority_weight"` where the
            sample has it. With False, never.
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
        state_keys: Sequence[NestedKey] | None = None,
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
        if isinstance(state_keys, str):
            raise TypeError(f"state_keys must be a list of keys, got {state_keys!r}.")
        if not isinstance(value_network, TensorDictModuleBase):
            value_network = QValueActor(value_network, action_space=action_space or "categorical")
        for module in value_network.modules():
            if isinstance(module, DistributionalQValueModule):
                raise ValueError("R2D2Loss needs one value for each action, got a DistributionalQValueModule.")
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
        self.state_keys = state_of(value_network, None if state_keys is None else list(map(as_key, state_keys)))
        certain = stock_state(value_network) if state_keys is None else self.state_keys
        self._guessed_state = [key for key in self.state_keys if key not in certain]
        inputs = map(as_key, self.value_network.in_keys)
        self.observation_keys = [key for key in inputs if key not in (*self.state_keys, IS_INIT)]
        self._stages: list[Stage] | None = None  # planned on the first sample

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

    def set_keys(self, **keys: NestedKey | None) -> None:
        """Rename keys, such as `terminated="end-of-life"`. Reward and done flags are read under `"next"`."""
        super().set_keys(**keys)
        self._stages = None

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        keys = self.tensor_keys
        sample = tensordict if tensordict.ndim == 2 else tensordict.reshape(-1, tensordict.shape[-1])
        sequences = Sequences(sample, self.state_keys, keys.terminated, self.n_step)
        if self._guessed_state:
            self._refuse_predictions(sequences)
        if self._stages is None:
            with self.value_network_params.to_module(self.value_network, preserve_module_state=False):
                self._stages = plan(
                    self.value_network, sequences, self.observation_keys, self.state_keys, as_key(keys.action)
                )
        for stage in self._stages:
            if isinstance(stage, Attending) and sequences.leave_out_partial(name_of(stage.parts[0].module)):
                tensordict.set(MASK, sequences.tensor(sequences.mask).reshape(tensordict.shape))
        with set_recurrent_mode(False):
            online, target = self._unroll(self._stages, sequences)

        steps = sequences.learning_steps()
        at = sequences.main.at[steps]
        values = online.index_select(0, sequences.tensor(steps))
        action = sequences.take(sample[keys.action], at)
        chosen = _pick(values, action.to(torch.uint8).argmax(-1) if action.shape == values.shape else action)
        with torch.no_grad():
            best = _pick(target, online.max(-1).indices) if self.double_dqn else target.amax(-1)
            returns = self._returns(sequences, best, steps).to(chosen.dtype)

        def widen(per_step: Tensor) -> Tensor:
            full = per_step.new_zeros(sample.numel(), *per_step.shape[1:])
            full.index_copy_(0, sequences.tensor(at), per_step)
            return full.reshape(*tensordict.shape, *per_step.shape[1:])

        tensordict.set(keys.priority, widen((chosen.detach() - returns).abs()).unsqueeze(-1))
        if self.use_prioritized_weights and (given := sample.get(keys.priority_weight, None)) is not None:
            given = sequences.take(given, at).to(torch.promote_types(given.dtype, chosen.dtype))
            weights = _widened(given.reshape(given.shape[: chosen.ndim]), chosen.ndim).expand_as(chosen)
        else:
            weights = torch.ones_like(chosen)
        loss = distance_loss(chosen, returns, self.loss_function) * weights
        loss = widen(loss) if self.reduction == "none" else loss.sum()
        if self.reduction == "mean":
            loss = loss / weights.sum().clamp_min(torch.finfo(weights.dtype).tiny)
        return unchecked_tensordict({"loss": loss}, torch.Size())

    def _refuse_predictions(self, sequences: Sequences) -> None:
        """State and a predicted observation are wired alike, but a primer starts state from one number."""
        for key, state in sequences.before.items():
            if is_under(key, self._guessed_state) and ("next", *key) in sequences.leaves:
                starts = state[sequences.tensor(sequences.fresh)].flatten()
                if not self.observation_keys or (starts != starts[:1]).any():
                    raise ValueError(
                        f"The network reads {key} and writes {('next', *key)}, which may be recurrent state or a "
                        "prediction of what the env gives. List the keys that are state in state_keys, or pass []."
                    )

    def _unroll(self, stages: list[Stage], sequences: Sequences) -> tuple[Tensor, Tensor]:
        """Online and target action values at the main steps."""
        reads_action = any(isinstance(stage, Stepped) and stage.action for stage in stages)
        action = self.tensor_keys.action if reads_action else None
        main, burn_in = sequences.inputs(self.observation_keys, sequences.main, action), {}
        if len(sequences.burn_in.time) and not all(isinstance(stage, Memoryless) for stage in stages):
            burn_in = sequences.inputs(self.observation_keys, sequences.burn_in, action)
        state = sequences.initial_state(self.stored_state)

        def action_values() -> Tensor:
            warm, out = dict(burn_in), dict(main)
            for stage in stages:
                stage(warm, out, sequences, state)
            if (key := as_key(self.tensor_keys.action_value)) not in out:
                raise KeyError(f"The network does not write {key}: name its values with set_keys(action_value=...).")
            return out[key]

        online = call_with_weights(self.value_network, self.value_network_params, action_values)
        if not self.delay_value:
            return online, online.detach()
        with torch.no_grad():
            return online, call_with_weights(self.value_network, self.target_value_network_params, action_values)

    def _returns(self, sequences: Sequences, values: Tensor, steps: np.ndarray) -> Tensor:
        """The targets of these learning steps, given the state values of all main steps.

        What does not depend on the values is worked out in numpy, whose calls cost less.
        """
        keys, main, ndim = self.tensor_keys, sequences.main, values.ndim
        dtype = torch.promote_types(values.dtype, torch.float32)
        reward = _by_step(sequences.under_next(keys.reward).to(dtype), ndim)
        terminated, done = (_by_step(sequences.under_next(key).bool(), ndim) for key in (keys.terminated, keys.done))
        at, of = main.at[steps], main.sequence[steps]
        # [ahead, learning step, ...]
        ahead = np.arange(sequences.n_step)[:, None]
        window = np.minimum(at + ahead, sequences.last[of])
        stops = terminated | done
        stops[sequences.last] = True
        counts = np.ones((*window.shape, *stops.shape[1:]), bool)
        counts[1:] = ~np.logical_or.accumulate(stops.take(window[:-1], 0))
        rewards = np.where(counts, reward.take(window, 0), 0) * _widened(self.gamma**ahead, ndim + 1)
        k = counts.sum(0)
        over = (terminated.take(window, 0) & counts).any(0)
        time = np.minimum(_widened(main.time[steps], ndim) + k, _widened(main.lengths[of] - 1, ndim))
        reached = sequences.tensor((main.sizes.cumsum() - main.sizes)[time] + _widened(of, ndim))

        value = values.gather(0, reached.expand(-1, *values.shape[1:])).to(dtype)
        if self.value_rescaling:
            value = signed_parabolic(value)
        rewards, discount = (sequences.tensor(part.astype(reward.dtype)) for part in (rewards.sum(0), self.gamma**k))
        returns = (value * discount).masked_fill_(sequences.tensor(over), 0).add_(rewards)
        return signed_hyperbolic(returns) if self.value_rescaling else returns


def _pick(action_values: Tensor, index: Tensor) -> Tensor:
    return action_values.gather(-1, index.long().reshape(*action_values.shape[:-1], 1)).squeeze(-1)


def _by_step(values: Tensor, ndim: int) -> np.ndarray:
    """`[batch, time, ...]` as `[step, ...]` with `ndim` dimensions. Flags that have more count if any is set."""
    array = values.numpy(force=True).reshape(-1, *values.shape[2:])
    if array.dtype == bool and array.ndim > ndim:
        return is_done(array, ndim)
    return _widened(array.reshape(array.shape[:ndim]), ndim)


def _widened(values: Any, ndim: int) -> Any:
    """The array or tensor, with dimensions of 1 added on the right."""
    return values.reshape(*values.shape, *[1] * (ndim - values.ndim))
