"""Seconds from a collector's constructor to its first batch, and the memory of every process that it started.

`benchmarks.collection` runs this in a fresh interpreter, so that no earlier forkserver is reused.
"""

import json
import sys
import time
from functools import partial

import psutil

from benchmarks.harness import build, shut_down
from benchmarks.workloads import Actor, as_policy, cartpole, mlp, wrapped

WORKERS = 8


def main():
    policy = as_policy(Actor(mlp(4, 2)))
    envs = [partial(wrapped, cartpole)] * WORKERS
    start = time.perf_counter()
    collector = build(f"{sys.argv[1]}.MultiSyncCollector", envs, policy, frames_per_batch=WORKERS * 128)
    batches = iter(collector)
    next(batches)
    seconds = time.perf_counter() - start
    pss = sum(child.memory_full_info().pss for child in psutil.Process().children(recursive=True))
    shut_down(collector)
    print(json.dumps({"seconds": seconds, "megabytes": pss / 1e6}), flush=True)


if __name__ == "__main__":
    main()
