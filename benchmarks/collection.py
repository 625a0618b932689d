"""Collection speed, with 2 workers and 128 steps a row, and the cost of starting 8 workers.

ours, stock: MultiSyncCollector; stock in its best layout
gym-sync, gym-async: gymnasium's vector envs with the same network, storing nothing
bare: two independent processes stepping the envs, which is the practical limit
"""

import json
import statistics
import subprocess
import sys
from functools import partial

from torchrl.envs import GymEnv, SerialEnv

from benchmarks import bare
from benchmarks.harness import interleave, iterating, parse_options, report
from benchmarks.workloads import (
    Actor,
    Drift,
    as_policy,
    cartpole,
    cheetah,
    cnn,
    mlp,
    pong,
    transformed,
    wrapped,
)

WORKERS, STEPS = 2, 128
CONTENDERS = ["ours", "stock", "gym-sync", "gym-async", "bare"]


def collector(source, make, actor, envs, **kwargs):
    args = f"{source}.MultiSyncCollector", [make] * WORKERS, as_policy(actor)
    return partial(iterating, *args, frames_per_batch=WORKERS * envs * STEPS, **kwargs)


def plain(make, make_actor, envs):
    actor = make_actor()
    return {
        "bare": partial(bare.independent, partial(bare.raw_loop, make, envs, actor, STEPS), WORKERS),
        "gym-async": partial(bare.vector, make, WORKERS * envs, actor, asynchronous=True),
        "gym-sync": partial(bare.vector, make, WORKERS * envs, actor, asynchronous=False),
        "stock": collector("stock", partial(wrapped, make, envs), actor, envs),
        "ours": collector("ours", partial(wrapped, make), actor, envs, envs_per_worker=envs),
    }


def under_transforms(envs):
    actor = Actor(mlp(4, 2))
    one = partial(GymEnv, "CartPole-v1", categorical_action_encoding=True)
    make = partial(transformed, one if envs == 1 else partial(SerialEnv, envs, one))
    loop = partial(bare.transforms_loop, cartpole, envs, actor, STEPS, make)
    return {
        "bare": partial(bare.independent, loop, WORKERS),
        "stock": collector("stock", partial(transformed, partial(wrapped, cartpole, envs)), actor, envs),
        "ours": collector("ours", make, actor, envs),
    }


def other_env(envs):
    actor, make = Actor(mlp(4, 4), discrete=False), partial(Drift, envs)
    return {
        "bare": partial(bare.independent, partial(bare.torchrl_loop, make, as_policy(actor), STEPS), WORKERS),
        "stock": collector("stock", make, actor, envs),
        "ours": collector("ours", make, actor, envs),
    }


on_cartpole = partial(plain, cartpole, lambda: Actor(mlp(4, 2)))
on_cheetah = partial(plain, cheetah, lambda: Actor(mlp(17, 6), discrete=False))
on_pong = partial(plain, pong, lambda: Actor(cnn(4, 6)))

# Each row's contenders, its envs a worker, and the least ratio of ours to the others.
ROWS = {
    "cartpole-1": (on_cartpole, 1, {"stock": 5}),
    "cartpole-8": (on_cartpole, 8, {"stock": 7}),
    "cheetah-1": (on_cheetah, 1, {"stock": 3}),
    "cheetah-8": (on_cheetah, 8, {"stock": 2.7}),
    "pong-1": (on_pong, 1, {"bare": 0.85}),
    "pong-8": (on_pong, 8, {"bare": 0.9}),
    "transforms-1": (under_transforms, 1, {"stock": 2.5}),
    "transforms-8": (under_transforms, 8, {"stock": 3.5}),
    "envbase-1": (other_env, 1, {"stock": 1, "bare": 0.9}),
    "envbase-8": (other_env, 8, {"stock": 1, "bare": 0.9}),
}


def startup(options):
    runs = {name: [] for name in ("ours", "stock") if name in options.contenders}
    for _ in range(min(options.repeats, 2)):
        for name, results in runs.items():
            output = subprocess.check_output([sys.executable, "-m", "benchmarks.startup", name], text=True)
            results.append(json.loads(output.splitlines()[-1]))
    for unit in ("seconds", "megabytes"):
        medians = {name: statistics.median(run[unit] for run in results) for name, results in runs.items()}
        report("startup", medians, [("stock", "ours", 3)], unit)


def main():
    options = parse_options(__doc__, ["startup", *ROWS], CONTENDERS, seconds=0.6, repeats=5)
    for row in options.rows:
        if row == "startup":
            startup(options)
            continue
        contenders, envs, least = ROWS[row]
        rates = interleave(contenders(envs), options)
        rates = {name: rates[name] for name in CONTENDERS if name in rates}
        report(row, rates, [("ours", name, least.get(name)) for name in CONTENDERS[1:]])


if __name__ == "__main__":
    main()
