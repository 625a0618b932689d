"""
Actors on a Ray cluster, each with its own task
===============================================

This is the R2D2 tutorial with its actors moved to a cluster, which takes one keyword. The learner and the replay
stay on this machine, and the actors need no shared memory or files. Each actor also gets a task of its own.

    python tutorials/05_ray.py                   # starts two nodes on this machine, on loopback
    python tutorials/05_ray.py --address auto    # on a node of your cluster; every node needs torchrl_ext
"""

import argparse
import statistics
import time
from importlib import import_module

import loopback
import ray
import torch
from tensordict.nn import TensorDictSequential
from torchrl.modules import EGreedyModule
from tqdm import tqdm

from torchrl_ext import MultiSyncCollector

r2d2 = import_module("04_r2d2")

# %%
# Tasks
# -----
# One actor balances a short pole and the other a long one. The policy is not told which it has: like the
# velocities, it has to work that out from what it remembers. `update_envs` takes one function per worker and
# applies it to each of that worker's envs, wherever they run. A curriculum would call it again from time to time.

POLES = {"short pole": 0.35, "long pole": 0.8}


def with_pole(length):
    def update(env):
        cartpole = env.unwrapped
        cartpole.length, cartpole.polemass_length = length, cartpole.masspole * length

    return update


# %%
# The actors
# ----------
# `backend="ray"` uses the cluster that this program is connected to, and spreads the actors over its nodes.
# `remote_configs` has Ray's options for them, as one dict or one per worker. Their steps reach the replay through
# this process, a row at a time, so a slow learner holds the actors up and nothing piles up in memory. With
# `on_failure="restart"`, a lost actor or node is replaced; the new actor gets the current weights and its task.


def make_collector(settings, policy, replay):
    collector = MultiSyncCollector(
        [r2d2.env_factory(atari=None)] * len(POLES),
        policy,
        frames_per_batch=len(POLES) * 8 * 2 * settings.length,
        envs_per_worker=8,
        replay_buffer=replay,
        backend="ray",
        remote_configs={"num_cpus": 1},
        on_failure="restart",
    )
    collector.set_seed(settings.seed + replay.write_count)
    collector.update_envs([with_pole(length) for length in POLES.values()])
    print("Pole lengths:", [own[0] for own in collector.get_distant_attr("env.unwrapped.length")])
    return collector


# %%
# Training
# --------
# The learner is unchanged: it opens the replay and leaves checkpoints. Their weights are put into Ray's object
# store once for all actors. One recurrent policy learns both tasks, and the run ends when each is at the target.


def train(settings):
    """Returns (seconds, steps, mean return) points for each task."""
    settings.run.mkdir(parents=True, exist_ok=True)
    (settings.run / "rendezvous").unlink(missing_ok=True)
    replay, checkpoint = r2d2.make_replay(settings), settings.run / "learner.pt"
    stop = torch.multiprocessing.get_context("spawn").Event()
    learners = torch.multiprocessing.spawn(r2d2.learn, (settings, stop), settings.learners, join=False, daemon=True)
    network = r2d2.make_network(settings)
    explore = EGreedyModule(network[-1].spec, eps_init=1.0, eps_end=0.02)
    kept = ["action", *[("next", key) for key in r2d2.STATE if not settings.memoryless]]
    policy = TensorDictSequential(network, explore, selected_out_keys=kept)

    curves, means = {name: [] for name in POLES}, dict.fromkeys(POLES, 0)
    with make_collector(settings, policy, replay) as collector, tqdm(initial=replay.write_count, unit=" steps") as bar:
        start = time.monotonic()
        collector.start()
        while not learners.join(timeout=0.1):  # This raises if a learner has failed.
            if checkpoint.exists():
                network.load_state_dict(torch.load(checkpoint, map_location="cpu")["network"])
            explore.eps.fill_(max(0.02, 1 - replay.write_count / settings.explore_steps))
            collector.update_policy_weights_()

            stats, seconds = collector.stats(), time.monotonic() - start
            for worker, name in enumerate(POLES):
                if returns := stats[f"worker_{worker}/episode_returns"][-100:]:
                    means[name] = statistics.fmean(returns)
                    curves[name].append((seconds, replay.write_count, means[name]))
            bar.set_postfix(means, refresh=False)
            bar.update(replay.write_count - bar.n)
            solved = stats["episodes"] >= 100 and min(means.values()) >= settings.target_return
            if checkpoint.exists() and (solved or seconds > settings.seconds):
                break
    stop.set()
    while not learners.join():
        pass
    return curves


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="R2D2 with actors on a Ray cluster.")
    parser.add_argument("--address", help="of a running Ray cluster; without it, one is started on loopback")
    settings, args = r2d2.parse_settings(parser)
    if settings.atari:
        parser.error("the tasks of this tutorial are CartPole's, so it cannot take --atari")
    with ray.init(args.address) if args.address else loopback.cluster():
        curves = train(settings)
    r2d2.plot(curves, args.out / "ray.png")
    for name, curve in curves.items():
        if curve:
            print("{}: after {:.0f} s and {:,} steps in all, the mean return is {:.0f}.".format(name, *curve[-1]))
    print(f"Plot: {args.out / 'ray.png'}")
