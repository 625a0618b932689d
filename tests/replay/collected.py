"""Batches from real collectors, with bubbles, spares or restarts, and each row's real steps as plain lists."""

import os
import time
from functools import cache, partial

import gymnasium as gym
import numpy as np

from tests.replay.streams import MASK
from torchrl_ext import MultiSyncCollector, WaitResetCollector, episode_ended

SCENARIOS = ("bubbles", "spares", "restarts")


class Corridor(gym.Env):
    """It sees (a number of its own, episode, step). Episodes last 3 to 9 steps; every third is truncated."""

    observation_space, action_space = gym.spaces.Box(0, 1e9, (3,)), gym.spaces.Box(-1, 1, (1,))

    def __init__(self, reset_seconds=0.0, crashes=False):
        self.number, self.episode = int.from_bytes(os.urandom(3), "big"), -1
        self.reset_seconds, self.crashes = reset_seconds, crashes

    def seen(self):
        return np.float32([self.number, self.episode, self.time])

    def reset(self, **_):
        time.sleep(self.reset_seconds)
        self.episode, self.time = self.episode + 1, 0
        return self.seen(), {}

    def step(self, action):
        self.time += 1
        if self.crashes and (self.episode, self.time) == (7, 2):
            raise RuntimeError("a crash in the middle of an episode")
        over, truncates = self.time == 3 + self.episode * 5 % 7, self.episode % 3 == 2
        return self.seen(), self.time / 10 + over, over and not truncates, over and truncates, {}


@cache
def collected(scenario):
    if scenario == "bubbles":
        collector = MultiSyncCollector([Corridor] * 2, frames_per_batch=[14, 6], envs_per_worker=2, backend="inline")
    elif scenario == "spares":
        collector = WaitResetCollector([partial(Corridor, 0.03)] * 2, frames_per_batch=16, spares=1)
    else:
        envs = [partial(Corridor, crashes=True), Corridor]
        collector = MultiSyncCollector(envs, frames_per_batch=16, on_failure="restart")
    batches = []
    with collector:
        while sum(int(batch[MASK].flatten(0, -2)[0].sum()) for batch in batches) < 90:
            batches.append(collector.next())
    return batches


def streams(batches, size):
    """Each row's steps among the last `size` written, split where an episode was abandoned."""
    written = []
    for batch in batches:
        batch = batch.clone()
        batch["next", "done"] = episode_ended(batch)
        batch["next", "truncated"] &= batch["next", "done"]
        for number, row in enumerate(batch.flatten(0, -2).unbind(0)):
            written += [(number, step) for step in row[row[MASK]].unbind(0)]
    found, current = [], {}
    for number, step in written[-size:]:
        if number not in current or (step["observation"][2] == 0 and not current[number][-1]["next", "done"]):
            found.append([])
            current[number] = found[-1]
        current[number].append(step)
    return found
