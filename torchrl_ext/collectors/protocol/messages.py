"""What the parent tells a worker at its start, and the messages that come back."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchrl_ext._os import advice
from torchrl_ext.batch import Arrays, Key
from torchrl_ext.collectors.protocol.control import Phase
from torchrl_ext.collectors.protocol.devices import CPU
from torchrl_ext.collectors.protocol.pickling import PackedPolicy, PolicyCopy, accelerated_in
from torchrl_ext.collectors.protocol.record import Layout

# WaitResetCollector waits this long for a worker's resets in one batch, so that quick ones leave no bubble.
RESET_GRACE_NS = 25_000_000
INFERENCE = -1


class WorkerError(RuntimeError):
    """A worker raised, died or timed out.

    Args:
        message: has the original one, and its traceback.
        worker: its index; None for the inference process.
        phase: what it was doing, such as "step", "reset" or "policy".
    """

    def __init__(self, message: str, worker: int | None = None, phase: str | None = None) -> None:
        super().__init__(message)
        self.worker, self.phase = worker, phase


@dataclass(frozen=True)
class Settings:
    """The same for every worker."""

    envs_per_worker: int
    traces: bool  # policies and transforms may be traced
    batched_inference: bool  # one process holds the policy, and acts for all the workers
    info_keys: Mapping[Key, Any]  # each with the value for steps that lack it, or None if that was not given
    in_place: bool  # the env and the policy are the caller's own objects, not copies
    wait_reset: bool
    one_episode: bool  # a worker gives its row up when its episode ends
    rows_may_be_short: bool  # a row can be taken before it is full
    timeout: float | None
    max_frames_per_traj: int | None
    exploration_type: Any
    track_policy_version: bool
    compile_policy: Mapping[str, Any] | None
    trust_policy: bool
    threads: int
    options: tuple[Any, ...]  # the caller's global ones
    init_fn: Callable[[], Any] | None
    pre_collect_hook: Callable[[], Any] | None
    post_collect_hook: Callable[[Any], Any] | None


@dataclass(frozen=True)
class Request:
    """A method of the worker's `RequestHandler` to call."""

    method: str
    args: tuple[Any, ...] = ()


class _Device(str):
    def __reduce__(self) -> Any:
        return torch.device, (str(self),)


class _NamesDevices:
    """Its own devices stay as they are when it is pickled, wherever the tensors that it holds are sent."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: _Device(own) if isinstance(own, torch.device) else own for name, own in vars(self).items()}


@dataclass(frozen=True, eq=False)
class PolicySource(_NamesDevices):
    """What a worker's policy is made from."""

    packed: PackedPolicy | None
    factory: Callable[[], Any] | None
    device: torch.device | None

    def make(self) -> PolicyCopy:
        if self.packed:
            return self.packed.unpack(self.device)
        own = PolicyCopy.of(self.factory and self.factory())
        off_gpu = {weight.device for weight in own.module.parameters()} == {CPU} and not torch.cuda.is_initialized()
        return own.to(self.device or (CPU if off_gpu else None))


@dataclass(frozen=True)
class WorkerSpec(_NamesDevices):
    worker: int  # INFERENCE for the inference process
    serial: int  # of this process among the collector's `processes`, spares included
    processes: int
    make_env: Any
    env_kwargs: Mapping[str, Any]
    shared_instance: bool  # `make_env` is an env, and others have copies of it with the same generator
    frames: int
    policy: PackedPolicy | PolicyCopy | None  # the latter is the caller's own, and is used in place
    make_policy: Callable[[], Any] | None
    policy_device: torch.device | None
    env_device: torch.device | None
    settings: Settings
    feed: Any  # the `Feed` through which the worker writes to a replay itself, or None
    gym_registry: Mapping[str, bytes]
    restarts: int = 0
    history: tuple[Request, ...] = ()  # what a restarted worker has missed
    served: Mapping[int, PolicySource] | None = None  # for the inference process: each worker's policy, by serial

    @property
    def name(self) -> str:
        return "the inference process" if self.worker == INFERENCE else f"worker {self.worker}"

    def arrival_device(self) -> torch.device | None:
        """Where the GPU tensors that factories, envs and hooks hold should arrive; None for where they are.

        They can share objects, so all go to one device or none moves. What they build is moved in any case.
        """
        if not (
            torch.cuda.is_initialized() and (self.policy_device or self.env_device or self.make_policy or self.served)
        ):
            return None
        settings, wanted = self.settings, set()
        for source in set((self.served or {}).values()) or [PolicySource(None, self.make_policy, self.policy_device)]:
            if held := accelerated_in(source.factory):  # a copy of the learner's policy runs on the CPU, as that does
                wanted.add(source.device or (CPU if any(type(own) is torch.nn.Parameter for own in held) else None))
        if accelerated_in((self.make_env, self.env_kwargs)):
            wanted.add(self.env_device)
        if not wanted and accelerated_in((settings.init_fn, settings.pre_collect_hook, settings.post_collect_hook)):
            wanted.add(self.policy_device or self.env_device)
        return wanted.pop() if len(wanted) == 1 else None


@dataclass(frozen=True)
class Hello:
    """The envs are built."""

    shape: tuple[int, ...]
    length: int
    counters: int
    resets_on_next_step: bool
    device: torch.device | None  # the envs'
    env_layout: Layout
    weight_shapes: Mapping[str, tuple[int, ...] | None]
    fixed_seeds: frozenset[Any]  # of envs that cannot be seeded again, each with its task
    end_flags: frozenset[Key]  # that transforms add beside the done flags, such as "end-of-life"
    exploration: frozenset[str]  # the buffers of TorchRL's exploration modules
    small_buffers: Mapping[str, bytes]  # those, and all others with at most one value an env


@dataclass(frozen=True)
class Example:
    """The first observation and action, for bubbles to repeat until the worker has taken a real one."""

    layout: Layout
    arrays: Arrays


@dataclass(frozen=True)
class Sealed:
    """The first step is about to be stored, in a ring of this form."""

    layout: Layout
    envs: int
    length: int


@dataclass(frozen=True)
class Ended:
    """Episodes whose last steps the worker writes to the replay itself, as rows of return and length."""

    episodes: np.ndarray


@dataclass(frozen=True)
class Reply:
    value: bytes


@dataclass(frozen=True)
class Failure:
    """An exception as text, which can always be sent. The worker survives one that answers a request."""

    phase: Phase
    summary: str
    traceback: str = ""
    fatal: bool = True


def describe(error: BaseException, phase: Phase, fatal: bool = True) -> Failure:
    summary = traceback.format_exception_only(error)[0].strip() + advice(error)
    return Failure(phase, summary, "".join(traceback.format_exception(error)), fatal)


VERSION_KEYS: tuple[Key, Key] = (("policy_version",), ("next", "policy_version"))
