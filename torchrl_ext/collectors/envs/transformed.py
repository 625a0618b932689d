"""An env's own transform objects: runs of known ones are traced, and any other is called between them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import groupby
from operator import is_
from typing import Any

import numpy as np
import torchrl.envs as rl
from torch import Tensor
from torch.nn.parameter import is_lazy

from torchrl_ext._private import PHASES, call_of, namespaces_of, sees_the_step_before, skipped_step
from torchrl_ext.batch import Key, as_key
from torchrl_ext.collectors.envs.known import as_built, flatten, is_known
from torchrl_ext.collectors.envs.sources import NEXT, RESET, EnvSource, Form, Source, Values, to_tensors, to_values
from torchrl_ext.collectors.step import leaves
from torchrl_ext.collectors.tracing.tracer import Tracer

_PARTIAL = ("_step",)


class _Run:
    """Neighbouring transforms in one phase. They change `values`; `context` is the step before, or the request."""

    def __init__(self, transforms: Sequence[rl.Transform], phase: str, form: Form) -> None:
        self.phase, self.form = phase, form
        self.calls = [call for transform in transforms if (call := call_of(transform, phase))]
        self._in_steps = any(call_of(own, step) for own in transforms for step in ("inverse", "step"))
        self._needs_context = phase != "step" or any(map(sees_the_step_before, transforms))
        self.prefix = NEXT if phase == "step" else ()
        self.names = ", ".join(getattr(vars(own).get("func"), "__name__", type(own).__name__) for own in transforms)

    def __call__(self, context: Values, values: Values) -> Values:
        form = self.form
        given = to_tensors(context, copy=True) if self._needs_context else {}
        before, data = form.nest(given), form.tensordict(values, self.prefix)
        for call in self.calls:
            data = call(before, data)
        added = {key: value for key, value in leaves(before).items() if value is not given.get(key)}
        context.update(to_values(added, len(form.shape)))
        return form.values(data, self.prefix)

    def note(self) -> str | None:
        return f"{self.names} is no known transform, and runs eagerly{'' if self._in_steps else ' in resets'}"


class _KnownRun(_Run):
    """Only the keys that the transforms write pass through the tracer."""

    def __init__(self, transforms: Sequence[rl.Transform], phase: str, form: Form, traces: bool) -> None:
        super().__init__(transforms, phase, form)
        self.tracer = Tracer(self._changes, transforms, enabled=traces)
        self._arrays: list[Any] = []  # those of the last call, and their keys, shapes and dtypes
        self._signature: list[Any] = []
        self._context: list[Key] = []
        self._values: list[Key] = []
        self._dropped: list[Key] = []  # keys of `_values` that the transforms remove
        self._attributes = [table for own in transforms for table in namespaces_of(own)]
        self._remember()

    def _remember(self) -> None:
        self._before = [table.copy() for table in self._attributes]
        held = [own for table in self._attributes for own in table.values()]
        self._state = [own for own in held if isinstance(own, Tensor) and not is_lazy(own)]
        self._addresses = [own.data_ptr() for own in self._state]

    def _were_changed(self) -> bool:
        """Any code can change a transform in the middle of a batch, as a curriculum does a step limit."""
        try:
            return self._attributes != self._before or [own.data_ptr() for own in self._state] != self._addresses
        except (RuntimeError, ValueError):  # two arrays were compared
            return True

    def __call__(self, context: Values, values: Values) -> Values:
        if self._were_changed():
            self._remember()
            self.tracer.refresh()
        if self.phase == "reset" and (len(context) > 1 or RESET not in context):
            return super().__call__(context, values)  # the first reset, or one whose request has further keys
        given = context | values
        # Most sources fill the same arrays in every call, which is quicker to see than that they are alike.
        if len(given) != len(self._arrays) or not all(map(is_, given.values(), self._arrays)):
            self._arrays = list(given.values())
            signature = [(key, value.shape, value.dtype) for key, value in given.items()]
            if signature != self._signature:
                self._signature, self._context, self._values = signature, list(context), list(values)
                self.tracer.restart()
        changes = self.tracer.run(given)
        if changes is None:
            changes = to_values(self.tracer.call(to_tensors(given, copy=False)), len(self.form.shape))
        for key in self._dropped:
            del values[key]
        values.update(changes)
        return values

    def _changes(self, given: Values) -> Values:
        before = self.form.nest({key: given[key] for key in self._context})
        data = self.form.nest({key: given[key] for key in self._values}, self.prefix)
        for call in self.calls:
            data = call(before, data)
        result = leaves(data, self.prefix)
        self._dropped = [key for key in self._values if key not in result]
        return {key: value for key, value in result.items() if value is not given.get(key) or key not in self._values}

    def note(self) -> str | None:
        if self.tracer.reason:
            return f"eager in the {self.phase} of {self.names}: {self.tracer.reason}"
        return "traced" if self.tracer.traced else None


class _LivesRun(_Run):
    """The step of an `EndOfLifeTransform` over one Atari env, without its search for the emulator."""

    def __init__(self, transforms: Sequence[rl.Transform], phase: str, form: Form) -> None:
        super().__init__(transforms, phase, form)
        (own,) = transforms
        self._root, self._path = own.parent.base_env.unwrapped, own.eol_attribute[1:]
        self._lives, self._done, self._ended = (as_key(key) for key in (own.lives_key, own.done_key, own.eol_key))

    @staticmethod
    def serves(transform: rl.Transform) -> bool:
        if type(transform) is not rl.EndOfLifeTransform or transform.eol_attribute[0] != "unwrapped":
            return False
        base = transform.parent.base_env
        return isinstance(base, rl.GymWrapper) and not base.batch_size

    def __call__(self, context: Values, values: Values) -> Values:
        lives = reduce(getattr, self._path, self._root)
        lives = np.asarray(lives() if callable(lives) else lives)
        values[NEXT + self._ended] = values[NEXT + self._done] | (context[self._lives] > lives)
        values[NEXT + self._lives] = lives
        return values

    def note(self) -> str | None:
        return None


class Transformed(Source):
    """What a `TransformedEnv` does around its base's step and reset. The collector's own transforms join the env's."""

    def __init__(self, env: rl.TransformedEnv, make_base: Callable[[rl.EnvBase], Source], traces: bool) -> None:
        self.env, self.form, self.traces = env, Form(env), traces
        joined = as_built(env) is not env and type(env.base_env) is rl.TransformedEnv
        self._layers = [env.base_env, env] if joined else [env]
        self.base = make_base(self._layers[0].base_env)
        super().__init__([self.base])
        self._plan: list[Any] = []  # for each phase, the transforms that act in it and how they are run
        self.refresh()

    @property
    def name(self) -> str:
        return f"{self.base.name} under {self._count} transform{'' if self._count == 1 else 's'}"

    def refresh(self) -> None:
        super().refresh()
        transforms = [own for layer in self._layers for own in flatten(layer.transform)]
        if not isinstance(self.base, EnvSource):  # the driver finds the final observations itself
            transforms = [own for own in transforms if type(own) is not rl.VecGymEnvTransform]
        plan = [[(own, _kind(own, phase)) for own in transforms if call_of(own, phase)] for phase in PHASES]
        if plan != self._plan:
            self._plan = plan
            self._count = len(transforms)
            self._inverses, self._steps, self._preparations, self._resets = runs = list(map(self._runs, PHASES, plan))
            self._all = [run for own in runs for run in own]
            self._tracers = [run.tracer for run in self._all if isinstance(run, _KnownRun)]
        for tracer in self._tracers:
            tracer.refresh()

    def _runs(self, phase: str, plan: list[tuple[rl.Transform, Any]]) -> list[_Run]:
        runs: list[_Run] = []
        for kind, members in groupby(plan[::-1] if phase in ("inverse", "prepare") else plan, lambda own: own[1]):
            transforms = [transform for transform, _ in members]
            if kind is _KnownRun:
                runs.append(_KnownRun(transforms, phase, self.form, self.traces))
            else:
                runs += [kind([transform], phase, self.form) for transform in transforms]
        return runs

    def seed(self, seed: int, static: bool) -> int:
        for tracer in self._tracers:
            tracer.restart()
        return super().seed(seed, static)

    def step(self, current: Values, preset: Values) -> Values:
        base, current = self.base, current.copy()
        if self._inverses:
            current = _through(self._inverses, {}, current)
        if _PARTIAL in current and not current[_PARTIAL].all():  # a transform has asked to leave envs out
            if not current[_PARTIAL].any():
                return preset | self.form.values(skipped_step(self.env, self.form.tensordict(current)), NEXT)
            base = EnvSource(self._layers[0].base_env, "")
        return _through(self._steps, current, base.step(current, preset))

    def reset(self, request: Values) -> Values:
        request = _through(self._preparations, {}, request.copy())
        return _through(self._resets, request, self.base.reset(request))

    def notes(self) -> list[str]:
        return super().notes() + [note for run in self._all if (note := run.note())]


def _through(runs: Sequence[_Run], context: Values, values: Values) -> Values:
    for run in runs:
        values = run(context, values)
    return values


def _kind(transform: rl.Transform, phase: str) -> type[_Run]:
    if is_known(transform):
        return _KnownRun
    return _LivesRun if phase == "step" and _LivesRun.serves(transform) else _Run
