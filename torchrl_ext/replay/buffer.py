"""The two replay buffers: of windows, and of n-step transitions."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from torchrl_ext.checks import real, whole
from torchrl_ext.replay.base import SharedReplayBuffer
from torchrl_ext.replay.sampler import SequenceSampler
from torchrl_ext.replay.settings import Window


class SequenceReplayBuffer(SharedReplayBuffer):
    """A replay of windows of consecutive steps, in files that any number of processes share.

    The object is a handle: pickled or forked, it is a live view of the same steps and priorities.
    Any process may die at any moment without blocking the others or tearing a step.

    Args:
        max_size: the steps held once it is full. The oldest go first.
        length: the steps to learn from in a window.
        path: a new directory for the files. By default a temporary one, which goes with its last user.
        batch_size: the windows in a sample.
        burn_in, bootstrap: the steps of a window before and after the learning part.
        stride: the steps between the starts of learning parts, at most `length`. By default half of `length`,
            or 1 with `cross_episodes`.
        cross_episodes: draw only full windows, which run on through one env's successive episodes, as Dreamer
            wants. Otherwise a window stays within an episode, and is padded.
        alpha: windows are drawn in proportion to `priority ** alpha`; 0 is uniform.
        beta: the exponent of the importance weights. Anneal it through the attribute.
        eta: a window's priority is `eta * max + (1 - eta) * mean` of its errors.
        frame_stack: the number of frames in each stacked key, like `{"pixels": 4}`.
        state_keys: recurrent state, to keep only where a window can start.
        share_frames: return observations as overlapping views, which must not be written to.
        device: where samples go.
        prefetch: the samples to prepare ahead on a thread.
        samples_per_insert: the real learning steps sampled per step written beyond the first `min_size`,
            to which free-running writers and `sample(wait=True)` hold each other.
        min_size: the steps that `sample(wait=True)` waits for.
        transform: applied to samples, and its inverse to what is written.
        generator: the source of the draws; by default torch's own.
    """

    def __init__(
        self,
        max_size: int,
        *,
        length: int,
        path: str | os.PathLike[str] | None = None,
        batch_size: int | None = None,
        burn_in: int = 0,
        bootstrap: int = 0,
        stride: int | None = None,
        cross_episodes: bool = False,
        alpha: float = 0.0,
        beta: float = 0.6,
        eta: float = 0.9,
        frame_stack: Mapping[Any, int] | None = None,
        state_keys: Sequence[Any] | None = None,
        share_frames: bool = False,
        device: Any = None,
        prefetch: int | None = None,
        samples_per_insert: float | None = None,
        min_size: int = 0,
        transform: Any = None,
        generator: torch.Generator | None = None,
    ) -> None:
        sampler = SequenceSampler.of(
            Window.checked(length, burn_in, bootstrap, stride, alpha, eta, cross_episodes), beta
        )
        stored: dict[str, Any] = {"frame_stack": frame_stack, "state_keys": state_keys, "share_frames": share_frames}
        pace = samples_per_insert, min_size
        self._create(
            max_size, sampler, batch_size, prefetch, *pace, transform, generator, path=path, device=device, **stored
        )


class TransitionReplayBuffer(SharedReplayBuffer):
    """A replay of flat n-step transitions for TorchRL's DQN, SAC and TD3 losses, stored as `SequenceReplayBuffer` is.

    A transition has the keys of its first step and the "next" of its last, with the discounted sum as its
    ("next", "reward") and the number of steps as "steps_to_next_obs". It stops at an episode's end or a lost life,
    and at the newest step written.

    Args:
        max_size: the steps held once it is full. The oldest go first.
        n_step: the steps that a transition spans at most.
        gamma: the discount of its rewards. Give the loss the same.
        path: a new directory for the files. By default a temporary one, which goes with its last user.
        batch_size: the transitions in a sample.
        alpha: transitions are drawn in proportion to `priority ** alpha`; 0 is uniform.
        beta: the exponent of the importance weights. Anneal it through the attribute.
        frame_stack: the number of frames in each stacked key, like `{"pixels": 4}`.
        device: where samples go.
        prefetch: the samples to prepare ahead on a thread.
        samples_per_insert: the transitions sampled per step written beyond the first `min_size`,
            to which free-running writers and `sample(wait=True)` hold each other.
        min_size: the steps that `sample(wait=True)` waits for.
        transform: applied to samples, and its inverse to what is written.
        generator: the source of the draws; by default torch's own.
    """

    serves_transitions = True

    def __init__(
        self,
        max_size: int,
        n_step: int = 1,
        gamma: float = 0.99,
        *,
        path: str | os.PathLike[str] | None = None,
        batch_size: int | None = None,
        alpha: float = 0.0,
        beta: float = 0.6,
        frame_stack: Mapping[Any, int] | None = None,
        device: Any = None,
        prefetch: int | None = None,
        samples_per_insert: float | None = None,
        min_size: int = 0,
        transform: Any = None,
        generator: torch.Generator | None = None,
    ) -> None:
        window = Window.checked(1, 0, whole("n_step", n_step, 1) - 1, 1, alpha, 1, False)
        sampler = SequenceSampler.of(replace(window, gamma=real("gamma", gamma, 0, 1)), beta)
        stored: dict[str, Any] = {"path": path, "frame_stack": frame_stack, "device": device}
        self._create(
            max_size, sampler, batch_size, prefetch, samples_per_insert, min_size, transform, generator, **stored
        )

    @property
    def n_step(self) -> int:
        return self.sampler.window.columns

    @property
    def gamma(self) -> float:
        return self.sampler.window.gamma
