"""Send a policy's weights to workers that run free, at moments when its optimizers have left them whole."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torchrl_ext.collectors.parent.weights import Source

_MOST_TIME_ON_WEIGHTS = 0.05
_QUIET_AFTER_UPDATE_S = 0.05
_QUIET_WITHIN_UPDATE_S = 0.75  # after which the optimizers that have not stepped are no longer waited for


class OptimizerFollower:
    """An update is over when every trainable weight has been stepped, or just before one is stepped again.

    The learner's thread sends it then, unless sending has had its share of the time. What is left unsent when the
    learner goes quiet, `tick` sends from another thread. It calls `refresh(False)`, which must not look into the
    policy: a loss may have its target weights in there.
    """

    def __init__(self, sources: Sequence[Source], refresh: Callable[[bool], None]) -> None:
        self._refresh, self._pid = refresh, os.getpid()
        self._trainable = [tensor for source in sources for tensor in source.seen.values() if tensor.requires_grad]
        self._lock = threading.RLock()  # a step does not begin while weights are read
        self._trained: WeakKeyDictionary[Optimizer, tuple[int, set[int]]] = WeakKeyDictionary()
        self._stepping: WeakSet[Optimizer] = WeakSet()
        self._stepped: set[int] = set()  # in this update, as indices into `_trainable`
        self._has_optimizer = False
        self._not_before = 0.0
        self._send_at: float | None = None  # if no step comes first
        self._hooks = [
            register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step)),
            register_optimizer_step_post_hook(torch.compiler.disable(self._after_step)),
        ]

    def stop(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def tick(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                if self._send_at is not None and monotonic() >= self._send_at and not self._stepping:
                    self._send(look=False)
            finally:
                self._lock.release()

    def _trained_by(self, optimizer: Optimizer) -> set[int]:
        groups = optimizer.param_groups
        if self._trained.get(optimizer, (None,))[0] != len(groups):
            own = {_memory(tensor) for group in groups for tensor in group["params"]}
            self._trained[optimizer] = len(groups), {i for i, t in enumerate(self._trainable) if _memory(t) in own}
        return self._trained[optimizer][1]

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if os.getpid() == self._pid and (trained := self._trained_by(optimizer)):
            with self._lock:
                self._stepping.discard(optimizer)  # its last step may have raised
                if trained & self._stepped:
                    self._end_update()
                self._stepping.add(optimizer)
                self._has_optimizer = True

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if os.getpid() != self._pid:
            return
        trained = self._trained_by(optimizer)
        # A policy that no optimizer steps may be a copy, or an average, of the network that this one trains.
        if trained or not self._has_optimizer:
            with self._lock:
                self._stepping.discard(optimizer)
                self._stepped |= trained
                whole = len(self._stepped) == len(self._trainable) > 0
                self._send_at = monotonic() + (_QUIET_AFTER_UPDATE_S if whole else _QUIET_WITHIN_UPDATE_S)
                if whole or not trained:
                    self._end_update()
                if not trained:  # the copy is made after the step
                    self._send_at = monotonic() + _QUIET_WITHIN_UPDATE_S

    def _end_update(self) -> None:
        self._stepped.clear()
        if monotonic() >= self._not_before and not self._stepping:
            self._send(look=True)

    def _send(self, look: bool) -> None:
        began, self._send_at = monotonic(), None
        self._refresh(look)
        self._not_before = began + (monotonic() - began) / _MOST_TIME_ON_WEIGHTS


def _memory(tensor: torch.Tensor) -> int:
    """The same for a weight and for views of it. Tensors of other classes may have no memory of their own."""
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.numel() and not tensor.is_sparse
    return tensor.untyped_storage().data_ptr() if plain else id(tensor)
