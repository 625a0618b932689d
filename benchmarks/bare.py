"""The contenders without a collector: bare loops in independent processes, and gymnasium's vector envs.

Each `*_loop` is a generator that makes `steps` steps of its envs for each value, the number of frames.
Their processes are forked, so build them before any collector.
"""

import multiprocessing
from contextlib import closing, contextmanager
from functools import partial

import gymnasium as gym
import numpy as np
import torch

from benchmarks.harness import rate
from torchrl_ext.batch import nest


def raw_loop(make, count, actor, steps):
    """Raw gymnasium envs, stepped into preallocated numpy arrays."""
    envs = [make() for _ in range(count)]
    first = np.stack([env.reset()[0] for env in envs])
    observation = np.repeat(first[None], steps + 1, 0)
    after, inputs = observation[1:].copy(), torch.from_numpy(observation)
    action = np.repeat(actor(inputs[0]).numpy()[None], steps, 0)
    reward, terminated, truncated = np.zeros((steps, count)), *np.zeros((2, steps, count), bool)
    while True:
        observation[0] = observation[-1]
        for t in range(steps):
            action[t] = chosen = actor(inputs[t]).numpy()
            for i, env in enumerate(envs):
                seen, reward[t, i], ended, timed_out, _ = env.step(chosen[i])
                after[t, i], terminated[t, i], truncated[t, i] = seen, ended, timed_out
                observation[t + 1, i] = env.reset()[0] if ended or timed_out else seen
        yield steps * count


def transforms_loop(make, count, actor, steps, make_transformed):
    """Raw gymnasium envs under TorchRL's own transform objects, which run once a step. Stores nothing."""
    envs, parent = [make() for _ in range(count)], make_transformed()
    transform, shape = parent.transform, parent.batch_size
    observation = np.stack([env.reset()[0] for env in envs])
    reward, terminated, truncated = np.zeros((count, 1), np.float32), *np.zeros((2, count, 1), bool)

    def pack(**arrays):
        leaves = {(key,): torch.from_numpy(value.reshape(*shape, -1).copy()) for key, value in arrays.items()}
        return nest(leaves, shape, timed=False)

    now = parent.reset()
    while True:
        for _ in range(steps):
            for i, chosen in enumerate(actor(now.get("observation")).reshape(count).tolist()):
                observation[i], reward[i], terminated[i], truncated[i], _ = envs[i].step(chosen)
            done = terminated | truncated
            flags = {"done": done, "terminated": terminated, "truncated": truncated}
            now = transform._step(now, pack(observation=observation, reward=reward, **flags))
            if done.any():
                for i in np.flatnonzero(done):
                    observation[i] = envs[i].reset()[0]
                fresh = pack(observation=observation, **dict.fromkeys(flags, np.zeros_like(done)))
                now = transform._reset(now.update(pack(_reset=done)), fresh)
        yield steps * count


def torchrl_loop(make, policy, steps):
    """An `EnvBase`'s own loop. Stores nothing."""
    env = make()
    now = env.reset()
    while True:
        for _ in range(steps):
            _, now = env.step_and_maybe_reset(policy(now))
        yield steps * env.batch_size.numel()


@torch.no_grad()
def _serve(loop, pipe):
    torch.seed()
    work = partial(next, loop())
    while seconds := pipe.recv():
        pipe.send(rate(work, seconds))


@contextmanager
def independent(loop, processes):
    """The contender that runs `loop` in several processes, which never wait for each other."""
    context = multiprocessing.get_context("fork")
    pipes, children = [], []
    for _ in range(processes):
        pipe, theirs = context.Pipe()
        children.append(context.Process(target=_serve, args=(loop, theirs), daemon=True))
        children[-1].start()
        theirs.close()
        pipes.append(pipe)

    def run(seconds):
        for pipe in pipes:
            pipe.send(seconds)
        return sum(pipe.recv() for pipe in pipes)

    try:
        run(0.1)
        yield run
    finally:
        for child in children:
            child.kill()
            child.join()


@contextmanager
def vector(make, count, actor, asynchronous):
    """The contender that steps one gymnasium vector env, storing nothing."""
    kind = partial(gym.vector.AsyncVectorEnv, context="fork") if asynchronous else gym.vector.SyncVectorEnv
    with closing(kind([make] * count, copy=False)) as envs:
        observation = envs.reset(seed=0)[0]

        @torch.no_grad()
        def work():
            nonlocal observation
            frames = 0
            for _ in range(32):
                action = actor(torch.from_numpy(observation)).numpy()
                observation, _, terminated, truncated, _ = envs.step(action)
                frames += count - np.count_nonzero(terminated | truncated)  # The next step only resets those.
            return frames

        work()
        yield partial(rate, work)
