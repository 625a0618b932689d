"""What it costs to start 8 workers of one CartPole each, under the categorical policy.

`benchmarks.collection` runs this in a fresh interpreter, so that no earlier forkserver is reused.
"""

import json
import sys
import time
from functools import partial

import psutil

from benchmarks.envs import cartpole, wrapped
from benchmarks.harness import build, shut_down
from benchmarks.policies import categorical

WORKERS, STEPS, CALLS = 8, 125, 3000


def main():
    policy, envs, parent = categorical(), [partial(wrapped, cartpole)] * WORKERS, psutil.Process()

    def cost(until):
        seconds = time.perf_counter() - start
        children = sum(child.memory_full_info().pss for child in parent.children(recursive=True))
        megabytes = (children + parent.memory_info().rss - resident) / 1e6
        return {f"seconds to {until}": seconds, f"MB after {until}": megabytes}

    resident, start = parent.memory_info().rss, time.perf_counter()
    collector = build(f"{sys.argv[1]}.MultiSyncCollector", envs, policy, frames_per_batch=WORKERS * STEPS)
    try:
        batches = iter(collector)
        next(batches)
        costs = cost("the first batch")
        for _ in range(CALLS // STEPS - 1):
            next(batches)
        costs |= cost(f"{CALLS:,} policy calls a worker")
    finally:
        shut_down(collector)
    print(json.dumps(costs), flush=True)


if __name__ == "__main__":
    main()
