"""Run a worker's policy as a traced program wherever that is safe, and eagerly otherwise."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from torchrl_ext.batch import Arrays, as_key
from torchrl_ext.collectors.policies.eager import EagerPolicy, Values
from torchrl_ext.collectors.protocol.messages import Settings
from torchrl_ext.collectors.protocol.pickling import PolicyCopy
from torchrl_ext.collectors.step import Step
from torchrl_ext.collectors.tracing import Family, Tracer

_MOST_TRACERS = 64


class TracedPolicy(EagerPolicy):
    """Where some envs idle, each number of active ones has a trace of its own: no row of a batch is made up."""

    def __init__(self, own: PolicyCopy, step: Step, settings: Settings, family: Family | None = None) -> None:
        super().__init__(own, step, settings, None)
        self._family = family
        self._tracers: dict[int | None, Tracer] = {}  # by the number of active envs; None for all
        self._traced_policy = own.policy
        self._bound: Arrays | None = None  # the program's outputs that `_copies` is for
        self._copies: list[tuple[np.ndarray, np.ndarray]] = []

    def act(self, at: Any) -> None:
        arrays = self.step.arrays
        tracer = self._tracers.get(None if at is ... else int(np.count_nonzero(at)))
        outputs = tracer.run(arrays, at) if tracer else None
        if outputs is None:
            super().act(at)
        elif outputs is self._bound:
            for target, value in self._copies:
                target[...] = value
        else:
            for key, value in outputs.items():
                self.step.set(key, value, at)
            if at is ... and self.step.sealed and all(arrays[key].dtype == outputs[key].dtype for key in outputs):
                self._bound, self._copies = outputs, [(arrays[key], value) for key, value in outputs.items()]

    def _outputs(self, given: Values, at: Any) -> Values:
        active = None if at is ... else int(np.count_nonzero(at))
        if active not in self._tracers:
            if self._unusable_input() or len(self._tracers) >= _MOST_TRACERS:
                return super()._outputs(given, at)
            at = at if at is ... else at.copy()  # only its count matters
            compiled, plain = partial(self._compute, at, True), partial(self._compute, at, False)
            self._tracers[active] = Tracer(
                compiled, [self.own.policy, self.own.module], recorded=plain, family=self._family
            )
        return self._tracers[active].call(given)

    def _unusable_input(self) -> str | None:
        """A trace cannot see what the policy does with text and other objects."""
        declared = getattr(self.own.policy, "in_keys", None)
        for key in (key for key in self._inputs if self.step.dtypes[key] is None):
            if declared is None or any(key[: len(own)] == own for own in map(as_key, declared)):
                return f"the policy is given {key}, which is no tensor"
        return None

    def is_pure_trace(self) -> bool:
        return None in self._tracers and self._tracers[None].is_pure

    def describe(self) -> str:
        tracers = self._tracers.values()
        if any(tracer.traced for tracer in tracers):
            return "onnxruntime (traced)"
        reason = self._unusable_input() or next(filter(None, (tracer.reason for tracer in tracers)), "warming up")
        return f"torch ({reason})"

    def refresh(self) -> None:
        super().refresh()
        if self.own.policy is not self._traced_policy:
            self._traced_policy = self.own.policy
            self._tracers.clear()
        for tracer in self._tracers.values():
            tracer.refresh()

    def restart(self, seed: int) -> None:
        self._tracers.clear()
