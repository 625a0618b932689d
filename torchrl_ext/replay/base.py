"""What the sequence and the transition replay share: the three parts in one object, waiting, pacing and prefetching."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
import torch
from tensordict import TensorDictBase, unravel_key
from torchrl.data import TensorDictReplayBuffer

from torchrl_ext._private import count_sample, generator_of, transform_of
from torchrl_ext.batch import as_key
from torchrl_ext.checks import real, whole
from torchrl_ext.replay.ingest import INDEX, WEIGHT
from torchrl_ext.replay.sampler import SequenceSampler
from torchrl_ext.replay.settings import Window
from torchrl_ext.replay.signature import ConstructorSignature
from torchrl_ext.replay.storage import SequenceStorage
from torchrl_ext.replay.throttle import Throttle, wait_until
from torchrl_ext.replay.transfer import Prefetcher, hand_over
from torchrl_ext.replay.writer import SequenceWriter, update_tensordict_priority


class SharedReplayBuffer(TensorDictReplayBuffer):
    """A handle on steps in files that any number of processes share."""

    __signature__ = ConstructorSignature()
    serves_transitions = False

    def _create(
        self,
        max_size: int,
        sampler: SequenceSampler,
        batch_size: int | None,
        prefetch: int | None,
        samples_per_insert: float | None,
        min_size: int,
        transform: Any,
        generator: torch.Generator | None,
        **storage_options: Any,
    ) -> None:
        batch_size, prefetch = _checked_batching(batch_size, prefetch)
        min_size = whole("min_size", min_size, 0)
        if min_size > whole("max_size", max_size, 1):
            raise ValueError(f"min_size={min_size} exceeds the size, {max_size}: sampling could never start")
        if samples_per_insert is not None:
            samples_per_insert = real("samples_per_insert", samples_per_insert, 0)
            if not samples_per_insert:
                raise ValueError("samples_per_insert=0 would never allow a sample; None means no limit")
        storage = SequenceStorage(max_size, **storage_options)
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
    ) -> Self:
        """A handle on the replay in `path`, whether it is in use, was closed, or its owner crashed.

        Unless it is in use, its checksums are verified, and a warning says what was dropped as damaged.

        Args:
            path: the replay's directory, or one that `dumps` made.
            batch_size, beta: for this handle; by default, those that the replay was created with.
            share_frames, device, prefetch, transform, generator: for this handle, as in the constructor.
        """
        storage = SequenceStorage.open(path, share_frames=share_frames, device=device)
        manifest = storage.directory.manifest
        if "window" not in manifest:
            raise ValueError(f"The replay in {storage.path} was never set up: create it again")
        stored, window = manifest.get("buffer", {}), Window(**manifest["window"])
        if (window.gamma is not None) != cls.serves_transitions:
            kind = "Sequence" if cls.serves_transitions else "Transition"
            raise ValueError(f"The replay in {storage.path} is a {kind}ReplayBuffer: use that class's open()")
        sampler = SequenceSampler.of(window, stored.get("beta", 0.6) if beta is None else beta)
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
        pace = stored.get("samples_per_insert"), stored.get("min_size", 0)
        sample_steps = (stored.get("batch_size") or 1) * sampler.window.length
        self._throttle = sampler.throttle = Throttle(storage, *pace, sample_steps)
        parts = {"storage": storage, "sampler": sampler, "writer": SequenceWriter()}
        super().__init__(**parts, batch_size=batch_size, transform=transform, generator=generator)

    @property
    def path(self) -> Path:
        """The directory of the files."""
        return self.storage.path

    @property
    def samples_per_insert(self) -> float | None:
        return self._throttle.ratio

    @property
    def min_size(self) -> int:
        return self._throttle.min_size

    @property
    def beta(self) -> float:
        """The exponent of the importance weights. Set it to anneal them."""
        return self.sampler.beta

    @beta.setter
    def beta(self, value: float) -> None:
        self.sampler.beta = value

    # The methods below go around the base class's locks, which a fork or a kill can leave held for ever.

    def share(self, shared: bool = True) -> SharedReplayBuffer:
        """Changes nothing, whatever `shared` says: the replay is always shared."""
        return super().share(False)

    def __len__(self) -> int:
        return len(self.storage)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.storage.set(index, value)

    def __getitem__(self, index: Any) -> Any:
        """Steps by position (an integer or a slice, oldest first), by id (an array or list), by mask, or by key."""
        if isinstance(index, (str, tuple)) and unravel_key(index) and not len(self.transform):
            return self.storage.read(slice(None), as_key(index))[index]
        return super().__getitem__(np.array(index) if isinstance(index, list) else index)

    def set_storage(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refused: the parts are fixed."""
        raise TypeError(
            f"The storage, sampler and writer of a {type(self).__name__} cannot be replaced. "
            "Make a new buffer, and move the steps with new.extend(old[:])."
        )

    set_sampler = set_writer = set_storage

    def extend(self, data: TensorDictBase, *, update_priority: bool | None = None) -> torch.Tensor:
        """Write the real steps of `data`, a `[..., time]` batch, and return their ids. Never waits for samplers.

        With `update_priority=False`, a "td_error" in the batch does not set priorities.
        """
        return self._write(data, False, update_priority is None or bool(update_priority))

    def add(self, data: TensorDictBase) -> torch.Tensor:
        """Write `data`, one step of each env as from `env.step`, and return the ids. Each env keeps its place."""
        return self._write(data, True, True)

    def _write(self, data: TensorDictBase, side_by_side: bool, weighed: bool) -> torch.Tensor:
        if (transform := transform_of(self)) is not None:
            data = transform.inv(data)
        if data is None:
            return torch.arange(0)
        return torch.from_numpy(self._throttle.storage.write(data, side_by_side, weighed))

    def writing(self, chunk_steps: int) -> AbstractContextManager[None]:
        """Count as a running writer of up to `chunk_steps` steps at a time, for whom `sample(wait=True)` waits.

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
        """Whether there is a window to draw, which does for any `batch_size`, and `min_size` steps are written."""
        return self._throttle.is_filled()

    def wait_until_sampleable(
        self, min_items: int | None = None, timeout: float | None = None, cancel_event: Any = None
    ) -> bool:
        """Wait for `can_sample`; False if `timeout` seconds passed or `cancel_event` was set first.

        `min_items` is ignored, since draws are with replacement. Raises if the writers have stopped for good.
        """
        return self._wait(partial(self._throttle.admit, False), timeout, cancel_event)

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
        """Draw `batch_size` windows or transitions; with `return_info`, also a dict of their ids and weights.

        With `wait`, first wait for `min_size` steps and, while a writer is running, for `samples_per_insert`,
        for at most `timeout` seconds and until `cancel_event` is set.

        Raises:
            RuntimeError: without `wait`, the replay is empty. With it, the writers have failed, or have finished
                before there was enough to sample, or `cancel_event` was set.
            TimeoutError: `timeout` seconds of waiting have passed.
        """
        if batch_size is None and (batch_size := self.batch_size) is None:
            raise RuntimeError("Pass batch_size, either to sample() or to the constructor")
        batch_size = whole("batch_size", batch_size, 1)
        throttle, sampler, storage = self._throttle, self.sampler, self.storage
        if not self.is_alive:
            raise RuntimeError("This replay handle has been shut down")
        if wait and throttle.ratio is not None:
            throttle.attend(True)
        if wait and not self._wait(partial(throttle.admit, True), timeout, cancel_event):
            if cancel_event is not None and cancel_event.is_set():
                raise RuntimeError("Sampling was cancelled")
            raise TimeoutError(
                f"No sample was due within {timeout} s: {self.write_count} steps are written, "
                f"with min_size={self.min_size} and samples_per_insert={self.samples_per_insert}"
            )
        order = partial(sampler.order, storage, batch_size)
        if self.prefetch and batch_size == self.batch_size:
            local = storage.local
            local.prefetcher = local.prefetcher or Prefetcher()
            sample, steps = local.prefetcher.next(order, self.prefetch)
        else:
            sample, steps = order()()
        sample, info = hand_over(sample), {}
        if return_info:
            info = {key[0]: sample.get(key).reshape(batch_size, -1)[:, 0] for key in (INDEX, WEIGHT)}
        if (transform := transform_of(self)) is not None:
            sample = transform(sample)
        count_sample(self, batch_size)
        if throttle.ratio is not None:
            throttle.charge(steps)
        return (sample, info) if return_info else sample

    def update_priority(self, index: Any, priority: Any) -> None:
        """Set one `priority` for each window or transition in a sample's `index`, unless it has been evicted."""
        self.sampler.update_priority(index, priority, storage=self.storage)

    update_tensordict_priority = update_tensordict_priority

    def mark_update(self, index: Any) -> None:
        """Give the windows or transitions in a sample's `index` the highest priority seen so far."""
        super().mark_update(index)

    def _forget_prefetched(self) -> None:
        """A checkpoint holds the generator but not the samples drawn ahead, so both sides go on without them."""
        if (prefetcher := self.storage.local.prefetcher) and generator_of(self) is not None:
            prefetcher.forget()

    def state_dict(self) -> dict[str, Any]:
        """A real copy in memory, for `load_state_dict`."""
        self._forget_prefetched()
        return super().state_dict()

    def _drop_prefetched(self) -> None:
        prefetcher, self.storage.local.prefetcher = self.storage.local.prefetcher, None
        if prefetcher is not None:
            self.storage.directory.refuse_nesting()  # its thread may be waiting for the lock
            prefetcher.close()

    def shutdown(self, timeout: float | None = None) -> None:
        """Stop sampling through this handle, so that writers no longer wait for it. The files stay.

        `timeout` is passed on to TorchRL's method.
        """
        super().shutdown(timeout)
        self._throttle.withdraw()
        self._drop_prefetched()

    def empty(self, empty_write_count: bool = True) -> None:
        """Drop all steps, for every handle. With `empty_write_count`, `write_count` also starts again at 0."""
        self._drop_prefetched()
        super().empty(empty_write_count)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Replace the content, for every handle, with the copy in `state_dict`."""
        self._drop_prefetched()
        super().load_state_dict(state_dict)

    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Save a real copy in `path`, for `loads` or `open`. Writers wait meanwhile."""
        path = Path(path).expanduser()
        self.storage.dumps(path / "storage")
        self.sampler.dumps(path / "sampler.json")
        self._forget_prefetched()
        generator = generator_of(self)
        saved = generator and {"device": str(generator.device), "state": generator.get_state().tolist()}
        (path / "generator.json").write_text(json.dumps(saved))
        if state := self.transform.state_dict():
            torch.save(state, path / "transform.pt")

    def loads(self, path: str | os.PathLike[str]) -> None:
        """Replace the content with that in `path`: a copy from `dumps`, or another replay's directory."""
        path = Path(path).expanduser()
        self._drop_prefetched()
        self.storage.loads(path)
        if (path / "sampler.json").exists():
            self.sampler.loads(path / "sampler.json")
        if (path / "generator.json").exists() and (saved := json.loads((path / "generator.json").read_text())):
            self.set_rng(torch.Generator(saved["device"]).set_state(torch.tensor(saved["state"], dtype=torch.uint8)))
        if len(self.transform) and (path / "transform.pt").exists():
            self.transform.load_state_dict(torch.load(path / "transform.pt", weights_only=True))


def _checked_batching(batch_size: Any, prefetch: Any) -> tuple[int | None, int]:
    prefetch = whole("prefetch", prefetch or 0, 0)
    if prefetch and batch_size is None:
        raise ValueError("prefetch needs a batch_size")
    return None if batch_size is None else whole("batch_size", batch_size, 1), prefetch
