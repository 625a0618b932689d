"""Users' code, as opposed to the libraries': which it is, and which attributes it can use."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

ANY_ATTRIBUTE = {"getattr", "setattr", "vars", "__dict__", "attrgetter"}  # code with these can use any
_TRUSTED = {"torch", "torchrl", "tensordict", "torchvision", "torchrl_ext", "numpy", "einops", "pyvers", "packaging"}
_ENTRIES = {"forward", "__call__", "__getattr__", "__getitem__", "_modules", "_forward_hooks", "_forward_pre_hooks"}
_MOST_ITEMS = 256  # of a container. A longer one holds data, not code


def is_users_module(name: object) -> bool:
    package = str(name).partition(".")[0]  # the `__module__` of Cython's function type is no string
    generated = package.startswith("namedtuple_")  # the constructor of a named tuple
    return package not in _TRUSTED and package not in sys.stdlib_module_names and not generated


@cache
def names_in(code: CodeType) -> frozenset[str]:
    """Of attributes and globals, with the strings that could be such names."""
    inner = [names_in(value) for value in code.co_consts if isinstance(value, CodeType)]
    return frozenset(code.co_names).union((value for value in code.co_consts if isinstance(value, str)), *inner)


def names_used(policy: Any, modules: Sequence[Any]) -> set[str]:
    """The names in all of users' code that a call of the policy can reach. It errs towards too many."""
    names, reached, known = set(_ENTRIES), {id(own): own for own in (policy, *modules)}, -1
    while known < (known := len(names) + len(reached)):
        for value in list(reached.values()):
            if isinstance(value, FunctionType) and is_users_module(value.__globals__.get("__name__") or ""):
                names |= names_in(value.__code__)
            elif isinstance(value, torch.nn.Module) and isinstance(method := vars(value).get("method"), str):
                names.add(method)  # which a `TensorDictModule` calls in place of `forward`
            reached.update((id(own), own) for own in _reached_from(value, names))
    return names


def _reached_from(value: Any, names: set[str]) -> Iterator[Any]:
    if isinstance(value, (list, tuple, dict)):
        if len(value) <= _MOST_ITEMS:
            yield from value.values() if isinstance(value, dict) else value
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, (property, staticmethod, classmethod)):
        yield value.fget if isinstance(value, property) else value.__func__
    elif isinstance(value, FunctionType):
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # it is empty
                yield cell.cell_contents
        if is_users_module(value.__globals__.get("__name__") or ""):
            yield from (value.__globals__[name] for name in names_in(value.__code__) & value.__globals__.keys())
    elif isinstance(value, (type, ModuleType)):
        for owner in value.__mro__ if isinstance(value, type) else [value]:
            if is_users_module(owner.__module__ if isinstance(owner, type) else owner.__name__):
                own = vars(owner)
                extends = isinstance(value, type) and {name for name in own if hasattr(_library_base(value), name)}
                yield from (own[name] for name in own if name in names or (extends and name in extends - _NOT_ACTING))
    elif type(value).__dictoffset__ and not isinstance(value, torch.Tensor):
        yield type(value)
        users = is_users_module(type(value).__module__) and _library_base(type(value)) in (torch.nn.Module, object)
        yield from (own for name, own in vars(value).items() if name in names or (not users and callable(own)))


def _library_base(cls: type) -> type:
    """Its methods can call those that the class overrides."""
    return next(base for base in cls.__mro__ if not is_users_module(base.__module__))


_NOT_ACTING = {*dir(object), *dir(torch.nn.Module)}
