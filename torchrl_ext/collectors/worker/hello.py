"""What a worker tells the parent of its envs and policy, once they are built."""

from __future__ import annotations

from torch.nn import Module
from torch.nn.parameter import is_lazy
from torchrl import modules
from torchrl.envs import EndOfLifeTransform

from torchrl_ext.batch import as_key, to_numpy
from torchrl_ext.collectors.envs.state import transforms
from torchrl_ext.collectors.protocol.messages import Hello
from torchrl_ext.collectors.protocol.weights import named_tensors
from torchrl_ext.collectors.worker.requests import RequestHandler

_EXPLORING = (modules.EGreedyModule, modules.AdditiveGaussianModule, modules.OrnsteinUhlenbeckProcessModule)


def hello_of(handler: RequestHandler, length: int, counters: int) -> Hello:
    driver, policy = handler.driver, handler.policy
    lives = [own for own in transforms(handler.envs[0]) if isinstance(own, EndOfLifeTransform)]
    exploration, small_buffers = policy.inspect(_of_buffers, handler.step.size)
    return Hello(
        shape=handler.step.shape,
        length=length,
        counters=counters,
        resets_on_next_step=driver.resets_on_next_step,
        device=driver.specs.device,
        env_layout=handler.env_layout,
        weight_shapes=policy.inspect(_shapes_of),
        fixed_seeds=driver.fixed_seeds,
        end_flags=frozenset(("next", *as_key(own.eol_key)) for own in lives),
        exploration=exploration,
        small_buffers=small_buffers,
    )


def _shapes_of(policy: Module) -> dict[str, tuple[int, ...] | None]:
    return {name: None if is_lazy(tensor) else tuple(tensor.shape) for name, tensor in named_tensors(policy).items()}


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
