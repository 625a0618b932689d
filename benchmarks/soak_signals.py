"""Send SIGINT, SIGTERM and SIGSTOP at random moments to collectors with random keywords.

The script carries on after each Ctrl-C, and takes a checkpoint in its SIGTERM handler. A signal goes to the script,
its process group, a worker (SIGSTOP only) or every process of the job. Each step says what it must be. A round fails
on a wrong, lost or repeated step, an error, a hang, or a process, thread or descriptor that is left behind.
"""

import argparse
import faulthandler
import gc
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections import Counter
from contextlib import contextmanager, suppress
from functools import partial

import psutil
import torch
from tensordict.nn import TensorDictModule
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from benchmarks.soak import MASK, Policy, Unreliable, check_steps
from torchrl_ext import Collector, MultiSyncCollector, SequenceReplayBuffer, WaitResetCollector

TIMEOUT, ROOM = 2.0, 60_000
# It is outside the job, so that it can stop all of it and continue it. It runs until its input is closed.
SENDER = """
import os, random, select, signal, sys, time
seed, script, *workers = map(int, sys.argv[1].split())
helpers, rng = list(map(int, sys.argv[2].split())), random.Random(seed)
def send(number, pids):
    for pid in pids:
        try:
            os.kill(pid, number)
        except ProcessLookupError:
            pass
long_stop = rng.random() < 0.05
while not select.select([sys.stdin], [], [], rng.expovariate(150))[0]:
    number = rng.choices([signal.SIGINT, signal.SIGTERM, signal.SIGSTOP], [6, 2, 1])[0]
    job = [*helpers, *workers, script]
    pids = rng.choices([[script], [-script], job], [10, 10, 10 if number == signal.SIGSTOP else 0.3])[0]
    if number == signal.SIGSTOP and workers and rng.random() < 0.4:
        pids = [rng.choice(workers)]
    send(number, pids)
    if number == signal.SIGSTOP:
        time.sleep(float(sys.argv[3]) if long_stop and pids is job else rng.uniform(0, 0.03))
        long_stop &= pids is not job
        send(signal.SIGCONT, pids)
"""


class Uneven(Unreliable):
    def misbehave(self, seconds, odds):
        if random.random() < 0.2:
            time.sleep(random.uniform(0, seconds / 4))


class Script:
    """The handlers. A KeyboardInterrupt is raised only inside the package, so that this file's own steps are whole."""

    def __init__(self):
        self.collector, self.handled, self.saving = None, Counter(), False
        signal.signal(signal.SIGINT, self.interrupt)
        signal.signal(signal.SIGTERM, self.checkpoint)

    def interrupt(self, *_):
        modules = {frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None)}
        if any(name.startswith("torchrl_ext.") for name in modules - {"torchrl_ext._signals"}):
            self.handled["interrupts"] += 1
            raise KeyboardInterrupt

    def checkpoint(self, *_):
        if self.collector is not None and not self.saving:
            self.saving = True
            try:
                with suppress(KeyboardInterrupt):
                    assert self.collector.state_dict()["frames"] >= 0
                    self.handled["checkpoints"] += 1
            finally:
                self.saving = False


def stock_buffer():
    return TensorDictReplayBuffer(storage=LazyTensorStorage(ROOM))


def random_collector(rng, policy):
    keywords = {"track_policy_version": True, "envs_per_worker": rng.choice([1, 1, 3])}
    workers, kind = rng.randint(1, 3), rng.choice([Collector, *[MultiSyncCollector, WaitResetCollector] * 2])
    keywords["frames_per_batch"] = workers * keywords["envs_per_worker"] * rng.choice([1, 4, 25])
    keywords["replay_buffer"] = rng.choice(
        [lambda: None] * 2 + [stock_buffer, partial(SequenceReplayBuffer, ROOM, length=2)]
    )()
    if kind is Collector:
        return Collector(Uneven, policy, **keywords), keywords
    keywords["preemptive_threshold"] = rng.choice([1, 0.5])
    keywords |= rng.choice(
        [{"backend": "inline"}, {}, {"timeout": TIMEOUT}, {"timeout": TIMEOUT, "on_failure": "restart"}]
    )
    keywords["overlap"] = "backend" not in keywords and rng.random() < 0.4
    if kind is WaitResetCollector:
        keywords |= {"rejoin": rng.random() < 0.5, "spares": rng.randint(0, 1) * (keywords["envs_per_worker"] == 1)}
    return kind([Uneven] * workers, policy, **keywords), keywords


@contextmanager
def signalled(seed):
    workers = [child.pid for child in multiprocessing.active_children()]
    server = {psutil.Process(pid).ppid() for pid in workers}
    pids = [" ".join(map(str, own)) for own in ((seed, os.getpid(), *workers), server)]
    command = [sys.executable, "-S", "-c", SENDER, *pids, str(1.2 * TIMEOUT)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield


def persistently(call):
    while True:
        with suppress(KeyboardInterrupt):
            return call()


def run_round(seed, script, seconds):
    rng, batches = random.Random(seed), []
    policy = TensorDictModule(Policy(), ["observation"], ["action", "weights"])
    collector, keywords = random_collector(rng, policy)
    replay, in_caller = keywords["replay_buffer"], isinstance(collector, Collector)
    free = replay is not None and collector.backend == "process" and rng.random() < 0.6
    version = frames = 0

    def learn():
        """Each version's weights are its number, even if Ctrl-C leaves it open whether an update went out."""
        policy.module.weights.fill_(version)
        if collector.policy_version < version:
            collector.update_policy_weights_()

    def hold():
        with collector.pause():
            before = replay.write_count
            time.sleep(0.002)
            assert replay.write_count == before, "a write in a pause"

    def take():
        for batch in collector:
            batches.append(batch)
            return

    script.collector = collector
    with signalled(seed):
        if free:
            persistently(collector.start)
        end = time.monotonic() + seconds
        while time.monotonic() < end or frames < 30:
            persistently(hold if free else take)
            time.sleep(0.004 * free)
            version += 1
            persistently(learn)
            before, frames = frames, persistently(collector.stats)["frames"]
            assert frames >= before, "frames went backwards"
        script.collector = None
        while free and persistently(collector.stats)["frames"] < frames + 10:  # no pause was left on
            time.sleep(0.001)
        if not free:
            persistently(take)  # what an interrupted call has left
        persistently(collector.shutdown)
    stats = collector.stats()
    steps = torch.cat([batch[batch[MASK]] for batch in batches]) if replay is None else replay[:]
    assert stats["restarts"] == 0 and len(steps) == stats["frames"], f"{len(steps)} steps of {stats['frames']}"
    check_steps(steps)
    env, *_, count = steps["observation"].T
    for name in env.unique():
        assert torch.equal(count[env == name], torch.arange(int((env == name).sum()))), "a step is lost or repeated"
    return len(steps), "Collector" if in_caller else "free" if free else collector.backend


def resources():
    gc.collect()
    own = psutil.Process()
    return {"descriptors": own.num_fds(), "processes": len(own.children(True)), "threads": threading.active_count()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=500)
    parser.add_argument("--first", type=int, default=0, help="the first round's seed")
    parser.add_argument("--seconds", type=float, default=0.5, help="of signals in a round")
    options = parser.parse_args()
    if os.getpgid(0) != os.getpid():
        os.setpgid(0, 0)  # so that no other program is in the group
    script, kinds, steps = Script(), Counter(), 0
    # The workers' server, and multiprocessing's heap for a stock buffer's counters, last as long as this script.
    with MultiSyncCollector([Uneven], frames_per_batch=1, replay_buffer=stock_buffer()) as collector:
        collector.next()
    before = resources()
    for seed in range(options.first, options.first + options.rounds):
        faulthandler.dump_traceback_later(90, exit=True)
        try:
            count, kind = run_round(seed, script, options.seconds)
            deadline = time.monotonic() + 5
            while (now := resources()) != before:
                assert time.monotonic() < deadline, f"left behind: {now}, from {before}"
        except BaseException:
            print(f"round {seed} failed", file=sys.stderr)
            raise
        kinds[kind] += 1
        steps += count
    print(
        f"{options.rounds} rounds {dict(kinds)}: {steps:,} steps, {dict(script.handled)}; nothing lost or left behind"
    )


if __name__ == "__main__":
    main()
