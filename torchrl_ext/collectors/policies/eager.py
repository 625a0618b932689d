"""Run a worker's policy on the step in progress."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensordict import is_tensor_collection
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torchrl.envs import EnvBase
from torchrl.modules import Actor, RandomPolicy, SafeModule, set_exploration_modules_spec_from_env

from torchrl_ext._private import calls_by_position, has_hooks
from torchrl_ext.batch import TRAJ_IDS, Key, as_key
from torchrl_ext.collectors.policies.layers import direct_call, streamline
from torchrl_ext.collectors.step import Step

Call = tuple[Callable[..., Any], list[Key], list[Key]]  # a function of tensors, its in_keys, its out_keys


class PolicyRunner:
    """Gives the policy copies of the current keys, and stores what it writes.

    A plain `TensorDictModule`, or a sequence of them, is called on tensors: building a tensordict for it
    would cost as much as a small network does.
    """

    def __init__(
        self,
        policy: Any,
        step: Step,
        specs: EnvBase,
        device: torch.device | None,
        compile_options: Mapping[str, Any] | None,
        trust: bool,
    ) -> None:
        if isinstance(policy, torch.nn.Module):
            set_exploration_modules_spec_from_env(policy, specs)
        if isinstance(policy, torch.nn.Module) and compile_options is None:
            streamline(policy)
        self.step, self.device = step, device
        self._policy = policy
        self._calls = _plain_calls(policy) if trust or _takes_tensordict(policy, step) else _wrap(policy, step)
        if any(None in (step.dtypes.get(key, ...) for key in call[1]) for call in self._calls or ()):
            self._calls = None if isinstance(policy, TensorDictModuleBase) else self._calls
        if compile_options is not None and self._calls:
            self._calls = [(torch.compile(call, **compile_options), *keys) for call, *keys in self._calls]  # type: ignore[misc]
        elif compile_options is not None:
            self._policy = torch.compile(policy, **compile_options)
        self._writable = step.state | {as_key(key) for key in getattr(policy, "out_keys", ())}
        self._inputs: list[Key] = []
        self._first = True
        self._only: tuple[Callable[..., Any], Key, Key] | None = None  # one tensor in, one out

    def __call__(self, at: Any) -> None:
        step = self.step
        if self._only:
            call, source, target = self._only
            step.set(target, call(step.get(source, at)), at)
            return
        outputs = self._call_on_tensors(at) if self._calls else self._call_on_tensordict(at)
        if self._first:
            self._adopt(outputs, at)
        for key, value in outputs.items():
            step.set(key, value, at)

    def _call_on_tensors(self, at: Any) -> dict[Key, Any]:
        outputs: dict[Key, Any] = {}
        for call, in_keys, out_keys in self._calls or ():
            inputs = []
            for key in in_keys:
                value = outputs.get(key)
                if value is None and key in self.step.arrays:
                    value = self.step.get(key, at)
                    value = value if self.device is None else value.to(self.device)
                elif value is None and self._first:
                    return self._fall_back(at)
                inputs.append(value)
            result = call(*inputs)
            if type(result) is torch.Tensor and len(out_keys) == 1:
                outputs[out_keys[0]] = result
                if len(self._calls or ()) == len(in_keys) == 1 and self.device is None:
                    self._only = call, in_keys[0], out_keys[0]
                continue
            if not isinstance(self._policy, TensorDictModuleBase) and isinstance(result, tuple):
                out_keys += [(f"output{i}",) for i in range(len(out_keys), len(result))]
            if type(result) is not tuple or len(result) != len(out_keys) or not all(map(torch.is_tensor, result)):
                return self._fall_back(at)
            outputs.update((key, value) for key, value in zip(out_keys, result) if key != ("_",))
        return outputs

    def _fall_back(self, at: Any) -> dict[Key, Any]:
        """Leave unusual inputs and results, and their error messages, to tensordict."""
        if not isinstance(self._policy, TensorDictModuleBase):
            assert self._calls
            self._policy = TensorDictModule(self._policy, *self._calls[0][1:])
        self._calls = None
        return self._call_on_tensordict(at)

    def _call_on_tensordict(self, at: Any) -> dict[Key, Any]:
        step = self.step
        if not self._inputs:
            known = [key for key in step.arrays if key[0] not in ("next", "collector") and key not in step.actions]
            self._inputs, self._env_keys = [*known, TRAJ_IDS], {*known, TRAJ_IDS} - set(step.outputs)
        given = step.copies(self._inputs, at)
        data = step.tensordict(given, at)
        if self.device is not None:
            data = data.to(self.device)
            given = step.leaves(data)
        result = self._policy(data)
        if result is not None and not is_tensor_collection(result):
            raise TypeError(
                f"the policy was given a tensordict and returned {type(result).__name__}; return the tensordict, "
                "or wrap the policy in TensorDictModule(policy, in_keys=..., out_keys=...)"
            )
        return {
            key: value
            for key, value in step.leaves(data if result is None else result).items()
            if key not in self._env_keys or (key in self._writable and value is not given[key])
        }

    def _adopt(self, outputs: dict[Key, Any], at: Any) -> None:
        """The first call fixes the policy's keys. As in TorchRL, its actions keep their own form."""
        step, self._first = self.step, False
        for key in step.actions:
            if key not in outputs:
                raise KeyError(f"the policy wrote {list(outputs)}, but the env needs the action {key}")
            value, spec = outputs[key], step.arrays[key]
            if (
                not step.sealed
                and torch.is_tensor(value)
                and value.numel() == spec.size
                and value.shape[: len(step.shape)] == step.shape
                and value.is_floating_point() == (spec.dtype.kind == "f")
            ):
                step.add(key, value.dtype, value.shape[len(step.shape) :])
        step.outputs = list(outputs)
        if self._inputs:  # a policy sees what it wrote in the step before
            self._inputs += [key for key in outputs if key[0] != "next" and key not in self._inputs]


def _plain_calls(policy: Any) -> list[Call] | None:
    """The policy as calls on tensors, if tensordict would add nothing to them."""
    if not isinstance(policy, TensorDictModuleBase) or has_hooks(policy):
        return None
    if type(policy) in (TensorDictModule, SafeModule, Actor):
        if policy.inplace is not True or not calls_by_position(policy):
            return None
        return [(direct_call(policy.module), list(map(as_key, policy.in_keys)), list(map(as_key, policy.out_keys)))]
    if type(policy) is not TensorDictSequential or policy.partial_tolerant or policy.inplace not in (None, True):
        return None
    parts = [_plain_calls(policy[i]) for i in range(len(policy))]
    calls = [call for part in parts for call in part or ()]
    written = {key for call in calls for key in call[2]}
    return calls if all(parts) and written == set(map(as_key, policy.out_keys)) else None


def _takes_tensordict(policy: Any, step: Step) -> bool:
    if isinstance(policy, (TensorDictModuleBase, RandomPolicy)):
        return True
    required = [p for p in _parameters(policy) if p.default is p.empty]
    if required and all((p.name,) in step.observed for p in required):
        return False
    names = [p.name for p in required if "TensorDict" not in str(p.annotation)]
    if isinstance(policy, torch.nn.Module) and not set(names) <= {"td", "tensordict", "args", "kwargs"}:
        raise TypeError(
            f"the policy's forward takes {names}, which are not observation keys; wrap it in "
            "TensorDictModule(policy, in_keys=..., out_keys=...), or pass trust_policy=True if it takes a tensordict"
        )
    return True


def _wrap(policy: Any, step: Step) -> list[Call]:
    """As in TorchRL, a module whose arguments are named after observation keys returns the actions."""
    return [(policy, [(p.name,) for p in _parameters(policy) if (p.name,) in step.observed], list(step.actions))]


def _parameters(policy: Any) -> list[inspect.Parameter]:
    return list(inspect.signature(getattr(policy, "forward", policy)).parameters.values())
