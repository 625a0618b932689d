"""How policies and env factories travel to workers."""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

import cloudpickle
import torch


class _OnCpu(cloudpickle.Pickler):
    """Moves tensors and devices to the CPU, so that unpickling never initialises CUDA."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and value.device.type not in ("cpu", "meta"):
            return torch.as_tensor, (value.detach().cpu(),)
        if type(value) is torch.device and value.type not in ("cpu", "meta"):
            return torch.device, ("cpu",)
        return super().reducer_override(value)


def dumps_on_cpu(value: Any) -> bytes:
    file = io.BytesIO()
    _OnCpu(file).dump(value)
    return file.getvalue()


def weights_holder(policy: Any) -> torch.nn.Module:
    """The policy if it is a module; otherwise the modules that it closes over or holds."""
    if isinstance(policy, torch.nn.Module):
        return policy
    found = torch.nn.ModuleList()

    class Finder(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if not isinstance(value, torch.nn.Module):
                return super().reducer_override(value)
            found.append(value)
            return object, ()

    Finder(io.BytesIO()).dump(policy)
    return found[0] if len(found) == 1 else found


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
