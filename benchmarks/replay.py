"""The replay round beside stock TorchRL and a bare numpy gather.

A round writes 500 steps that carry LSTM-256 state, samples 64 windows of 120 steps (40 of burn-in) from
a full buffer, and updates their priorities. The rows after "pixels" change one thing each.
"dreamer" samples 16 full windows of 64 steps; "transitions" draws and reprioritizes 3-step transitions; "steps"
writes one step of each env at a time; and "dqn" adds a step, draws 32 and reprioritizes them.
Stock prioritized samplers need TorchRL's compiled extension; where it does not load, choose --contenders.
"""

import itertools
import multiprocessing
import os
import time
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    PrioritizedSampler,
    PrioritizedSliceSampler,
    Sequence,
    SliceSampler,
)
from torchrl.data import TensorDictReplayBuffer as StockBuffer
from torchrl.envs import MultiStepTransform

from benchmarks.harness import interleave, parse_options, rate, report
from torchrl_ext import SequenceReplayBuffer
from torchrl_ext.replay import TransitionReplayBuffer

BATCH = 64
STATE = ["recurrent_state_h", "recurrent_state_c"]


@dataclass(frozen=True)
class Workload:
    pixels: bool = False
    size: int = 1_000_000
    envs: int = 1
    chunk: int = 500
    episode: int = 1000
    burn_in: int = 40
    length: int = 80
    stride: int = 40
    alpha: float = 0.9
    state: bool = True
    frame: tuple = (1, 84, 84)
    frames: int = 4
    parts: int = 0  # further keys of 1, 4, 7 and more floats, as in a dict observation

    def chunks(self):
        """An endless stream of `[envs, chunk]` batches, or `[chunk]` for one env."""
        steps = int(np.lcm(self.chunk, self.episode))
        time = torch.arange(steps).expand(self.envs, steps)
        step = time % self.episode
        at = time + time // self.episode  # an episode has one more observation than it has steps
        count = int(at.max()) + 2

        def observations(shape, dtype, frames=1):
            series = torch.randint(256, (self.envs, count, *shape), dtype=torch.uint8).to(dtype)
            rows = torch.arange(self.envs)[:, None, None]
            for ahead in (0, 1):
                lags = torch.arange(frames - 1, -1, -1).minimum((step + ahead)[..., None])
                yield series[rows, (at + ahead)[..., None] - lags].flatten(2, 3)

        done = (step == self.episode - 1)[..., None]
        data = TensorDict(
            action=step % 6,
            is_init=(step == 0)[..., None],
            collector={"traj_ids": time // self.episode * self.envs + torch.arange(self.envs)[:, None]},
            next={"reward": done.float(), "done": done, "terminated": done, "truncated": done & False},
            batch_size=step.shape,
        )
        keys = (
            {"pixels": (self.frame, torch.uint8, self.frames)} if self.pixels else {"observation": ((17,), torch.float)}
        )
        keys |= dict.fromkeys(STATE if self.state else (), ((1, 256), torch.float))
        keys |= {("parts", str(i)): ((1 + 3 * i,), torch.float) for i in range(self.parts)}
        for key, spec in keys.items():
            data[key], data["next", key] = observations(*spec)
        return itertools.cycle([part.squeeze(0).clone() for part in data.split(self.chunk, 1)])

    @property
    def frame_stack(self):
        return {"pixels": self.frames} if self.pixels else None

    def ours(self, **options):
        return SequenceReplayBuffer(
            self.size,
            batch_size=BATCH,
            burn_in=self.burn_in,
            length=self.length,
            stride=self.stride,
            alpha=self.alpha,
            frame_stack=self.frame_stack,
            state_keys=STATE if self.state else None,
            **options,
        )

    def fill(self, replay):
        chunks = self.chunks()
        while replay.write_count < self.size:
            replay.extend(next(chunks))
        os.sync()  # or the filling's write-back would run during the timing
        return chunks


@contextmanager
def ours(work, **options):
    replay = work.ours(**options)
    chunks, priorities = work.fill(replay), torch.rand(BATCH)

    def one_round():
        replay.extend(next(chunks))
        replay.update_priority(replay.sample()["index"], priorities)
        return 1

    yield partial(rate, one_round)


@contextmanager
def stock(work, slices):
    columns, options = work.burn_in + work.length, {"alpha": work.alpha, "beta": 0.6}
    if slices:
        sampler = PrioritizedSliceSampler(work.size, **options, slice_len=columns, end_key=("next", "done"))
        parts = {"sampler": sampler, "batch_size": BATCH * columns}
    else:
        unit = Sequence(work.length, burn_in=work.burn_in)
        parts = {
            "sampler": PrioritizedSampler(work.size, **options),
            "sample_unit": unit,
            "batch_size": BATCH,
        }
    replay = StockBuffer(storage=LazyTensorStorage(work.size), **parts)
    chunks, priorities = work.fill(replay), torch.rand(BATCH)

    def one_round():
        replay.extend(next(chunks))
        replay.update_priority(replay.sample()["index"].reshape(BATCH, -1)[:, work.burn_in], priorities)
        return 1

    yield partial(rate, one_round)


@contextmanager
def numpy_gather(work, stacked=False):
    """The observations alone, from private memory: one array, or stacks and next stacks."""
    rng, columns = np.random.default_rng(0), work.burn_in + work.length
    data = np.ones((work.size, 84, 84), np.uint8) if work.pixels else np.ones((work.size, 17), np.float32)

    def one_round():
        index = rng.integers(work.size - columns - 4, size=(BATCH, 1)) + np.arange(columns + 4)
        parts = [index[:, i : i + columns, None] + np.arange(4) for i in (0, 1)] if stacked else [index]
        return bool([data.take(part, 0) for part in parts])

    yield partial(rate, one_round)


def write_for_ever(work, replay, running):
    for chunk in work.chunks():
        running.wait()
        replay.extend(chunk)


@contextmanager
def sampling(work, writers, **options):
    """Samples and updates alone, while other processes write as fast as they can."""
    replay, context = work.ours(**options), multiprocessing.get_context("fork")
    work.fill(replay)
    running, priorities = context.Event(), torch.rand(BATCH)
    others = [context.Process(target=write_for_ever, args=(work, replay, running)) for _ in range(writers)]
    for process in others:
        process.start()

    def one_round():
        replay.update_priority(replay.sample()["index"], priorities)
        return 1

    def run(seconds):
        running.set()
        before, start = replay.write_count, time.perf_counter()
        result = rate(one_round, seconds)
        running.clear()
        written.append((replay.write_count - before) / (time.perf_counter() - start))
        return result

    written = []
    try:
        time.sleep(bool(writers))
        yield run
        if writers:
            print(f"{writers} writers wrote {np.median(written):,.0f} steps/s beside the sampler")
    finally:
        for process in others:
            process.kill()
            process.join()


@contextmanager
def writing(work):
    replay = work.ours()
    chunks = work.fill(replay)
    yield partial(rate, lambda: replay.extend(next(chunks)) is not None)


@contextmanager
def dreamer(source, work):
    if source == "ours":
        replay = SequenceReplayBuffer(work.size, length=64, batch_size=16, cross_episodes=True)
    else:
        sampler = SliceSampler(slice_len=64, traj_key=("collector", "traj_ids"), cache_values=True)
        replay = StockBuffer(storage=LazyTensorStorage(work.size), sampler=sampler, batch_size=16 * 64)
    work.fill(replay)
    yield partial(rate, lambda: replay.sample() is not None)


def transition_buffer(source, work, storage=LazyTensorStorage, **options):
    if source == "ours":
        return TransitionReplayBuffer(work.size, 3, alpha=work.alpha, frame_stack=work.frame_stack, **options)
    sampler = PrioritizedSampler(work.size, work.alpha, 0.6) if work.alpha else None
    return StockBuffer(storage=storage(work.size), sampler=sampler, **options)


@contextmanager
def transitions(source, work, batch):
    """Stock sums its rewards when it writes, which is not timed."""
    options = {} if source == "ours" else {"transform": MultiStepTransform(3, 0.99)}
    replay, errors = transition_buffer(source, work, batch_size=batch, **options), torch.rand(batch, 1)
    work.fill(replay)

    def one_round():
        replay.update_tensordict_priority(replay.sample().set("td_error", errors))
        return 1

    yield partial(rate, one_round)


@contextmanager
def stepping(make, work, batch=0):
    """One step of each env at a time, into a full buffer. Stock takes several envs' steps through `extend`."""
    replay, chunks = make(work), replace(work, chunk=1).chunks()
    steps = itertools.cycle([next(chunks).squeeze(-1) for _ in range(work.episode)])
    add = replay.extend if work.envs > 1 and type(replay) is StockBuffer else replay.add
    while replay.write_count < work.size:
        add(next(steps))
    os.sync()
    errors = torch.rand(batch, 1)

    def one_round():
        add(next(steps))
        if batch:
            sample = replay.sample(batch)
            if work.alpha:
                replay.update_tensordict_priority(sample.set("td_error", errors))
        return 1

    yield partial(rate, one_round)


def bytes_a_step(work):
    replay = work.ours()
    work.fill(replay)
    return sum(file.stat().st_size for file in replay.path.iterdir()) / len(replay)


VECTORS, PIXELS = Workload(), Workload(pixels=True, size=50_000)
SMALL = Workload(size=100_000, episode=128, state=False)
DREAMER = Workload(pixels=True, size=20_000, state=False, frame=(3, 64, 64), frames=1)
FLAT = {"atari": replace(PIXELS, state=False), "vectors": replace(VECTORS, state=False)}
STEPS = replace(FLAT["vectors"], size=20_000, episode=200)


def step_by_step(work):
    uniform = replace(work, alpha=0)
    contenders = {
        "ours": partial(stepping, partial(transition_buffer, "ours"), work),
        "sequences": partial(stepping, lambda work: replace(work, stride=None).ours(), work),
        "stock-memory": partial(stepping, partial(transition_buffer, "stock"), uniform),
        "stock-memmap": partial(stepping, partial(transition_buffer, "stock", storage=LazyMemmapStorage), uniform),
        "stock-prioritized": partial(stepping, partial(transition_buffer, "stock"), work),
    }
    return contenders, [("stock-best", "ours"), ("stock-best", "sequences")]


def dqn(work):
    makers = {source: partial(transition_buffer, source) for source in ("ours", "stock")}
    return {source: partial(stepping, make, work, 32) for source, make in makers.items()}, [("stock", "ours")]


def both(contender, *args):
    return {source: partial(contender, source, *args) for source in ("ours", "stock")}, [("stock", "ours")]


def beside_stock(work):
    return {
        "ours": partial(ours, work),
        "stock-sequence": partial(stock, work, False),
        "stock-slices": partial(stock, work, True),
        "numpy": partial(numpy_gather, work),
    }


ROWS = {
    "vectors": (beside_stock(VECTORS), [("stock-best", "ours")]),
    "pixels": (
        beside_stock(PIXELS)
        | {
            "shared": partial(ours, PIXELS, share_frames=True),
            "numpy-stacked": partial(numpy_gather, PIXELS, True),
        },
        [("stock-best", "ours"), ("stock-best", "shared")],
    ),
    "dreamer": both(dreamer, DREAMER),
    **{f"transitions-{name}-{batch}": both(transitions, FLAT[name], batch) for name in FLAT for batch in (32, 256)},
    **{f"transitions-vectors-{batch}": both(transitions, FLAT["vectors"], batch) for batch in (1, 4096)},
    "transitions-uniform": both(transitions, replace(FLAT["vectors"], alpha=0), 256),
    **{
        f"steps-{name}-{envs}": step_by_step(replace(FLAT[name], envs=envs, size=20_000, episode=200))
        for name in FLAT
        for envs in (1, 16)
    },
    **{f"steps-vectors-{envs}": step_by_step(replace(STEPS, envs=envs)) for envs in (64, 1024)},
    "steps-dict-1": step_by_step(replace(STEPS, parts=20)),
    "dqn-uniform": dqn(replace(STEPS, alpha=0)),
    "dqn-prioritized": dqn(STEPS),
    "vectors-x10": (
        {"ours": partial(ours, VECTORS), "x10": partial(ours, replace(VECTORS, size=10_000_000))},
        [("x10", "ours")],
    ),
    "pixels-x10": (
        {
            "shared": partial(ours, PIXELS, share_frames=True),
            "x10": partial(ours, replace(PIXELS, size=500_000), share_frames=True),
        },
        [("x10", "shared")],
    ),
    "variants": (
        {
            "ours": partial(ours, VECTORS),
            "uniform": partial(ours, replace(VECTORS, alpha=0)),
            "stride-1": partial(ours, replace(VECTORS, stride=1, size=200_000)),
            "windows-of-8": partial(ours, replace(VECTORS, burn_in=0, length=8, stride=4, size=200_000)),
            "episodes-of-10": partial(ours, replace(VECTORS, episode=10)),
            "chunks-500x1": partial(ours, replace(VECTORS, envs=500, chunk=1, episode=200)),
        },
        [],
    ),
    "writers": (
        {"alone": partial(sampling, VECTORS, 0), "two-writers": partial(sampling, VECTORS, 2)},
        [],
    ),
    "pixel-writers": (
        {
            "alone": partial(sampling, PIXELS, 0, share_frames=True),
            "two-writers": partial(sampling, PIXELS, 2, share_frames=True),
        },
        [],
    ),
    "extend": (
        {
            f"{envs}x{chunk}": partial(writing, replace(SMALL, envs=envs, chunk=chunk))
            for envs, chunk in ((1, 64), (8, 128), (16, 1))
        },
        [],
    ),
}


def main():
    contenders = dict.fromkeys(name for row, _ in ROWS.values() for name in row)
    options = parse_options(__doc__, [*ROWS, "bytes"], contenders, seconds=0.3, repeats=5)
    for row in options.rows:
        if row == "bytes":
            shapes = ((1, 500, 1000), (1, 64, 1024), (8, 64, 256), (16, 1, 200), (1, 64, 64))
            for envs, chunk, episode in shapes:
                size = bytes_a_step(replace(PIXELS, envs=envs, chunk=chunk, episode=episode))
                shape = f"chunks of [{envs}, {chunk}], episodes of {episode}"
                print(f"{shape}: {size:,.0f} bytes a step held, {size / 84**2:.3f} frames")
            continue
        contenders, ratios = ROWS[row]
        times = {name: 1e6 / rounds for name, rounds in interleave(contenders, options).items()}
        if peers := [value for name, value in times.items() if name.startswith("stock-")]:
            times["stock-best"] = min(peers)
        report(row, times, ratios, unit="µs a round")


if __name__ == "__main__":
    main()
