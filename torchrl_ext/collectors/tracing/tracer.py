"""When a function runs eagerly, and when as a trace.

Everything here goes by counts of calls and never by time, so that seeded runs repeat.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.nn.parameter import is_lazy

from torchrl_ext.batch import Arrays, Key
from torchrl_ext.collectors.tracing.graph import Function, Untraceable
from torchrl_ext.collectors.tracing.purity import Reads
from torchrl_ext.collectors.tracing.recorder import Recorder
from torchrl_ext.collectors.watch import Watch

if TYPE_CHECKING:
    from torchrl_ext.collectors.tracing.trace import Trace

WARM_UP_CALLS = 1000  # eager calls that cost about as much as importing the libraries and tracing do
_CHECKS = 3  # calls in a row on which a trace must agree with the function before it takes its place
_MOST_DISAGREEMENTS = 8  # before such a row. Rounding alone can tip a near tie
_LONGEST_UNCHECKED = 8192
_SPARE_DETOURS = 64
_OWN_SHARE = 16  # a member of a family makes at least one in so many of its warm-up's calls itself


@dataclass
class Family:
    """Tracers of one function, for inputs of several sizes. They warm up together, and keep no copies of weights."""

    before_translating: Callable[[], Any]
    weight: int  # how many calls of the warm-up each one counts as
    eager_calls: int = 0


class Tracer:
    """Speeds up `function`, which maps tensors to tensors by key and keeps its state in `modules`.

    Try `run`, and where that gives None use `call`. The inputs must keep their keys, shapes and dtypes.
    `recorded` is the same function without `torch.compile`, if it has that.
    """

    def __init__(
        self,
        function: Function,
        modules: Sequence[Any],
        enabled: bool = True,
        recorded: Function | None = None,
        family: Family | None = None,
    ) -> None:
        self.function, self.modules, self.enabled = function, modules, enabled
        self._recorded, self._family = recorded or function, family
        self.restart()

    def restart(self) -> None:
        """Behave from now on as a new tracer would."""
        self._begin(WARM_UP_CALLS, None)

    def _begin(self, warm_up: int, reason: str | None) -> None:
        self.reason = reason  # why the function runs eagerly
        self._warm_up, self._eager_calls = warm_up, 0
        self._reads: Reads | None = None  # there from a recording on, also from one that was refused
        self._trace: Trace | None = None
        self._unchecked = 0  # calls that may run traced before the next check
        self._traced_calls = self._detours = 0  # a detour is a call that takes another path than the trace
        self._agreements = self._disagreements = 0

    def _start_over(self, reason: str | None) -> None:
        """If the last recording did not pay, the next one waits longer."""
        self._begin(WARM_UP_CALLS if self._traced_calls >= WARM_UP_CALLS else 2 * self._warm_up, reason)

    @property
    def traced(self) -> bool:
        return self._trace is not None and self._traced_calls > 0

    @property
    def is_pure(self) -> bool:
        """Whether it is traced, and changes no state."""
        return self._trace is not None and self._traced_calls > 0 and not self._trace.changes_state

    def run(self, arrays: Mapping[Key, np.ndarray], at: Any = ...) -> Arrays | None:
        """The outputs for the rows `at`, in buffers that the next call overwrites; None if it has to be eager."""
        trace = self._trace
        if not self._unchecked or trace is None:
            return None
        if trace.reads.has_guards and (change := trace.reads.changed()):
            self._start_over(change)
            return None
        outputs = trace.run(arrays, at)
        if outputs is None:
            self._note_detour()
        else:
            self._unchecked -= 1
            self._traced_calls += 1
        return outputs

    def call(self, tensors: Mapping[Key, Any]) -> Mapping[Key, Any]:
        """The function's own result. It is called exactly once."""
        if self._trace and not self._unchecked:
            return self._check(self._trace, tensors)
        self._eager_calls += 1
        calls = self._eager_calls
        if self._family:
            self._family.eager_calls += 1
            calls = self._family.weight * min(self._family.eager_calls, _OWN_SHARE * calls)
        if self.enabled and not self._reads and calls > self._warm_up:
            return self._record(tensors)
        return self.function(tensors)

    def refresh(self) -> None:
        """Call this after anyone else may have changed the modules, their weights included."""
        if self._reads and (self._reads.modules_changed() or (self._trace and not self._trace.follow_state())):
            self._start_over(self.reason or "its attributes or modes have changed, and it is warming up again")

    def _record(self, tensors: Mapping[Key, Any]) -> Mapping[Key, Any]:
        reads = Reads(self.modules)
        recorder = Recorder([own for own in Watch(self.modules).tensors if not is_lazy(own)])
        with reads.observe():
            outputs = recorder.record(self._recorded, tensors)
        self._reads = reads
        if self._family:
            self._family.before_translating()
        try:
            reads.inspect()
            if recorder.refusal:
                raise Untraceable(recorder.refusal)
            from torchrl_ext.collectors.tracing.trace import Trace  # which imports ONNX Runtime

            self._trace = Trace(recorder.graph, reads, may_freeze=self._family is None)
        except Untraceable as refusal:
            self.reason = str(refusal)
        except Exception as error:
            self.reason = f"it could not be translated: {error!r}"
        return outputs

    def _check(self, trace: Trace, tensors: Mapping[Key, Any]) -> Mapping[Key, Any]:
        outputs, agreed = trace.compare(self.function, tensors)
        if change := trace.reads.changed():
            self._trace, self.reason = None, change
        elif trace.reads.modules_changed() or trace.state_moved():
            self._trace, self.reason = None, "each call replaces attributes of its modules"
        elif agreed is None:
            self._note_detour()
        elif agreed:
            self._agreements += 1
            if self._agreements >= _CHECKS:
                self.reason, self._disagreements = None, 0
                self._unchecked = min(max(4 * self._traced_calls, 64), _LONGEST_UNCHECKED)
        else:
            trace.follow_state()  # another thread may be training the weights
            self._agreements, self._disagreements = 0, self._disagreements + 1
            if self._disagreements > _MOST_DISAGREEMENTS:
                self._trace, self.reason = None, "a replay of one call did not give the results of later ones"
        return outputs

    def _note_detour(self) -> None:
        self._detours += 1
        if self._detours > self._traced_calls + _SPARE_DETOURS:
            self._start_over("its calls take different paths through torch or TorchRL")
