"""The worker's own engines, as the inference process uses them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase

from torchrl_ext.batch import Key
from torchrl_ext.collectors.inference.replica import Replica
from torchrl_ext.collectors.policies.eager import EagerPolicy, Values
from torchrl_ext.collectors.policies.traced import TracedPolicy
from torchrl_ext.collectors.protocol.messages import Settings
from torchrl_ext.collectors.protocol.pickling import PolicyCopy
from torchrl_ext.collectors.step import Step
from torchrl_ext.collectors.tracing import Family

_MOST_TRACED_SIZES = 64
_BYTES_A_CALL = 1 << 22  # reading so many bytes of parameters takes about as long as a small policy's whole call


def make_engine(
    own: PolicyCopy, replica: Replica, step: Step, settings: Settings, pause: Callable[[], Any]
) -> EagerPolicy:
    """`pause` is called before work that is slow, and none of the policy's."""
    if replica.device and replica.device.type == "cuda":
        return _PinnedPolicy(own, step, settings, replica.device)
    if settings.traces and not replica.device and own is replica.own and len(replica.engines) < _MOST_TRACED_SIZES:
        size = sum(tensor.nbytes for tensor in own.module.parameters())
        replica.family = replica.family or Family(pause, weight=1 + size // _BYTES_A_CALL)
        return TracedPolicy(own, step, settings, replica.family)
    return EagerPolicy(own, step, settings, replica.device)


def eager(settings: Settings) -> Settings:
    return replace(settings, traces=False, compile_policy=None)


class _PinnedPolicy(EagerPolicy):
    """All copies go through pinned memory, which torch reuses, so a call waits for the GPU once."""

    def _upload(self, value: Any) -> Any:
        return value.pin_memory().to(self.device, non_blocking=True) if torch.is_tensor(value) else value

    def _outputs(self, given: Values, at: Any) -> Values:
        with torch.cuda.device(self.device):
            outputs = dict(super()._outputs(given, at))
            outputs |= {key: own.to("cpu", non_blocking=True) for key, own in outputs.items() if torch.is_tensor(own)}
            torch.cuda.current_stream().synchronize()
        return outputs


class SharedHead(TensorDictModuleBase):
    """One replica's head on all the rows, and then each worker's own tail on its rows.

    `tail(i)` gives the stages for the i-th worker, just before they run.
    """

    def __init__(
        self, head: Replica, out_keys: Sequence[Key], rows: list[int], tail: Callable[[int], list[Any]]
    ) -> None:
        super().__init__()
        self.in_keys, self.out_keys = head.own.policy.in_keys, list(out_keys)
        self._stages, self._rows, self._tail = head.stages()[0], rows, tail

    def as_copy(self) -> PolicyCopy:
        return PolicyCopy(self, self)

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        parts = _through(self._stages, data.copy()).split(self._rows)
        parts = [_through(self._tail(i), part).select(*self.out_keys, strict=False) for i, part in enumerate(parts)]
        return data.update(torch.cat(parts))


def _through(stages: Sequence[Any], data: TensorDictBase) -> TensorDictBase:
    for stage in stages:
        data = stage(data)
    return data
