"""Whether the users' code in a call depends on anything but tensors and values that stay as they are.

Torch's, tensordict's and TorchRL's code is trusted. For every other function that ran, this follows each name in
its bytecode, from its arguments, closure and globals. It either refuses what it finds or notes it, so that a later
change is seen before the next call.
"""

from __future__ import annotations

import builtins
import dis
import gc
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum
from functools import partial
from itertools import pairwise
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import composite_lp_aggregate
from torchrl.envs import exploration_type
from torchrl.modules import recurrent_mode

from torchrl_ext._private import has_global_hooks, hooks_of, namespaces_of, tensordict_contents
from torchrl_ext.collectors.tracing.graph import Untraceable
from torchrl_ext.collectors.usage import ANY_ATTRIBUTE, is_users_module, names_in
from torchrl_ext.collectors.watch import Watch, same_value

_PURE_STANDARD = {
    *("abc", "argparse", "builtins", "collections", "contextlib", "copy", "dataclasses", "enum", "functools"),
    *("itertools", "math", "numbers", "operator", "types", "typing"),
}
_IMPURE_BUILTINS = {"__import__", "breakpoint", "eval", "exec", "globals", "id", "input", "open", "print"}
_FILE_ACCESS = {"load", "loadtxt", "genfromtxt", "fromfile", "from_file", "memmap", "save"}
# The libraries' objects that act on tensors. Others, such as a scheduler or a replay, have state that no trace sees.
_ACTING = ("torch.nn", "torch.distributions", "torch.autograd", "torch.utils._contextlib", "torchvision", "tensordict")
_ACTING += ("torchrl.modules", "torchrl.data.tensor_specs", "torchrl.envs.transforms", "einops")  # type: ignore[assignment]
_FIXED = (type(None), int, float, complex, str, bytes, range, slice, type(...), Enum, np.generic, np.dtype, np.ufunc)
_FIXED_IN_TORCH = (torch.dtype, torch.device, torch.finfo, torch.iinfo, torch.memory_format, torch.layout)
_MOST_ITEMS = 1 << 14  # in a container or an array, each of which is compared before every call
_ABSENT = object()


def is_users(frame: FrameType) -> bool:
    return is_users_module(frame.f_globals.get("__name__") or "")


def _within_import(frame: FrameType | None) -> bool:
    """Torch imports some of its parts during a process's first recording, which runs other packages' import hooks."""
    while frame and frame.f_code.co_name != "record":
        if frame.f_globals.get("__name__") == "importlib._bootstrap":
            return True
        frame = frame.f_back
    return False


def name_of(frame: FrameType | None) -> str:
    """The innermost module or users' function that is running."""
    while frame and frame.f_code.co_name != "record":
        if isinstance(owner := frame.f_locals.get("self"), torch.nn.Module):
            return type(owner).__name__
        if is_users(frame):
            return frame.f_code.co_name
        frame = frame.f_back
    return "it"


class Reads:
    """What users' code can read in one call. `observe` the call, and then `inspect` it."""

    def __init__(self, modules: Sequence[Any]) -> None:
        self.modules, self._modes = modules, _modes()
        self._watch = Watch(modules)
        self.ran_users_code = self.has_guards = False
        self._objects: list[Any] = []  # modules and other objects that it reaches
        self._calls: list[tuple[str, CodeType, dict[str, Any], dict[str, Any]]] = []
        self._bindings: list[tuple[Callable[[Any, Any], Any], Any, Any, str]] = []
        self._contents: list[tuple[Callable[[], Any], Any, str]] = []
        self._names = {"forward"}  # in users' code, and that through which torch calls it
        self._dotted: set[str] = set()  # those that follow a dot, but not `self`
        self._masks = [(spec, vars(spec).get("mask", _ABSENT)) for spec in self._watch.specs]
        self._own_masks: set[int] = set()  # specs whose mask each call sets before it uses it
        self._drew_outside = False
        self._trusted_code: set[CodeType] = set()
        self._seen: dict[int, Any] = {}

    @contextmanager
    def observe(self) -> Iterator[None]:
        def on_call(frame: FrameType, *_: Any) -> None:
            if is_users(frame):
                if not _within_import(frame):
                    self._calls.append((name_of(frame), frame.f_code, frame.f_globals, dict(frame.f_locals)))
            elif not frame.f_globals.get("__name__", "").startswith("torchrl_ext."):
                self._trusted_code.add(frame.f_code)

        earlier, collecting, generators = sys.gettrace(), gc.isenabled(), _other_generators()
        gc.disable()  # finalisers of other objects would seem to be part of the call
        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(earlier)
            if collecting:
                gc.enable()
            self._drew_outside = generators != _other_generators()

    def inspect(self) -> None:
        """Raises `Untraceable`, with a whole sentence."""
        self.ran_users_code = bool(self._calls)
        try:
            self._inspect()
            self._guard_masks()
        finally:
            self.has_guards = bool(self._bindings or self._contents)
            self._watch = Watch([*self.modules, *self._objects], matters=self._attributes_read)

    def _attributes_read(self, owner: Any) -> Callable[[str], bool] | None:
        """A users' object may hold counts and logs of its training, which change and which no call reads."""
        if id(owner) in self._own_masks:
            return "mask".__ne__
        if not is_users_module(type(owner).__module__) or not self._names.isdisjoint(ANY_ATTRIBUTE):
            return None
        names = self._names.union(*(code.co_names for code in self._trusted_code))
        return lambda name: name in names or name.startswith("_")

    def _inspect(self) -> None:
        for _, code, _, _ in self._calls:
            self._names |= names_in(code)
            self._dotted |= {
                this.argval
                for before, this in pairwise(dis.get_instructions(code))
                if this.opname in ("LOAD_ATTR", "IMPORT_FROM") and before.argval != "self"
            }
        for who, code, global_names, local_names in self._calls:
            for instruction in dis.get_instructions(code):
                name = instruction.argval
                if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME"):
                    self._follow(global_names if name in global_names else vars(builtins), name, who)
                elif instruction.opname in ("STORE_DEREF", "DELETE_DEREF") and name in code.co_freevars:
                    raise Untraceable(f"{who} changes {name}")
                elif instruction.opname == "IMPORT_NAME":
                    self._visit(sys.modules.get(name), name, who)
            for name, value in local_names.items():
                given = isinstance(value, TensorDictBase) and name not in code.co_freevars  # made for this call
                if not given and not name.startswith("."):  # the latter is the iterator of a comprehension
                    self._visit(value, name, who)
        if self._drew_outside:
            raise Untraceable("it draws from Python's or numpy's generator")
        if has_global_hooks():
            raise Untraceable("a forward hook is registered for all modules")
        for root in [*self.modules, *self._objects]:
            for module in root.modules() if isinstance(root, torch.nn.Module) else ():
                self._inspect_module(module)
            if isinstance(root, (FunctionType, MethodType, partial)):
                self._visit(root, "it", "the policy")

    def _guard_masks(self) -> None:
        """An env may give its action spec, which an exploration module shares, a new mask at any step."""
        for spec, before in self._masks:
            if vars(spec).get("mask", _ABSENT) is not before:
                self._own_masks.add(id(spec))
            elif before is not _ABSENT:
                self._bindings.append((vars(spec).get, "mask", before, "the mask of its spec changes"))

    def changed(self) -> str | None:
        """The first thing that users' code reads and that is no longer as it was. Quick enough for every call."""
        for get, name, value, label in self._bindings:
            if get(name, _ABSENT) is not value and not same_value(get(name, _ABSENT), value):
                return label
        for read, contents, label in self._contents:
            if read() != contents:
                return label
        return None

    def modules_changed(self) -> bool:
        """Whether anything in the modules has changed, or a global mode that they follow."""
        return self._watch.changed() or self._modes != _modes()

    def _inspect_module(self, module: torch.nn.Module) -> None:
        who = type(module).__name__
        if any(
            not getattr(hook, "__module__", "").startswith(("torchrl.", "tensordict.")) for hook in hooks_of(module)
        ):
            raise Untraceable(f"{who} has a hook")
        if isinstance(module, torch.jit.ScriptModule) or hasattr(module, "_orig_mod"):
            raise Untraceable(f"{who} is compiled already")
        for name, value in vars(module).items():
            if isinstance(value, (FunctionType, MethodType, partial)):  # trusted code calls these for the user
                self._visit(value, name, who)

    def _follow(self, namespace: Mapping[str, Any], name: str, who: str) -> None:
        if name in namespace:
            if namespace is not vars(builtins):
                self._bindings.append((namespace.get, name, namespace[name], f"{who} uses {name}, which changes"))
            self._visit(namespace[name], name, who)

    def _follow_attributes(self, namespaces: Iterable[Mapping[str, Any]], who: str) -> None:
        for namespace in namespaces:
            every = not self._names.isdisjoint(ANY_ATTRIBUTE)
            for name in list(namespace):
                if (every or name in self._names) and not (name.startswith("__") or name == "_abc_impl"):
                    self._follow(namespace, name, who)

    def _visit(self, value: Any, name: str, who: str) -> None:
        if isinstance(value, (*_FIXED, *_FIXED_IN_TORCH)) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            return  # a trace reads it where it lies
        if isinstance(value, TensorDictBase):
            self._visit(tuple(tensordict_contents(value)), name, who)
        elif isinstance(value, (tuple, frozenset, list, set, deque, dict, np.ndarray)):
            self._visit_container(value, name, who)
        elif isinstance(value, partial):
            self._visit((value.func, value.args, value.keywords), name, who)
        elif isinstance(value, (property, staticmethod, classmethod, MemberDescriptorType)):
            return  # they are seen when they run
        elif isinstance(value, ModuleType):
            self._visit_python_module(value, who)
        elif isinstance(value, type):
            self._visit_class(value, name, who)
        elif callable(value) and hasattr(value, "__name__") and not isinstance(value, torch.nn.Module):
            self._visit_function(value, name, who)
        else:
            self._visit_object(value, name, who)

    def _visit_object(self, value: Any, name: str, who: str) -> None:
        kind = type(value)
        self._visit(kind, name, who)
        origins = [base.__module__ for base in kind.__mro__]
        libraries = [own for own in origins if own.startswith(("torch", "numpy")) and not is_users_module(own)]
        slotted = is_users_module(kind.__module__) and hasattr(kind, "__slots__")
        if not all(own.startswith(_ACTING) for own in libraries) or not (slotted or hasattr(value, "__dict__")):
            raise Untraceable(f"{who} uses {name}, a {kind.__name__}")
        self._objects.append(value)
        self._follow_attributes(namespaces_of(value) if hasattr(value, "__dict__") else [], who)
        for slot in dir(kind) if slotted else ():
            if isinstance(getattr(kind, slot), MemberDescriptorType):
                self._bind_attribute(value, slot, f"{who} uses {slot}, which changes")
                self._visit(getattr(value, slot, None), slot, who)

    def _bind_attribute(self, owner: Any, name: str, label: str) -> None:
        self._bindings.append((partial(getattr, owner), name, getattr(owner, name, _ABSENT), label))

    def _visit_container(self, value: Any, name: str, who: str) -> None:
        label = f"{who} uses {name}, which changes"
        if (value.size if isinstance(value, np.ndarray) else len(value)) > _MOST_ITEMS:
            raise Untraceable(f"{who} uses {name}, a large {type(value).__name__}")
        if isinstance(value, np.ndarray):
            self._contents.append((value.tobytes, value.tobytes(), label))
            items = list(value.flat) if value.dtype == object else []
        else:
            view = value.values() if isinstance(value, dict) else value
            items = list(view)
            if not isinstance(value, (tuple, frozenset)):
                self._seen[id(items)] = items  # their ids must stay taken
                self._contents.append((lambda: list(map(id, view)), list(map(id, items)), label))
        for item in items:
            self._visit(item, name, who)

    def _visit_python_module(self, module: ModuleType, who: str) -> None:
        if is_users_module(module.__name__):
            self._follow_attributes([vars(module)], who)
            return
        _check_origin(module.__name__, module.__name__, who)
        names = self._dotted if self._names.isdisjoint(ANY_ATTRIBUTE) else self._names
        for name in sorted(names & {"random", *_FILE_ACCESS}):
            if hasattr(module, name) and (module, name) != (torch, "random"):
                raise Untraceable(f"{who} uses {module.__name__}.{name}")

    def _visit_class(self, cls: type, name: str, who: str) -> None:
        for base in cls.__mro__:
            _check_origin(base.__module__, f"{name}, a {cls.__name__}", who)
            if is_users_module(base.__module__) and not issubclass(base, tuple):
                self._follow_attributes([vars(base)], who)

    def _visit_function(self, function: Any, name: str, who: str) -> None:
        owner, origin = getattr(function, "__self__", None), getattr(function, "__module__", None) or "builtins"
        _check_origin(origin, f"{origin}.{function.__name__}", who)
        if origin == "builtins" and function.__name__ in _IMPURE_BUILTINS:
            raise Untraceable(f"{who} uses {function.__name__}")
        if owner is not None and not isinstance(owner, ModuleType):
            self._visit(owner, name, who)
        if not is_users_module(origin):
            if function.__name__ in _FILE_ACCESS:
                raise Untraceable(f"{who} uses {origin}.{function.__name__}")
            return
        function = getattr(function, "__func__", function)
        if not isinstance(function, FunctionType):  # compiled or cached: what it does cannot be seen
            raise Untraceable(f"{who} uses {name}, a {type(function).__name__}")
        self._follow_attributes([vars(function)], who)
        self._bind_attribute(function, "__code__", f"the code of {function.__name__} has changed")
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            self._bind_attribute(cell, "cell_contents", f"{who} uses {variable}, which changes")


def _other_generators() -> tuple[Any, ...]:
    """Some of the libraries' modules draw from these, such as torchvision's `RandomChoice`."""
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), *state[2:]


def _modes() -> tuple[Any, ...]:
    in_torch = torch.get_default_dtype(), torch.is_autocast_enabled("cpu"), has_global_hooks()
    return exploration_type(), recurrent_mode(), composite_lp_aggregate(nowarn=True), *in_torch


def _check_origin(module: str, what: str, who: str) -> None:
    package = module.partition(".")[0].lstrip("_")
    impure = package in sys.stdlib_module_names and package not in _PURE_STANDARD
    if impure or module.startswith("numpy.random"):
        raise Untraceable(f"{who} uses {what}")
