"""Policies that depend on more than their tensors stay live, long after tracing would have begun."""

import functools
import itertools
import multiprocessing
import os
import random
import time
import types
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.data import Categorical
from torchrl.modules import EGreedyModule

from tests.tracing import zoo
from tests.tracing.zoo import is_traced
from torchrl_ext import Collector, MultiSyncCollector

STEPS = 150
calls = 0
LEVEL = 0.0
settings = types.SimpleNamespace(level=0.0)


def showing(module):
    """A policy that stores what `module` makes of the observation."""
    return TensorDictModule(lambda x: (x[..., :2], module(x) + 0 * x[..., :1]), ["observation"], ["action", "shown"])


class Counter(nn.Module):
    count = 0

    def forward(self, x):
        self.count += 1
        return self.count // 100


class ClassCounter(nn.Module):
    counts = (0,)

    def forward(self, x):
        type(self).counts = (self.counts[0] + 1,)
        return self.counts[0] // 100 - ClassCounter.counts[0] // 10**9


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1))

    def forward(self, x):
        self.total = self.total + 1
        return self.total // 100


class Logs(nn.Module):
    def __init__(self):
        super().__init__()
        self.log = []

    def forward(self, x):
        self.log.append(x)
        return len(self.log) // 100


def global_counter(x):
    global calls
    calls += 1
    return calls // 100


def closure_counter():
    count = 0

    def forward(x):
        nonlocal count
        count += 1
        return count // 100

    return forward


def default_counter():
    def forward(x, seen={"calls": 0}):  # noqa: B006
        seen["calls"] += 1
        return seen["calls"] // 100

    return forward


def array_counter():
    count = np.zeros(1)
    return lambda x: float(np.add(count, 1, out=count)[0] // 100)


def hooked():
    module, count = nn.Identity(), itertools.count(1)
    module.register_forward_hook(lambda *_: next(count) // 100)
    return module


def iterator():
    count = itertools.count(1)
    return lambda x: next(count) // 100


COUNTERS = {
    "attribute": (Counter, "count"),
    "class attribute": (ClassCounter, "counts"),
    "replaced buffer": (Remembers, "total"),
    "list": (Logs, "log"),
    "global": (lambda: global_counter, "calls"),
    "closure": (closure_counter, "count"),
    "default argument": (default_counter, "seen"),
    "array": (array_counter, "count"),
    "hook": (hooked, "count"),
    "iterator": (iterator, "count"),
}


@pytest.mark.parametrize("name", COUNTERS)
def test_a_counter_counts_every_call_although_the_result_changes_rarely(name):
    make, culprit = COUNTERS[name]
    with Collector(zoo.continuous, showing(make()), frames_per_batch=STEPS) as collector:
        shown = torch.cat([collector.next(), collector.next()])["shown"].flatten().tolist()
        assert not is_traced(collector) and culprit in repr(collector)
    assert shown == [call // 100 for call in range(1, 2 * STEPS + 1)]


def imports_inside(x):
    import random

    return random.random() < 0.03


def library_choice(x):
    return random.random() < 0.03


class LibraryChoice(nn.Module):
    """As torchvision's `RandomChoice`: trusted code that draws from Python's generator."""

    forward = staticmethod(types.FunctionType(library_choice.__code__, {"random": random, "__name__": "torchvision"}))


RARELY = {
    "numpy": lambda x: np.random.rand() < 0.03,
    "numpy's generator": functools.partial(lambda rng, x: rng.random() < 0.03, np.random.default_rng(0)),
    "numpy's function": functools.partial(lambda draw, x: draw() < 0.03, np.random.rand),
    "python": lambda x: random.random() < 0.03,
    "python's method": functools.partial(lambda draw, x: draw(0, 1) < 0.03, random.uniform),
    "imported inside": imports_inside,
    "the clock": lambda x: time.perf_counter_ns() // 1000 % 33 == 0,
    "the system": lambda x: os.urandom(1)[0] < 8,
    "a space": functools.partial(lambda space, x: space.sample() == 0, zoo.spaces.Discrete(33)),
    "torch, read into Python": lambda x: torch.rand(()).item() < 0.03,
    "a library's module": functools.partial(lambda pick, x: pick(x), LibraryChoice()),
    "a generator": functools.partial(lambda rng, x: torch.rand(1, generator=rng) < 0.03, torch.Generator()),
}


@pytest.mark.parametrize("name", RARELY)
def test_rare_events_from_outside_go_on(name):
    policy = showing(lambda x: torch.as_tensor(RARELY[name](x)).float())
    with Collector(zoo.continuous, policy, frames_per_batch=1000) as collector:
        assert 0 < collector.next()["shown"][100:].sum() < 200
        assert not is_traced(collector) and "warming up" not in repr(collector)


ON_DATA = {
    "if": lambda x: 1.0 if x[0] > 1.9 else 0.0,
    "item": lambda x: float(x[0].item() > 1.9),
    "tolist": lambda x: float(x.tolist()[0] > 1.9),
    "numpy": lambda x: float(np.asarray(x)[0] > 1.9),
    "a list of tensors": lambda x: torch.tensor([x[0] > 1.9]).float(),
    "a keyword list": lambda x: torch.tensor(data=[x[0] > 1.9]).float(),
    "new": lambda x: x.new([x[0] > 1.9]),
    "an index list": lambda x: torch.eye(2)[[1], [(x[0] > 1.9).long()]],
    "a mask": lambda x: len(x[:1][x[:1] > 1.9]),
    "any": lambda x: float(any(x[:1] > 1.9)),
    "equal": lambda x: float(not torch.equal(x[:1].clamp(max=1.9), x[:1])),
}


@pytest.mark.parametrize("name", ON_DATA)
def test_branches_on_data(name):
    with Collector(zoo.continuous, showing(ON_DATA[name]), frames_per_batch=400) as collector:
        collector.set_seed(0)
        batch = collector.next()
        assert not is_traced(collector), repr(collector)
    assert batch["shown"].any() and torch.equal(batch["shown"], (batch["observation"][:, :1] > 1.9).float())


@dataclass
class Config:
    level: float = 0.0


@dataclass(slots=True)
class Slots:
    level: float = 0.0


class Configured(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.field = config, "level"

    def forward(self, x):
        return getattr(self.config, self.field)


def readers(directory):
    """Pairs of a function that reads a level, and one that sets it."""
    config, table, array, tensor = Config(), {"level": 0.0}, np.zeros(1), torch.zeros(1)
    value, raw = multiprocessing.Value("d"), multiprocessing.RawValue("d")
    data, file = TensorDict(level=torch.zeros(1)), Path(directory, "level")
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([nn.Parameter(torch.zeros(1))]), 1)
    slots, replaced, reloaded, level = Slots(), type("Replaced", (nn.Module,), {})(), lambda x: 0.0, 0.0

    def set_level(new):
        nonlocal level
        level = new

    return {
        "global": (lambda x: LEVEL, lambda new: globals().update(LEVEL=new)),
        "namespace": (lambda x: settings.level, lambda new: setattr(settings, "level", new)),
        "closure": (lambda x: level, set_level),
        "config": (Configured(config), lambda new: setattr(config, "level", new)),
        "slots": (lambda x: slots.level, lambda new: setattr(slots, "level", new)),
        "scheduler": (lambda x: scheduler.get_last_lr()[0], lambda new: scheduler.load_state_dict({"_last_lr": [new]})),
        "method": (replaced, lambda new: setattr(type(replaced), "forward", lambda self, x: new)),
        "code": (reloaded, lambda new: setattr(reloaded, "__code__", eval(f"lambda x: {new}").__code__)),
        "dict": (lambda x: table["level"], lambda new: table.update(level=new)),
        "array": (lambda x: torch.from_numpy(array).float(), array.fill),
        "tensor": (lambda x: tensor, tensor.fill_),
        "tensor's data": (lambda x: tensor, lambda new: setattr(tensor, "data", torch.full((1,), new))),
        "tensordict": (lambda x: data["level"], lambda new: data.set("level", torch.full((1,), new))),
        "value": (lambda x: value.value, lambda new: setattr(value, "value", new)),
        "raw value": (lambda x: raw.value, lambda new: setattr(raw, "value", new)),
        "environment": (lambda x: float(os.environ["LEVEL"]), lambda new: os.environ.update(LEVEL=str(new))),
        "file": (lambda x: float(file.read_text()), lambda new: file.write_text(str(new))),
    }


@pytest.mark.parametrize("name", readers(""))
def test_a_value_that_the_env_changes_within_a_batch_shows_in_the_next_call(name, tmp_path, monkeypatch):
    monkeypatch.setenv("LEVEL", "")
    read, write = readers(tmp_path)[name]
    write(0.0)

    class Curriculum(zoo.Drawn):
        steps = 0

        def step(self, action):
            self.steps += 1
            if self.steps % 40 == 0:
                write(float(self.steps // 40))
            return super().step(action)

    with Collector(Curriculum(zoo.BOX, zoo.PLANE), showing(read), frames_per_batch=STEPS) as collector:
        assert collector.next()["shown"].flatten().tolist() == [step // 40 for step in range(STEPS)]


class Shows(nn.Module):
    def __init__(self, level):
        super().__init__()
        self.level = level

    def forward(self, x):
        return x[..., :2] * 0 + (self.level if torch.is_tensor(self.level) else self.level.value)


@pytest.mark.parametrize("backend", ["process", "inline"])
@pytest.mark.parametrize("kind", ["tensor", "value"])
def test_shared_values_stay_shared(kind, backend):
    level = torch.zeros(1).share_memory_() if kind == "tensor" else multiprocessing.get_context("spawn").Value("f")
    policy = TensorDictModule(Shows(level), ["observation"], ["action"])
    keywords = {"backend": backend, "init_fn": zoo.trace_soon, "update_at_each_batch": False}
    with MultiSyncCollector([zoo.continuous] * 2, policy, frames_per_batch=140, **keywords) as collector:
        for new in (0, 3, 7):
            level.fill_(new) if kind == "tensor" else setattr(level, "value", new)
            assert collector.next()["action"].unique().tolist() == [new]
        assert is_traced(collector) == (kind == "tensor")


@pytest.mark.parametrize("by", ["the env", "the policy"])
def test_exploration_keeps_to_a_mask_that_changes(by):
    spec = Categorical(3)

    class Masking(zoo.Drawn):
        def observe(self):
            mask = np.arange(3) != self.np_random.integers(3)
            if by == "the env":
                spec.update_mask(torch.from_numpy(mask))
            return {"mask": mask, "view": np.zeros(5, np.float32)}

    first = TensorDictModule(lambda mask: mask.long().argmax(-1), ["mask"], ["action"])
    policy = TensorDictSequential(first, EGreedyModule(spec, action_mask_key="mask" if by == "the policy" else None))
    space = zoo.spaces.Dict(view=zoo.BOX, mask=zoo.spaces.Box(0, 1, (3,), bool))
    with Collector(Masking(space), policy, frames_per_batch=STEPS) as collector:
        batch = collector.next()
        assert is_traced(collector) == (by == "the policy")
    assert batch["mask"].gather(-1, batch["action"][:, None]).all() and len(batch["action"].unique()) == 3


def test_repr_names_the_module_and_why():
    class Dice(nn.Module):
        def forward(self, x):
            return x[..., :2] * np.random.rand()

    policy = TensorDictModule(nn.Sequential(nn.Identity(), Dice()), ["observation"], ["action"])
    with Collector(zoo.continuous, policy, frames_per_batch=70) as collector:
        assert "engine='torch (warming up)'" in repr(collector)
        collector.next()
        assert "engine='torch (Dice uses numpy.random)'" in repr(collector)
