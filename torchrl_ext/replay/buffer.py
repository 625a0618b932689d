"""`SequenceReplayBuffer`: the three parts in one object, with waiting, throttling and prefetching."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import TensorDictReplayBuffer

from torchrl_ext._private import count_sample
from torchrl_ext.checks import real, whole
from torchrl_ext.replay.ingest import INDEX, WEIGHT
from torchrl_ext.replay.sampler import SequenceSampler
from torchrl_ext.replay.storage import SequenceStorage
from torchrl_ext.replay.throttle import Throttle, wait_until
from torchrl_ext.replay.transfer import Prefetcher, hand_over
from torchrl_ext.replay.writer import SequenceWriter, update_tensordict_priority


class SequenceReplayBuffer(TensorDictReplayBuffer):
    """A replay of windows of consecutive steps, in files that any number of processes share.

    The object is a handle: pickled or forked, it is a live view of the same steps and priorities.
    Any process may die at any moment without blocking the others or tearing a step.

    Args:
        max_size: the steps held at most. The oldest go first.
        length: the steps to learn from in a window.
        path: a new directory for the files. By default a temporary one, which goes with its last user.
        batch_size: the windows in a sample.
        burn_in, bootstrap: the steps of a window before and after the learning part.
        stride: the steps between the starts of learning parts, at most `length`.
        alpha: windows are drawn in proportion to `priority ** alpha`; 0 is uniform.
        beta: the exponent of the importance weights. Anneal it through the attribute.
        eta: a window's priority is `eta * max + (1 - eta) * mean` of its errors.
        frame_stack: the number of frames in each stacked key, like `{"pixels": 4}`.
        state_keys: recurrent state, to keep only where a window can start.
        share_frames: return observations as overlapping views, which must not be written to.
        device: where samples go.
        prefetch: the samples to prepare ahead on a thread.
        samples_per_insert: the learning steps sampled per step written beyond the first `min_size`,
            to which free-running writers and `sample(wait=True)` hold each other.
        min_size: the steps that `sample(wait=True)` waits for.
        transform, generator: as in TorchRL.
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
        stride: int = 1,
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
        sampler = SequenceSampler(
            length, burn_in=burn_in, bootstrap=bootstrap, stride=stride, alpha=alpha, beta=beta, eta=eta
        )
        batch_size, prefetch = _checked_batching(batch_size, prefetch)
        min_size = whole("min_size", min_size, 0)
        if min_size > whole("max_size", max_size, 1):
            raise ValueError(f"min_size={min_size} exceeds the size, {max_size}: sampling could never start")
        if samples_per_insert is not None:
            samples_per_insert = real("samples_per_insert", samples_per_insert, 0)
            if not samples_per_insert:
                raise ValueError("samples_per_insert=0 would never allow a sample; None means no limit")
        storage = SequenceStorage(
            max_size,
            path=path,
            frame_stack=frame_stack,
            state_keys=state_keys,
            share_frames=share_frames,
            device=device,
        )
        pace = {"samples_per_insert": samples_per_insert, "min_size": min_size}
        storage.fix("buffer", {"batch_size": batch_size, "beta": sampler.beta, **pace})
        self._assemble(storage, sampler, batch_size, prefetch, transform, generator)

    @classmethod
    def open(
        cls,
        path: str | os.PathLike[str],
        *,
        batch_size: int | None = None,
        beta: float | None = None,
        share_frames: bool = False,
        device: Any = None,
        prefetch: int | None = None,
        transform: Any = None,
        generator: torch.Generator | None = None,
    ) -> SequenceReplayBuffer:
        """A handle on the replay in `path`, whether it is in use, was closed, or its owner crashed.

        The keywords belong to this handle. `batch_size` and `beta` default to the constructor's.
        """
        storage = SequenceStorage.open(path, share_frames=share_frames, device=device)
        manifest = storage.directory.manifest
        if "window" not in manifest:
            raise ValueError(f"The replay in {storage.path} was never set up: create it again")
        stored = manifest.get("buffer", {})
        sampler = SequenceSampler(**manifest["window"], beta=stored.get("beta", 0.6) if beta is None else beta)
        batching = _checked_batching(stored.get("batch_size") if batch_size is None else batch_size, prefetch)
        buffer = cls.__new__(cls)
        buffer._assemble(storage, sampler, *batching, transform, generator)
        return buffer

    def _assemble(
        self,
        storage: SequenceStorage,
        sampler: SequenceSampler,
        batch_size: int | None,
        prefetch: int,
        transform: Any,
        generator: torch.Generator | None,
    ) -> None:
        stored = storage.directory.manifest.get("buffer", {})
        self.prefetch = prefetch
        self._throttle = Throttle(
            storage,
            stored.get("samples_per_insert"),
            stored.get("min_size", 0),
            (stored.get("batch_size") or 1) * sampler.window.length,
        )
        super().__init__(
            storage=storage,
            sampler=sampler,
            writer=SequenceWriter(),
            batch_size=batch_size,
            transform=transform,
            generator=generator,
        )

    @property
    def path(self) -> Path:
        return self.storage.path

    @property
    def samples_per_insert(self) -> float | None:
        return self._throttle.ratio

    @property
    def min_size(self) -> int:
        return self._throttle.min_size

    @property
    def beta(self) -> float:
        return self.sampler.beta

    @beta.setter
    def beta(self, value: float) -> None:
        self.sampler.beta = value

    # The methods below go around the base class's locks, which a fork or a kill can leave held for ever.

    def share(self, shared: bool = True) -> SequenceReplayBuffer:
        """Changes nothing: the replay is always shared."""
        return super().share(False)

    def __len__(self) -> int:
        return len(self.storage)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.storage.set(index, value)

    def extend(self, data: TensorDictBase, *, update_priority: bool | None = None) -> torch.Tensor:
        """Write the real steps of a `[..., time]` batch, and return their ids. Never waits for samplers."""
        if len(self.transform):
            data = self.transform.inv(data)
        ids = range(0) if data is None else self.writer.write(data)
        return torch.from_numpy(np.arange(ids.start, ids.stop))

    add = extend

    def writing(self, chunk_steps: int) -> AbstractContextManager[None]:
        """Count as a running writer of chunks this large, for whom `sample(wait=True)` waits.

        If an exception or the death of the process ends the block, that call raises once no other writer runs.
        """
        chunk_steps = whole("chunk_steps", chunk_steps, 1)
        if self.samples_per_insert is not None and chunk_steps > self.storage.max_size:
            raise ValueError(
                f"samples_per_insert cannot be kept: a chunk of {chunk_steps} steps does not fit in a replay "
                f"of {self.storage.max_size}, so steps would be evicted before they could be sampled"
            )
        return self._throttle.writing(chunk_steps)

    def pausing(self) -> AbstractContextManager[None]:
        """Tell the replay that this thread has paused the writers, so that its samples do not wait for them."""
        return self._throttle.pausing()

    def wait_to_write(self, timeout: float | None = None) -> bool:
        """Wait until `samples_per_insert` allows another chunk; False if `timeout` seconds passed first."""
        return wait_until(self._throttle.may_write, timeout)

    def can_sample(self, batch_size: int | None = None) -> bool:
        """Whether there is a window to draw, and `min_size` steps have been written."""
        return self._throttle.is_filled()

    def wait_until_sampleable(
        self, min_items: int | None = None, timeout: float | None = None, cancel_event: Any = None
    ) -> bool:
        return self._wait(partial(self._throttle.admit, 0), timeout, cancel_event)

    def _wait(self, ready: Callable[[], bool], timeout: float | None, cancel_event: Any) -> bool:
        def cancelled() -> bool:
            if not self.is_alive:
                raise RuntimeError("This replay handle has been shut down")
            return cancel_event is not None and cancel_event.is_set()

        timeout = None if timeout is None else real("timeout", min(timeout, 1e18), 0)
        return wait_until(lambda: cancelled() or ready(), timeout) and not cancelled()

    def sample(
        self,
        batch_size: int | None = None,
        return_info: bool = False,
        *,
        wait: bool = False,
        timeout: float | None = None,
        cancel_event: Any = None,
    ) -> Any:
        """Draw `[batch_size, burn_in + length + bootstrap]` steps.

        With `wait`, first wait for `min_size` steps and, while a writer is running, for `samples_per_insert`.

        Raises:
            RuntimeError: without `wait`, the replay is empty. With it, the writers have failed, or have finished
                before there was enough to sample, or `cancel_event` was set.
            TimeoutError: `timeout` seconds of waiting have passed.
        """
        if batch_size is None and (batch_size := self.batch_size) is None:
            raise RuntimeError("Pass batch_size, either to sample() or to the constructor")
        batch_size = whole("batch_size", batch_size, 1)
        throttle, steps = self._throttle, batch_size * self.sampler.window.length
        if not self.is_alive:
            raise RuntimeError("This replay handle has been shut down")
        if throttle.ratio is not None:
            throttle.attend(wait)
            if not wait:
                throttle.charge(steps)
        if wait and not self._wait(partial(throttle.admit, steps), timeout, cancel_event):
            if cancel_event is not None and cancel_event.is_set():
                raise RuntimeError("Sampling was cancelled")
            raise TimeoutError(
                f"No sample was due within {timeout} s: {self.write_count} steps are written, "
                f"with min_size={self.min_size} and samples_per_insert={self.samples_per_insert}"
            )
        order = partial(self.sampler.order, self.storage, batch_size)
        if self.prefetch and batch_size == self.batch_size:
            local = self.storage.local
            local.prefetcher = local.prefetcher or Prefetcher()
            sample = local.prefetcher.next(order, self.prefetch)
        else:
            sample = order()()
        sample = hand_over(sample)
        count_sample(self, batch_size)
        info = {key[0]: sample.get(key)[:, 0] for key in (INDEX, WEIGHT)} if return_info else None
        if len(self.transform):
            sample = self.transform(sample)
        return (sample, info) if return_info else sample

    def update_priority(self, index: Any, priority: Any) -> None:
        """Set one priority a window. An update for a window that has been evicted is dropped."""
        self.sampler.update_priority(index, priority, storage=self.storage)

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Prioritize a sample's windows by `eta * max + (1 - eta) * mean` of "td_error" over the mask."""
        update_tensordict_priority(self, data)

    def _drop_prefetched(self) -> None:
        prefetcher, self.storage.local.prefetcher = self.storage.local.prefetcher, None
        if prefetcher is not None:
            self.storage.directory.refuse_nesting()  # its thread may be waiting for the lock
            prefetcher.close()

    def shutdown(self, timeout: float | None = None) -> None:
        """Stop sampling through this handle, so that writers no longer wait for it. The files stay."""
        super().shutdown(timeout)
        self._throttle.withdraw()
        self._drop_prefetched()

    def empty(self, empty_write_count: bool = True) -> None:
        self._drop_prefetched()
        super().empty(empty_write_count)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._drop_prefetched()
        super().load_state_dict(state_dict)

    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Save a real copy in `path`, for `loads` or `open`. Writers wait meanwhile."""
        path = Path(path).expanduser()
        self.storage.dumps(path / "storage")
        self.sampler.dumps(path / "sampler.json")
        if state := self.transform.state_dict():
            torch.save(state, path / "transform.pt")

    def loads(self, path: str | os.PathLike[str]) -> None:
        """Replace the content with a copy from `dumps`, or with that of another replay's directory."""
        path = Path(path).expanduser()
        self._drop_prefetched()
        self.storage.loads(path)
        if (path / "sampler.json").exists():
            self.sampler.loads(path / "sampler.json")
        if len(self.transform) and (path / "transform.pt").exists():
            self.transform.load_state_dict(torch.load(path / "transform.pt", weights_only=True))


def _checked_batching(batch_size: Any, prefetch: Any) -> tuple[int | None, int]:
    prefetch = whole("prefetch", prefetch or 0, 0)
    if prefetch and batch_size is None:
        raise ValueError("prefetch needs a batch_size")
    return None if batch_size is None else whole("batch_size", batch_size, 1), prefetch
