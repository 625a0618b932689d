"""The global options of torch, tensordict and TorchRL, which a worker takes from the caller."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensordict
import torch
import torchrl
from tensordict import nn

from torchrl_ext._private import chosen_gym_backend, validates_distributions


def _set_gym_backend(name: str | None) -> None:
    if name and name != "gymnasium":  # which is the default, and may not be installed where a worker runs
        torchrl.envs.set_gym_backend(name).set()


def _through(setter: Any) -> Callable[[Any], Any]:
    return lambda value: setter(value).set()


_OPTIONS: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    (validates_distributions, torch.distributions.Distribution.set_default_validate_args),
    (nn.composite_lp_aggregate, _through(nn.set_composite_lp_aggregate)),
    (tensordict.capture_non_tensor_stack, _through(tensordict.set_capture_non_tensor_stack)),
    (tensordict.lazy_legacy, _through(tensordict.set_lazy_legacy)),
    (tensordict.list_to_stack, _through(tensordict.set_list_to_stack)),
    (torchrl.auto_unwrap_transformed_env, _through(torchrl.set_auto_unwrap_transformed_env)),
    (chosen_gym_backend, _set_gym_backend),
]


def current_options() -> tuple[Any, ...]:
    return tuple(get() for get, _ in _OPTIONS)


def apply_options(values: tuple[Any, ...]) -> None:
    for (get, put), value in zip(_OPTIONS, values):
        if get() != value:
            put(value)
