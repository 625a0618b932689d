"""Run a worker's policy with torch."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensordict import is_tensor_collection
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torchrl.modules import Actor, RandomPolicy, SafeModule

from torchrl_ext._private import calls_by_position, has_hooks, is_compiled
from torchrl_ext.batch import TRAJ_IDS, Key, as_key
from torchrl_ext.collectors.policies.base import Policy
from torchrl_ext.collectors.protocol.messages import Settings
from torchrl_ext.collectors.protocol.pickling import PolicyCopy
from torchrl_ext.collectors.step import Step

Call = tuple[Callable[..., Any], list[Key], list[Key]]  # a function of tensors, its in_keys, its out_keys
Values = Mapping[Key, Any]


class _NeedsTensordict(Exception):
    """Unusual inputs and results, and their error messages, are left to tensordict."""


class EagerPolicy(Policy):
    """Gives the policy copies of the current keys, and stores what it writes.

    A plain `TensorDictModule`, or a sequence of them, is called on tensors: building a tensordict for it
    would cost as much as a small network does.
    """

    def __init__(self, own: PolicyCopy, step: Step, settings: Settings, device: torch.device | None) -> None:
        super().__init__(own, step)
        self.device = device
        self._options = None if settings.compile_policy is None else dict(settings.compile_policy)
        self._calls_before_compiling = self._options.pop("warmup", 0) if self._options else 0
        self._has_compiled_parts = any(map(is_compiled, (own.policy, *own.module.modules())))
        self._takes_tensors = not (settings.trust_policy or _takes_tensordict(own.policy, step))
        self._plain = True  # until it turns out to need a tensordict
        self._env_keys: list[Key] = []  # known from the first call on
        self._acted = False
        self._compiled: dict[Any, Callable[..., Any]] = {}
        self._policy: Any = None
        self._calls: list[Call] | None = None
        self._inputs: list[Key] = []
        self._writable: set[Key] = set()

    def describe(self) -> str:
        return "torch" if self.device is None else f"torch (on {self.device})"

    def refresh(self) -> None:
        self._inputs = []

    def take_over(self, known: list[Key]) -> None:
        """Go on from a first call that another engine has made, when the step's `env_keys` were these."""
        self._env_keys, self._acted = known, True

    def _prepare(self) -> None:
        """Choose how to call the policy as it is now, and on which keys."""
        step, policy = self.step, self.own.policy
        self._env_keys = self._env_keys or env_keys(step)
        calls = _named_call(policy, step) if self._takes_tensors else _plain_calls(policy)
        read = {key for call in calls or () for key in call[1]}
        if calls and self._plain and all(step.dtypes.get(key, ...) is not None for key in read):
            self._policy, self._calls, self._inputs = policy, calls, [key for key in read if key in step.arrays]
            return
        if calls and self._takes_tensors:
            policy = TensorDictModule(*calls[0])
        self._policy, self._calls = policy, None
        self._writable = step.state | {as_key(key) for key in getattr(policy, "out_keys", ())}
        written = [key for key in step.outputs if key[0] != "next" and self._acted]  # in the step before
        self._inputs = list(dict.fromkeys([*self._env_keys, *written]))

    def act(self, at: Any) -> None:
        if not self._inputs:
            self._prepare()
        try:
            outputs = self._outputs({key: self.step.get(key, at) for key in self._inputs}, at)
        except _NeedsTensordict:
            self._plain = False
            self.refresh()
            return self.act(at)
        if not self._acted:
            self._adopt(outputs)
        for key, value in outputs.items():
            self.step.set(key, value, at)

    def _outputs(self, given: Values, at: Any) -> Values:
        return self._compute(at, True, given)

    def _compute(self, at: Any, may_compile: bool, given: Values) -> Values:
        if self.device is not None:
            given = {key: self._upload(value) for key, value in given.items()}
        function: Any = _in_turn if self._calls else self._policy
        if self._options is not None and may_compile:
            function = self._maybe_compiled(function)
        if self._compiled or self._has_compiled_parts:  # or under CUDA graphs, each part would void the last's outputs
            torch.compiler.cudagraph_mark_step_begin()
        if self._calls:
            return function(self._calls, given, self._takes_tensors)
        data = self.step.tensordict(dict(given), at)
        if self.device is not None:
            data = data.to(self.device)
        result = function(data)
        if result is not None and not is_tensor_collection(result):
            raise TypeError(
                f"the policy was given a tensordict and returned {type(result).__name__}; return the tensordict, "
                "or wrap the policy in TensorDictModule(policy, in_keys=..., out_keys=...)"
            )
        return {
            key: value
            for key, value in self.step.leaves(data if result is None else result).items()
            if key not in self._env_keys or (key in self._writable and value is not given[key])
        }

    def _upload(self, value: Any) -> Any:
        return value.to(self.device)

    def _maybe_compiled(self, function: Any) -> Callable[..., Any]:
        if self._calls_before_compiling > 0:
            self._calls_before_compiling -= 1
            return function
        if function not in self._compiled:
            self._compiled = {function: torch.compile(function, **self._options or {})}
        return self._compiled[function]

    def _adopt(self, outputs: Values) -> None:
        """The first call fixes the policy's keys. As in TorchRL, its actions keep their own form."""
        step = self.step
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
        step.outputs, self._acted = list(outputs), True
        self.refresh()


def env_keys(step: Step) -> list[Key]:
    """What a policy is given in its first call."""
    known = [key for key in step.arrays if key[0] not in ("next", "collector") and key not in step.actions]
    return [*known, TRAJ_IDS]


def _in_turn(calls: list[Call], given: Values, names_extras: bool) -> Values:
    """With `names_extras`, results beyond the actions are kept as "output1" and so on, as TorchRL does."""
    outputs: dict[Key, Any] = {}
    for call, in_keys, out_keys in calls:
        if not all(key in outputs or key in given for key in in_keys):
            raise _NeedsTensordict
        result = call(*[outputs[key] if key in outputs else given[key] for key in in_keys])
        results = result if isinstance(result, tuple) else (result,)
        if names_extras:
            out_keys = [*out_keys, *((f"output{i}",) for i in range(len(out_keys), len(results)))]
        if len(results) != len(out_keys) or not all(isinstance(value, torch.Tensor) for value in results):
            raise _NeedsTensordict
        outputs.update({key: value for key, value in zip(out_keys, results) if key != ("_",)})
    return outputs


def _plain_calls(policy: Any) -> list[Call] | None:
    """The policy as calls on tensors, if tensordict would add nothing to them."""
    if not isinstance(policy, TensorDictModuleBase) or has_hooks(policy):
        return None
    if type(policy) in (TensorDictModule, SafeModule, Actor):
        if policy.inplace is not True or not calls_by_position(policy):
            return None
        return [(policy.module, list(map(as_key, policy.in_keys)), list(map(as_key, policy.out_keys)))]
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


def _named_call(policy: Any, step: Step) -> list[Call]:
    """As in TorchRL, a module whose arguments are named after observation keys returns the actions."""
    return [(policy, [(p.name,) for p in _parameters(policy) if (p.name,) in step.observed], list(step.actions))]


def _parameters(policy: Any) -> list[inspect.Parameter]:
    return list(inspect.signature(getattr(policy, "forward", policy)).parameters.values())
