"""How policies, their later changes, and envs travel to workers."""

from __future__ import annotations

import ctypes
import io
import pickle
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from types import FunctionType
from typing import Any

import cloudpickle
import torch
from torch.nn.parameter import UninitializedBuffer, is_lazy

from torchrl_ext.collectors.protocol import devices
from torchrl_ext.collectors.protocol.weights import named_tensors

CHANGES = ""  # the entry of a snapshot of weights that has the policy's other changes; no weight has this name


def is_shared(value: Any) -> bool:
    """Whether this is one object for all processes, which a copy would cut off from the others."""
    if isinstance(value, torch.Tensor):
        return not is_lazy(value) and value.is_cpu and value.is_shared()
    if isinstance(value, (ctypes.Array, ctypes.Structure, ctypes.c_int.__base__)):  # type: ignore[arg-type]
        return hasattr(value, "_wrapper")
    origin = str(type(value).__module__)  # which is no string for a function that Cython has compiled
    return not isinstance(value, type) and "multiprocessing" in origin.split(".")[:2]


class Pickler(cloudpickle.Pickler):
    """What is on an accelerator travels through the CPU, and comes back on `device` or else where it was."""

    def __init__(self, file: Any, device: torch.device | None = None) -> None:
        self._device = device
        super().__init__(file)

    def reducer_override(self, value: Any) -> Any:
        if devices.is_accelerated(value) and (reduced := devices.reduced(value, self._device)) is not NotImplemented:
            return reduced
        if type(value) is UninitializedBuffer:  # torch's own way brings it back as a parameter
            return UninitializedBuffer, (False, value.device, value.dtype)
        return super().reducer_override(value)


class _Referring(Pickler):
    def __init__(self, file: io.BytesIO, reference: Callable[[Any], Hashable]) -> None:
        self._reference = reference
        super().__init__(file)

    def persistent_id(self, value: Any) -> Hashable:
        return self._reference(value)


def dumps_for(value: Any, device: torch.device | None) -> bytes:
    file = io.BytesIO()
    Pickler(file, device).dump(value)
    return file.getvalue()


def dumps(value: Any, reference: Callable[[Any], Hashable]) -> bytes:
    """Objects for which `reference` is not None are not copied: `loads` looks them up by it."""
    file = io.BytesIO()
    _Referring(file, reference).dump(value)
    return file.getvalue()


def loads(data: bytes, look_up: Callable[[Any], Any], device: torch.device | None = None) -> Any:
    """What was on an accelerator comes back on `device`, if there is one."""

    class Resolving(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return partial(found, to=device) if found is devices.arrive else found

        def persistent_load(self, reference: Any) -> Any:
            return look_up(reference)

    return Resolving(io.BytesIO(data)).load()


def accelerated_in(value: Any) -> list[Any]:
    """The tensors and devices other than the CPU's that a pickle of this value would hold."""
    found = []
    with suppress(Exception):  # whoever pickles it reports that
        found = dumps_except(value, lambda own: isinstance(own, (torch.Tensor, torch.device)) or is_shared(own))[1]
    return list(filter(devices.is_accelerated, found))


def dumps_except(value: Any, stays: Callable[[Any], bool]) -> tuple[bytes, list[Any]]:
    """The pickle, and the objects that it refers to by their position."""
    kept: dict[int, tuple[int, Any]] = {}
    data = dumps(value, lambda own: kept.setdefault(id(own), (len(kept), own))[0] if stays(own) else None)
    return data, [own for _, own in kept.values()]


def copy_sharing(value: Any) -> Any:
    """A deep copy in which what is shared between processes stays shared."""
    data, shared = dumps_except(value, is_shared)
    return loads(data, shared.__getitem__)


@dataclass
class PolicyCopy:
    """A policy, and the module that holds its weights.

    `parts` are the objects whose attributes can be changed from afar, in the same order in every process.
    """

    policy: Any
    module: torch.nn.Module
    parts: list[Any] = field(default_factory=list)
    shared: Sequence[Any] = ()  # what it holds that is one object for all processes
    device: torch.device | None = None  # to which it was moved

    @classmethod
    def of(cls, policy: Any) -> PolicyCopy:
        own = cls(policy, _weights_holder(policy))
        owner = getattr(policy, "__self__", policy)
        plain_object = not isinstance(owner, (torch.nn.Module, FunctionType, type)) and hasattr(owner, "__dict__")
        own.parts = [own, *own.module.modules(), *([owner] if plain_object else [])]
        return own

    def to(self, device: torch.device | None) -> PolicyCopy:
        if device is not None:
            self.device = device
            devices.move_attributes(self.module.to(device), device)
        return self

    def pack(self, share: bool) -> PackedPolicy:
        """Parameters and buffers are always copied, because a worker changes them only whole."""
        weights = set(map(id, named_tensors(self.module).values()))
        data, shared = dumps_except(self, lambda own: share and is_shared(own) and id(own) not in weights)
        self.shared = shared
        return PackedPolicy(data, shared)


@dataclass(frozen=True)
class PackedPolicy:
    """Pickled once for all workers. The `shared` objects can only be pickled as each process starts."""

    data: bytes
    shared: Sequence[Any]

    def unpack(self, device: torch.device | None) -> PolicyCopy:
        """Without a device, on the CPU, so that a learner's GPU is not touched."""
        own: PolicyCopy = loads(self.data, self.shared.__getitem__, device or devices.CPU)
        own.shared = self.shared
        return own.to(device or devices.CPU)


def _weights_holder(policy: Any) -> torch.nn.Module:
    """The policy if it is a module; otherwise the modules that it closes over or holds."""
    if isinstance(policy, torch.nn.Module):
        return policy
    found: list[Any] = []

    def note(value: Any) -> int | None:
        if isinstance(value, torch.nn.Module) and not any(value is own for own in found):
            found.append(value)
        return 0 if isinstance(value, (torch.nn.Module, torch.Tensor)) or is_shared(value) else None

    with suppress(Exception):  # a policy that is used where it was made need not be picklable
        dumps(policy, note)
    return found[0] if len(found) == 1 else torch.nn.ModuleList(found)


def export_gym_registry() -> dict[str, bytes]:
    """Env ids that this program registered: a worker does not run a notebook's cells, or a remote script."""
    exported = {}
    for name, spec in getattr(sys.modules.get("gymnasium"), "registry", {}).items():
        if not str(spec.entry_point).startswith("gymnasium.envs"):
            with suppress(pickle.PicklingError, TypeError):  # it matters only if a worker asks for this id
                exported[name] = cloudpickle.dumps(spec)
    return exported


def import_gym_registry(exported: Mapping[str, bytes]) -> None:
    if exported:
        import gymnasium

        for name in exported.keys() - gymnasium.registry.keys():
            with suppress(ImportError):  # it matters only if this worker asks for this id
                spec = pickle.loads(exported[name])
                if isinstance(spec.entry_point, str):  # the package may register the id itself, as ale_py does
                    import_module(spec.entry_point.split(":")[0].split(".")[0])
                gymnasium.registry.setdefault(name, spec)
