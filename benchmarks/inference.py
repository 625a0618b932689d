"""Batched inference beside a copy of the policy in each worker, and beside TorchRL's `AsyncBatchedCollector`.

large: 32 envs that sleep 20 ms a step, under a categorical MLP of 25M parameters, in rows of 64 steps.
    The limit is what two halves of the envs give if they take turns, and only torch's network and the sleep take time.
small: 2 workers of 8 CartPoles, under the 64-64 categorical MLP.
recurrent: 4 workers of one CartPole with dict observations, under an LSTM of 64 and epsilon-greedy exploration.

"stock-threads" steps the envs in threads, which is its default. "stock-processes" gives each env a process and the
policy another, with TorchRL's shared-memory transport; on the large row it needs about 16 GB.
"stock-sync" is TorchRL's `MultiSyncCollector`, with a copy of the policy in each worker.
Each contender runs alone, in a fresh interpreter. Memory is the PSS of all its processes, the caller included.
"""

import json
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import partial

import psutil
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.modules import get_primers_from_module

from benchmarks.envs import Sleeper, cartpole, primed, wrapped
from benchmarks.harness import WARM_STEPS, iterating, parse_options, rate, report
from benchmarks.policies import categorical, categorical_actor, recurrent
from benchmarks.shapes import dict_cartpole

STEP_SECONDS = 0.02
CONTENDERS = ["batched", "copies", "stock-threads", "stock-processes", "stock-sync"]


def large_network(width=2048):
    hidden = [layer for _ in range(6) for layer in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(nn.Linear(4, width), nn.ReLU(), *hidden, nn.Linear(width, 2))


def large():
    return categorical_actor(large_network())


def remembering():
    join = TensorDictModule(lambda *parts: torch.cat(parts, -1), ["cart", "pole"], ["observation"])
    return TensorDictSequential(join, *recurrent())


@dataclass(frozen=True)
class Workload:
    make_env: object
    make_policy: object
    workers: int
    envs: int  # a worker
    steps: int
    warm_steps: int

    def stock_env(self, envs):
        make, primer = partial(wrapped, self.make_env, envs), get_primers_from_module(self.make_policy(), warn=False)
        return make if primer is None else partial(primed, make, primer)

    def contender(self, name, **keywords):
        envs = self.workers * self.envs
        keywords |= {"frames_per_batch": envs * self.steps, "warm_frames": envs * self.warm_steps}
        if not name.startswith("stock"):
            keywords |= {"envs_per_worker": self.envs, "batched_inference": name == "batched"}
            return iterating("ours.MultiSyncCollector", [self.make_env] * self.workers, self.make_policy, **keywords)
        keywords["warm_frames"] = envs * self.steps  # It traces nothing.
        if name == "stock-sync":
            factories = [self.stock_env(self.envs)] * self.workers
            return iterating("stock.MultiSyncCollector", factories, self.make_policy, **keywords)
        factories = [self.stock_env(1)] * envs
        if name == "stock-threads":
            return iterating(
                "stock.AsyncBatchedCollector", factories, self.make_policy, backend="threading", **keywords
            )
        keywords |= {"policy_factory": self.make_policy, "env_backend": "multiprocessing", "transport": "auto"}
        return iterating("stock.AsyncBatchedCollector", factories, lambda: None, **keywords)


ROWS = {
    "large": Workload(partial(Sleeper, STEP_SECONDS), large, workers=32, envs=1, steps=64, warm_steps=192),
    "small": Workload(cartpole, categorical, workers=2, envs=8, steps=128, warm_steps=WARM_STEPS),
    "recurrent": Workload(dict_cartpole, remembering, workers=4, envs=1, steps=64, warm_steps=WARM_STEPS),
}


def megabytes():
    own = psutil.Process()
    return sum(process.memory_full_info().pss for process in (own, *own.children(recursive=True))) / 1e6


def measure(row, name, seconds, repeats):
    with ROWS[row].contender(name) as run:
        rates = [run(float(seconds)) for _ in range(int(repeats))]
        print(json.dumps([statistics.median(rates), megabytes()]), file=sys.stderr, flush=True)


def in_fresh_interpreter(*args):
    program = f"from benchmarks.inference import measure; measure(*{args!r})"
    result = subprocess.run([sys.executable, "-c", program], stderr=subprocess.PIPE, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return json.loads(next(line for line in reversed(result.stderr.splitlines()) if line.startswith("[")))


@torch.no_grad()
def limit(workload):
    network, half = large_network(), workload.workers // 2

    def seconds(work):
        return 1 / rate(lambda: (work(), 1)[1], 1)

    one, call = (seconds(partial(network, torch.zeros(rows, 4))) for rows in (1, half))
    step = seconds(partial(time.sleep, STEP_SECONDS))
    print(f"the network takes {1e3 * one:.1f} ms for one input and {1e3 * call:.1f} ms for {half}")
    return 2 * half / max(2 * call, call + step)


def main():
    options = parse_options(__doc__, ROWS, CONTENDERS, seconds=2, repeats=3, off_by_default=CONTENDERS[-2:])
    for row in options.rows:
        found = {name: in_fresh_interpreter(row, name, options.seconds, options.repeats) for name in options.contenders}
        rates = {name: own for name, (own, _) in found.items()}
        if row == "large":
            rates["limit"] = limit(ROWS[row])
        report(row, rates, [("batched", other) for other in rates if other != "batched"])
        report(row, {name: own for name, (_, own) in found.items()}, unit="MB")


if __name__ == "__main__":
    main()
