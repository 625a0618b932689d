"""Collect into a replay with a spawned learner, under random delays, errors, hangs and kills.

A WaitResetCollector with spares runs free, and a preempted MultiSyncCollector is iterated, into one replay.
Every step says which env made it and when, and what its values must be. The learner checks each window that it
draws, and the main process each step that is written. The run fails on a bad window, a lost or repeated step,
growth in memory or descriptors, or anything left behind.
"""

import argparse
import gc
import logging
import multiprocessing
import multiprocessing.util
import os
import random
import statistics
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import torch
from tensordict.nn import TensorDictModule
from tqdm import tqdm

from torchrl_ext import MultiSyncCollector, SequenceReplayBuffer, WaitResetCollector

BURN_IN, SIZE, AUDIT_SECONDS, TIMEOUT = 4, 12_000, 5, 2.0
SPAWN = multiprocessing.get_context("spawn")
MASK, IDS, CUT = ("collector", "mask"), ("collector", "traj_ids"), ("collector", "cut")


# The data. An observation is (env, episode, step in the episode, steps ever taken), and the rest follows from it.


def episode_length(env, episode):
    return 1 + (env + 37 * episode) % 90


def right_action(observation):
    return observation.sum(-1) % 3


def frame(count):
    return (count[..., None] + np.arange(64)) % 251


class Unreliable(gym.Env):
    observation_space = gym.spaces.Dict(
        observation=gym.spaces.Box(0, 1 << 50, (4,), np.int64), pixels=gym.spaces.Box(0, 255, (4, 64), np.uint8)
    )
    action_space = gym.spaces.Discrete(3)

    def __init__(self):
        self.name, self.episode, self.count = random.SystemRandom().getrandbits(48), -1, 0

    def observe(self):
        stack = frame(self.count - np.minimum(np.arange(3, -1, -1), self.t)).astype(np.uint8)
        return {"observation": np.array([self.name, self.episode, self.t, self.count]), "pixels": stack}

    def misbehave(self, seconds, odds):
        luck = random.random() * odds
        if luck < 1:
            raise RuntimeError("a planned error")
        time.sleep(3600 if luck < 2 else 0.3 if luck < 12 else random.uniform(0, 2 * seconds))

    def reset(self, *, seed=None, options=None):
        self.misbehave(0.05, odds=800)
        self.episode, self.t = self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        self.misbehave(0.005, odds=30_000)
        self.t, self.count = self.t + 1, self.count + 1
        over, odd = self.t == episode_length(self.name, self.episode), self.episode % 2 == 1
        return self.observe(), float(self.t + action), over and not odd, over and odd, {}


class Policy(torch.nn.Module):
    """Every weight equals the policy's version, and it reports their least and their greatest."""

    def __init__(self):
        super().__init__()
        self.register_buffer("weights", torch.zeros(20_000))

    def forward(self, observation):
        return right_action(observation), torch.stack(self.weights.aminmax()).expand(*observation.shape[:-1], 2)


def check_steps(steps):
    now, action = steps["observation"].numpy(), steps["action"].numpy()
    env, episode, t, count = now.T
    assert (action == right_action(now)).all() and (steps["next", "reward"].numpy()[:, 0] == t + 1 + action).all()
    assert (steps["next", "observation"].numpy() == now + np.array([0, 0, 1, 1])).all()
    for part, ahead in ((steps, 0), (steps["next"], 1)):
        stack = frame((count + ahead)[:, None] - np.minimum(np.arange(3, -1, -1), (t + ahead)[:, None]))
        assert (part["pixels"].numpy() == stack).all(), "a frame stack is wrong"
    over, odd = t + 1 == episode_length(env, episode), episode % 2 == 1
    assert (steps["next", "terminated"].numpy()[:, 0] == over & ~odd).all()
    assert ((steps["next", "truncated"][:, 0] & ~steps.get(CUT, torch.tensor(False))).numpy() == over & odd).all()
    assert (steps["weights"] == steps["policy_version"].reshape(-1, 1)).all(), "half an update, or a wrong version"


def check_windows(sample):
    real, now = sample["validity_mask"], sample["observation"]
    check_steps(sample[real])
    expected = now[:, BURN_IN, None] + (torch.arange(real.shape[1]) - BURN_IN)[:, None] * torch.tensor([0, 0, 1, 1])
    assert real[:, BURN_IN].all() and (now == expected)[real].all(), "a window is spliced"
    assert (real[:, 1:] != real[:, :-1]).sum(1).max() <= 2, "a window has a hole"


def learn(replay, windows):
    torch.set_num_threads(1)
    while True:
        sample = replay.sample(wait=True)
        check_windows(sample)
        replay.update_priority(sample["index"], torch.rand(len(sample)))
        windows.value += len(sample)
        time.sleep(random.uniform(0, 0.02))


class Audit:
    """Reads every step soon after it is written. Each env's steps must be there once, in order, from its first."""

    def __init__(self):
        self.steps, self.counts, self.episodes = 0, Counter(), {}

    def __call__(self, replay):
        fresh, held = replay.write_count - self.steps, replay[:]
        assert fresh <= len(held), "steps were evicted before their time"
        check_steps(held)
        new = held[len(held) - fresh :]
        for (env, episode, t, count), id in zip(new["observation"].tolist(), new[IDS].tolist()):
            assert count == self.counts[env], f"after step {self.counts[env] - 1} of an env came step {count}"
            assert (self.episodes.get(env) == (episode, id)) == (t > 0), "a trajectory id changed within an episode"
            self.counts[env], self.episodes[env] = count + 1, (episode, id)
        self.steps += fresh


class Usage:
    """Memory and descriptors of this process and its descendants, and all the shared-memory files they have used."""

    def __init__(self):
        self.history, self.processes, self.files = [], set(), set()

    def measure(self):
        me, figures = psutil.Process(), Counter()
        for process in (me, *me.children(recursive=True)):
            self.processes.add(process)
            with suppress(psutil.NoSuchProcess):
                maps, descriptors = process.memory_maps(), process.num_fds()
                self.files.update(map.path for map in maps if map.path.startswith("/dev/shm/"))
                # Not the files' pages, whose shares change as other programs map the same libraries.
                megabytes = sum(m.pss for m in maps if m.path.startswith(("[", "/memfd:", "/dev/shm/"))) / 1e6
                for whose in ("all processes", "main process") if process == me else ("all processes",):
                    figures.update({f"MB, {whose}": megabytes, f"descriptors, {whose}": descriptors})
        self.history.append(figures)

    def growth(self):
        """Each figure's median in the run's second quarter and in its last."""
        quarter = max(len(self.history) // 4, 1)
        parts = self.history[-3 * quarter :][:quarter], self.history[-quarter:]
        return {name: [statistics.median(one[name] for one in part) for part in parts] for name in self.history[0]}

    def left_behind(self, directory):
        """Python's own fork server and resource tracker stay until the program ends."""
        helpers = [child for child in psutil.Process().children() if "import main" in " ".join(child.cmdline())]
        alive = psutil.wait_procs(self.processes - {psutil.Process(), *helpers}, timeout=5)[1]
        opened = [os.path.realpath(fd) for fd in Path("/proc/self/fd").iterdir()]
        files = [*filter(os.path.exists, self.files), *(str(path) for path in Path(directory).rglob("*"))]
        return [*alive, *files, *(path for path in opened if "torchrl_ext" in path or directory in path)]


def soak(seconds, rng, usage):
    windows, audit, figures = SPAWN.RawValue("q"), Audit(), Counter()
    shape = {"burn_in": BURN_IN, "length": 8, "bootstrap": 2, "stride": 4, "frame_stack": {"pixels": 4}}
    replay = SequenceReplayBuffer(SIZE, batch_size=32, alpha=0.7, samples_per_insert=4, min_size=500, **shape)
    policy = TensorDictModule(Policy(), ["observation"], ["action", "weights"])
    common = {"on_failure": "restart", "timeout": TIMEOUT, "track_policy_version": True, "update_at_each_batch": False}

    def new_learner():
        process = SPAWN.Process(target=learn, args=(replay, windows), name="learner", daemon=True)
        process.start()
        return process

    def every(mean_seconds):
        return rng.random() < (now - before) / mean_seconds

    def kill(worker):
        with suppress(psutil.NoSuchProcess):  # it has failed by itself
            worker.kill()
            figures["workers killed"] += 1

    learner, envs = new_learner(), [Unreliable] * 2
    with (
        WaitResetCollector(envs, policy, frames_per_batch=2 * 32, spares=1, replay_buffer=replay, **common) as free,
        MultiSyncCollector(
            envs, policy, frames_per_batch=4 * 16, envs_per_worker=2, preemptive_threshold=0.5, **common
        ) as iterated,
        tqdm(total=round(seconds), unit="s", mininterval=5) as bar,
    ):
        free.start()
        start = before = audited = time.monotonic()
        for batch in iterated:
            replay.extend(batch)
            figures["steps from the iterated collector"] += int(batch[MASK].sum())
            policy.module.weights += 1
            for collector in (free, iterated):
                collector.update_policy_weights_()
            assert learner.is_alive(), "the learner found a bad window"
            now = time.monotonic()
            if now - audited > AUDIT_SECONDS:
                with free.pause():
                    audit(replay)
                usage.measure()
                bar.update(min(round(now - start), bar.total) - bar.n)
                audited = now
                if now - start > seconds:
                    break
            if every(4):
                with suppress(psutil.NoSuchProcess, ValueError):
                    pid = rng.choice([child.pid for child in multiprocessing.active_children() if child is not learner])
                    threading.Timer(rng.uniform(0, 0.3), kill, [psutil.Process(pid)]).start()
            if every(45):
                learner.kill()
                learner.join()
                learner = new_learner()
                figures["learners killed"] += 1
            before = now
    learner.kill()
    learner.join()

    audit(SequenceReplayBuffer.open(replay.path))
    figures["steps from the free-running collector"] = free.stats()["frames"]
    figures["workers restarted, also after errors and hangs"] = free.stats()["restarts"] + iterated.stats()["restarts"]
    # A worker can be killed after its write and before it has told of it.
    untold = audit.steps - figures["steps from the iterated collector"] - free.stats()["frames"]
    assert 0 <= untold <= 32 * figures["workers killed"], f"the replay and the collectors differ by {untold} steps"
    assert windows.value, "the learner drew no window"
    checked = {"steps checked": audit.steps, "windows checked": windows.value}
    return {**figures, "weight updates": free.policy_version, **checked}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0, help="for the kills")
    options = parser.parse_args()
    logging.getLogger("torchrl_ext").setLevel(logging.ERROR)  # Restarts are counted, not shown.
    torch.set_num_threads(1)
    usage = Usage()
    multiprocessing.util.get_temp_dir()  # Python keeps this one until the program ends.
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        figures = soak(60 * options.minutes, random.Random(options.seed), usage)
        gc.collect()
        left = usage.left_behind(tempfile.tempdir)
    for name, figure in figures.items():
        print(f"{name}: {figure:,}")
    for name, (early, late) in usage.growth().items():
        print(f"{name}: {early:,.0f} in the second quarter, {late:,.0f} in the last")
    assert all(late <= 1.05 * early for early, late in usage.growth().values()), "memory or descriptors grew"
    assert not left, f"left behind: {left}"
    print("no bad window, no step lost or repeated, memory and descriptors flat, nothing left behind")


if __name__ == "__main__":
    main()
