"""Collection under policies as users write them, TorchRL's PPO recipes, and the cost of starting.

Rows:
  POLICY-8, POLICY-1: frames a second from 2 workers of 8 envs or 1, with 128 steps a row
    categorical: CartPole; a ProbabilisticActor on a 64-64 MLP, with its log-probability
    recurrent: CartPole; an MLP, an LSTMModule of 64, an MLP, QValueModule and EGreedyModule
    squashed: HalfCheetah; a ProbabilisticActor with TanhNormal and a learnt scale
    pixels: Pong; categorical on the three-layer DQN network
    untraceable: CartPole; categorical, with noise from numpy
  mujoco, atari: processor time a frame for a PPO recipe's env instance and actor in Collector, with new weights
    after each batch. Atari has one env and batches of 1,024, where the recipe's defaults are 8 and 4,096.
  startup: time and memory (the children's PSS, plus what the parent grows by) for 8 workers
Contenders:
  stock, ours: one script but for the import, on a GymWrapper over one env or a SyncVectorEnv
  ours-torch: ours with engine="torch"; runs only if named
  gymnasium: the best of its vector envs, with all 16 or 2 envs and the same network in plain torch, storing nothing
  envpool: the same, in the best of its modes. Its envs are the same tasks with the same settings, but rewritten
    in C++ over its own builds of MuJoCo and ALE; all other contenders step gymnasium's.
  traced: two independent processes that step raw envs, act through ONNX Runtime and store into numpy
  envs: the same processes with random actions, storing nothing
"""

import json
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec

import torch
from torchrl.modules import get_primers_from_module

from benchmarks import peers, plain_torch, policies, recipes
from benchmarks.envs import ENVPOOL_TASKS, cartpole, cheetah, pong, primed, wrapped
from benchmarks.harness import (
    WARM_STEPS,
    WORKERS,
    change_weights,
    interleave,
    iterating,
    multi_sync,
    parse_options,
    print_table,
    report,
)

# Each contender's column.
CONTENDERS = {
    "stock": "stock",
    "ours": "ours",
    "ours-torch": 'ours, `engine="torch"`',
    "gymnasium": "gymnasium",
    "envpool": "EnvPool",
    "traced": "traced loop",
    "envs": "envs alone",
}
COLLECTORS = {"stock": ("stock", {}), "ours": ("ours", {}), "ours-torch": ("ours", {"engine": "torch"})}

# The env's name and factory, the policy, and its form for the peers.
WORKLOADS = {
    "categorical": ("CartPole", cartpole, policies.categorical, plain_torch.Categorical),
    "recurrent": ("CartPole", cartpole, policies.recurrent, plain_torch.Recurrent),
    "squashed": ("HalfCheetah", cheetah, policies.squashed, plain_torch.Squashed),
    "pixels": ("Pong", pong, policies.pixels, plain_torch.Categorical),
    "untraceable": ("CartPole", cartpole, policies.untraceable, None),
}
COLLECTION = {f"{policy}-{envs}": (policy, envs) for policy in WORKLOADS for envs in (8, 1)}

# The name, the env, the actor and the frames in a batch.
RECIPES = {
    "mujoco": ("MuJoCo", recipes.mujoco_env, recipes.mujoco_actor, 2048),
    "atari": ("Atari", recipes.atari_env, recipes.atari_actor, 1024),
}


def peers_of(make, envs, network):
    vector = partial(peers.gymnasium, make, WORKERS * envs, network)
    pool = partial(peers.envpool, ENVPOOL_TASKS[make], WORKERS * envs, network)
    return {
        "envs": partial(peers.envs_alone, make, envs),
        "traced": partial(peers.traced, make, envs, network),
        "gymnasium:async": partial(vector, asynchronous=True),
        "gymnasium:sync": partial(vector, asynchronous=False),
        "envpool:sync-1-thread": partial(pool, threads=1, asynchronous=False),
        "envpool:sync": partial(pool, threads=WORKERS, asynchronous=False),
        "envpool:async-1-thread": partial(pool, threads=1, asynchronous=True),
        "envpool:async": partial(pool, threads=WORKERS, asynchronous=True),
    }


def measure(row, contenders, options):
    """Each contender's rate. One that has several forms gets the best of them."""
    rates, best = interleave(contenders, options), {}
    report(row, rates)
    for form, rate in rates.items():
        name = form.split(":")[0]
        best[name] = max(rate, best.get(name, 0))
    return best


def collection(row, options):
    policy_name, envs = COLLECTION[row]
    env_name, make, make_policy, make_network = WORKLOADS[policy_name]
    torch.manual_seed(0)
    policy = make_policy()
    contenders = peers_of(make, envs, make_network(policy)) if make_network else {}
    make = partial(wrapped, make, envs)
    if recurrent := policy_name == "recurrent":
        make = partial(primed, make, get_primers_from_module(policy))
    for name, (source, keywords) in COLLECTORS.items():
        contenders[name] = multi_sync(source, make, make_policy, envs, transforms=recurrent, **keywords)
    rates = measure(row, contenders, options)
    cells = {CONTENDERS[name]: rate for name, rate in rates.items()}
    if "ours" in rates:
        best_peer = max(rates.get("gymnasium", 0), rates.get("envpool", 0))
        others = {"stock": rates.get("stock"), "best peer": best_peer, "traced loop": rates.get("traced")}
        cells |= {f"ours / {name}": rates["ours"] / rate for name, rate in others.items() if rate}
    return {"env, policy": f"{env_name}, {policy_name}", "envs a worker": str(envs), **cells}


@contextmanager
def training(source, make_env, make_actor, **keywords):
    """The contender that collects as a recipe does. Its rate is for a second of this process's processor time."""
    env = make_env()
    keywords |= {"device": "cpu", "warm_frames": WARM_STEPS, "between": change_weights, "clock": time.process_time}
    with iterating(f"{source}.Collector", env, partial(make_actor, env), **keywords) as run:
        yield run


def recipe(row, options):
    title, make_env, make_actor, frames = RECIPES[row]
    contenders = {
        name: partial(training, source, make_env, make_actor, frames_per_batch=frames, **keywords)
        for name, (source, keywords) in COLLECTORS.items()
    }
    rates = measure(row, contenders, options)
    return {"recipe": title, **with_ratio({CONTENDERS[name]: 1e6 / rate for name, rate in rates.items()})}


def startup(options):
    runs = {name: [] for name in ("stock", "ours") if name in options.contenders}
    for _ in range(min(options.repeats, 2)):
        for name, results in runs.items():
            output = subprocess.check_output([sys.executable, "-m", "benchmarks.startup", name], text=True)
            results.append(json.loads(output.splitlines()[-1]))
    medians = {}
    for name, results in runs.items():
        for cost in results[0]:
            medians.setdefault(cost, {})[name] = statistics.median(result[cost] for result in results)
    return [{"cost": cost, **with_ratio(costs)} for cost, costs in medians.items()]


def with_ratio(costs):
    if "stock" in costs and "ours" in costs:
        return {**costs, "stock / ours": costs["stock"] / costs["ours"]}
    return costs


def main():
    rows = [*COLLECTION, *RECIPES, "startup"]
    options = parse_options(__doc__, rows, CONTENDERS, seconds=0.6, repeats=5, off_by_default=["ours-torch"])
    if "envpool" in options.contenders and not find_spec("envpool"):
        print("EnvPool is not installed, and is skipped.\n")
        options.contenders.remove("envpool")
    rates = [collection(row, options) for row in options.rows if row in COLLECTION]
    times = [recipe(row, options) for row in options.rows if row in RECIPES]
    costs = startup(options) if "startup" in options.rows else []
    ratios = "ours / stock", "ours / best peer", "ours / traced loop", "stock / ours"
    columns = "env, policy", "envs a worker", "recipe", "cost", *CONTENDERS.values(), *ratios
    print_table("Collection, frames a second", columns, rates)
    print_table("TorchRL's PPO recipes, processor µs a frame", columns, times)
    print_table("Starting 8 workers", columns, costs)


if __name__ == "__main__":
    main()
