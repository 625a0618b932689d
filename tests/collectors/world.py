"""Envs and policies whose data can be checked, and the plain loop to check it against."""

import os
import random
import threading
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.modules import LSTMModule

MASK, IDS, CUT = ("collector", "mask"), ("collector", "traj_ids"), ("collector", "cut")


class Count(gym.Env):
    """Observes (tag, episode, step, last action). Odd episodes are truncated, even ones terminate.

    `on_step` and `on_reset` are called with the env first: to sleep, hang, raise or die.
    It reuses its observation array, and insists on the thread that built it.
    """

    observation_space = gym.spaces.Box(0, np.inf, (4,), np.float32)
    action_space = gym.spaces.Discrete(3)

    def __init__(self, tag=1, lengths=(5, 1, 9), on_step=None, on_reset=None):
        self.tag, self.lengths, self.on_step, self.on_reset = tag, lengths, on_step, on_reset
        self.episode, self.t, self.steps = -1, 0, 0
        self.thread, self.pid = threading.get_ident(), os.getpid()
        self.observation = np.zeros(4, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        assert threading.get_ident() == self.thread
        self.episode, self.t = self.episode + 1, 0
        if self.on_reset:
            self.on_reset(self)
        self.observation[:] = self.tag, self.episode, 0, 0
        return self.observation, {}

    def step(self, action):
        assert threading.get_ident() == self.thread
        length = self.lengths[self.episode % len(self.lengths)]
        assert self.t < length, "stepped after the end"
        if self.on_step:
            self.on_step(self)
        self.t, self.steps = self.t + 1, self.steps + 1
        self.observation[:] = self.tag, self.episode, self.t, action
        over = self.t == length
        return self.observation, float(self.t), over and self.episode % 2 == 0, over and self.episode % 2 == 1, {}


def counts(workers, **keywords):
    return [partial(Count, tag=i + 1, **keywords) for i in range(workers)]


def choose(observation):
    assert (observation[..., 0] > 0).all(), "the policy saw a blank observation"
    return observation[..., :3].sum(-1).long() % 3


def policy():
    return TensorDictModule(choose, ["observation"], ["action"])


def recurrent_policy():
    torch.manual_seed(0)
    return TensorDictSequential(policy(), LSTMModule(4, 5, in_key="observation", out_key="features"))


class Marker(torch.nn.Module):
    """Reports its parameter and its buffer."""

    def __init__(self, value=0.0, size=1):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((size,), value))
        self.register_buffer("offset", torch.full((size,), value))

    def forward(self, observation):
        marks = torch.stack([self.weight[0], self.weight[-1], self.offset[0], self.offset[-1]])
        return choose(observation), marks.expand(*observation.shape[:-1], 4)


def marker(value=0.0, size=1):
    return TensorDictModule(Marker(value, size), ["observation"], ["action", "marks"])


def jitter(longest):
    return lambda env: time.sleep(random.random() * longest) if random.random() < 0.3 else None


def pause(seconds):
    return lambda env: time.sleep(seconds)


def hold(gate, when, spin=False):
    """Block where `when(env)` holds, until the file `gate` exists. `gate`.reached tells that it did."""

    def block(env):
        if when(env):
            Path(f"{gate}.reached").touch()
            while not os.path.exists(gate):
                sum(range(10_000)) if spin else time.sleep(0.002)

    return block


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.005)


def take(collector, n):
    return [batch for _, batch in zip(range(n), collector)]


def plain_loop(env, steps):
    out, observation = [], env.reset()[0].copy()
    for _ in range(steps):
        action = int(choose(torch.from_numpy(observation)))
        following, reward, terminated, truncated, _ = env.step(action)
        out.append((observation.tolist(), action, following.tolist(), reward, terminated, truncated))
        observation = (env.reset()[0] if terminated or truncated else following).copy()
    return out


def as_tuples(steps):
    columns = (
        steps["observation"],
        steps["action"],
        steps["next", "observation"],
        steps["next", "reward"][..., 0],
        steps["next", "terminated"][..., 0],
        steps["next", "truncated"][..., 0] & ~steps[CUT],
    )
    return list(zip(*(column.tolist() for column in columns)))


def check_convention(batch):
    """Assert the layout of every row, step by step."""
    assert batch.names[-1] == "time"
    for worker in range(batch.shape[0]):
        assert (batch[worker]["collector", "worker_id"] == worker).all()
        for row in batch[worker].reshape(-1, batch.shape[-1]).unbind(0):
            n = int(row[MASK].sum())
            assert row[MASK][:n].all() and (row[IDS][:n] >= 0).all()
            valid = n + bool(n and row["next", "terminated"][n - 1])
            assert "shifted_valid" not in row or torch.equal(row["shifted_valid"], torch.arange(len(row)) < valid)
            assert not (row[CUT] & row["next", "terminated"][:, 0]).any()
            assert row["next", "truncated"][row[CUT]].all() and row["next", "done"][row[CUT]].all()
            if n == len(row):
                continue
            bubble = row[n:]
            assert "shifted_valid" in row and (bubble[IDS] == -1).all()
            assert n == 0 or row["next", "done"][n - 1]
            for key, value in bubble.items(True, True):
                name = key if isinstance(key, str) else key[-1]
                if name in ("done", "terminated", "truncated", "is_init", "reward", "cut"):
                    assert not value.any(), key
                elif name not in ("mask", "shifted_valid", "traj_ids"):
                    assert (value == row[key][max(n - 1, 0)]).all(), key


def streams(batches):
    """The real steps of each (worker, env), joined across batches."""
    parts = defaultdict(list)
    for batch in batches:
        check_convention(batch)
        for worker in range(batch.shape[0]):
            for env, row in enumerate(batch[worker].reshape(-1, batch.shape[-1]).unbind(0)):
                parts[worker, env].append(row[row[MASK]])
    return {place: torch.cat(rows) for place, rows in parts.items()}


def assert_nothing_lost(batches, lengths=(5, 1, 9)):
    seen = set()
    for (worker, _), steps in streams(batches).items():
        assert as_tuples(steps) == plain_loop(Count(worker + 1, lengths), len(steps))
        assert torch.equal(steps["collector", "episode_step"], steps["observation"][:, 2].long())
        assert torch.equal(steps["is_init"][:, 0], steps["observation"][:, 2] == 0)
        episodes = set(zip(steps[IDS].tolist(), steps["observation"][:, 1].tolist()))
        ids = {id for id, _ in episodes}
        assert len(ids) == len(episodes) == len({episode for _, episode in episodes}) and not ids & seen
        seen |= ids
