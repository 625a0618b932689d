"""What the parent needs to know of a worker's envs and policy, and cannot tell from their keys and shapes."""

from __future__ import annotations

from torch.nn import Module
from torch.nn.parameter import is_lazy
from torchrl import modules
from torchrl.envs import EndOfLifeTransform

from torchrl_ext.batch import as_key, to_numpy
from torchrl_ext.collectors.envs.state import transforms
from torchrl_ext.collectors.protocol.reports import Traits
from torchrl_ext.collectors.worker.requests import RequestHandler

_EXPLORING = (modules.EGreedyModule, modules.AdditiveGaussianModule, modules.OrnsteinUhlenbeckProcessModule)


def traits_of(handler: RequestHandler) -> Traits:
    lives = [own for own in transforms(handler.envs[0]) if isinstance(own, EndOfLifeTransform)]
    end_flags = frozenset(("next", *as_key(own.eol_key)) for own in lives)
    return Traits(end_flags, *handler.policy.inspect(_of_buffers, handler.step.size))


def _of_buffers(policy: Module, envs: int) -> tuple[frozenset[str], dict[str, bytes]]:
    exploration = frozenset(
        name
        for prefix, module in policy.named_modules(remove_duplicate=False)
        if isinstance(module, _EXPLORING)
        for name, _ in module.named_buffers(prefix, remove_duplicate=False)
    )
    small_buffers = {
        name: to_numpy(buffer).tobytes()
        for name, buffer in policy.named_buffers(remove_duplicate=False)
        if not is_lazy(buffer) and not buffer.is_meta and (name in exploration or buffer.numel() <= envs)
    }
    return exploration, small_buffers
