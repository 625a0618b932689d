"""Kill a replay's writers and priority updaters with SIGKILL at random moments, on self-checking data.

After each kill, a reader must get sound windows at once, and every extend that had returned must be there.
"""

import argparse
import multiprocessing
import random
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from tests.replay.streams import FRAMES, check, stream, with_log
from torchrl_ext import SequenceReplayBuffer
from torchrl_ext.replay.store import recovery

BURN_IN, PERIOD, STEPS = 4, 37, 2000
FORK = multiprocessing.get_context("fork")


def write(replay, env, log, ready):
    """Extend for ever, and log each extend that has returned as (first id, env, time, count)."""
    torch.set_num_threads(1)
    rng, data, time = random.Random(env), stream(env, 0, STEPS, PERIOD), 0
    with open(log, "ab", buffering=0) as file:
        while True:
            count = min(rng.choice((1, 7, 64, 300)), STEPS - time)
            ids = replay.extend(data[time : time + count])
            file.write(np.array([ids[0], env, time, count]).tobytes())
            time = (time + count) % STEPS
            ready.value = 1


def update(replay, env, log, ready):
    torch.set_num_threads(1)
    while True:
        sample = replay.sample(wait=True)
        check(sample, BURN_IN, thinned=True)
        for _ in range(100):
            replay.update_priority(sample["index"], torch.rand(len(sample)))
            ready.value = 1


def audit(path, log):
    """Check the files through a new handle, and return how many committed steps were compared."""
    replay = SequenceReplayBuffer.open(path)
    extends = np.fromfile(log, np.int64)
    extends = extends[: len(extends) // 4 * 4].reshape(-1, 4)

    def read(steps):
        assert recovery.faults(steps) == []
        tail, head = steps.counters.tail, steps.counters.head
        return tail, head, steps.columns["observation",][np.arange(tail, head) % steps.size]

    tail, head, held = with_log(replay, read)
    assert head >= (extends[:, 0] + extends[:, 3]).max(), "a committed extend is missing"
    assert head - tail >= min(head, replay.storage.max_size - 300), "steps were evicted before their time"
    compared = 0
    for first, env, start, count in extends[extends[:, 0] + extends[:, 3] > tail]:
        offsets = np.arange(max(tail - first, 0), count)
        expected = np.stack(np.broadcast_arrays(env, *divmod(start + offsets, PERIOD)), 1)
        assert (held[first + offsets - tail] == expected).all(), "a committed step has changed"
        compared += len(offsets)
    check(replay.sample(), BURN_IN, thinned=True)
    return compared


def soak(kills, directory, seed=0):
    """Run two writers and an updater, replace one after each kill, and return the figures."""
    path, log, rng = Path(directory, "replay"), Path(directory, "log"), random.Random(seed)
    replay = SequenceReplayBuffer(
        5000,
        path=path,
        batch_size=32,
        burn_in=BURN_IN,
        length=8,
        bootstrap=2,
        stride=4,
        alpha=0.9,
        frame_stack={"pixels": FRAMES},
        state_keys=["state"],
    )
    repairs, repair = FORK.RawValue("q"), recovery.repair

    def counted_repair(log):
        repairs.value += 1
        return repair(log)

    def start(job, env):
        ready = FORK.RawValue("q")
        process = FORK.Process(target=job, args=(replay, env, log, ready))
        process.start()
        processes[process] = job
        while not ready.value:
            assert process.is_alive(), "a process failed"
            time.sleep(0.001)

    processes, compared, slowest = {}, 0, 0.0
    recovery.repair = counted_repair
    try:
        for env, job in enumerate((write, write, update)):
            start(job, env)
        for kill in range(kills):
            time.sleep(rng.uniform(0, 0.03))
            assert all(process.is_alive() for process in processes), "a process failed"
            victim = rng.choice(list(processes))
            victim.kill()
            victim.join()
            began = time.perf_counter()
            sample = replay.sample()
            slowest = max(slowest, time.perf_counter() - began)
            check(sample, BURN_IN, thinned=True)
            compared += audit(path, log)
            start(processes.pop(victim), 3 + kill)
    finally:
        for process in processes:
            process.kill()
            process.join()
        recovery.repair = repair
    return {
        "kills": kills,
        "kills in the middle of a change": repairs.value,
        "steps written": replay.write_count,
        "committed steps compared": compared + audit(path, log),
        "slowest sample after a kill (ms)": round(slowest * 1e3),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name, figure in soak(options.kills, scratch, options.seed).items():
            print(f"{name}: {figure:,}")
    print("no blocked reader, no torn or spliced window, no committed step lost")
