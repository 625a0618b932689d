"""Collection on a two-node Ray cluster on loopback, with 2 workers and 128 steps a row.

Rows:
  cartpole-1, cartpole-8: ours with backend="ray" beside TorchRL's RayCollector, with 1 or 8 envs a worker
  weights: cartpole-8 with new weights before every batch
  relay-vectors, relay-atari: free-running into a SequenceReplayBuffer, which every step reaches through the
    parent. Gives the bytes that travel and the parent's processor time for a step, and so the most steps a
    second that one parent can take. Ray's own object transfer between nodes comes on top, in other processes.
"""

import pickle
import time
from functools import partial
from unittest import mock

import ray
import torch
from torchrl.collectors.distributed import RayCollector

from benchmarks.harness import interleave, iterating, parse_options, report
from benchmarks.workloads import Actor, as_policy, cartpole, cheetah, cnn, mlp, pong, wrapped
from torchrl_ext import MultiSyncCollector, SequenceReplayBuffer
from tutorials import loopback

STEPS = 128
PLACES = [{"num_cpus": 1, "resources": {name: 1}} for name in ("head", "other")]


def change_weights(policy, collector):
    with torch.no_grad():
        next(policy.parameters()).neg_()
    collector.update_policy_weights_()


def collection(options, row, envs, weights=False):
    def contender(name, make, **kwargs):
        policy = as_policy(Actor(mlp(4, 2)))
        between = partial(change_weights, policy) if weights else None
        kwargs.update(frames_per_batch=2 * envs * STEPS, total_frames=1 << 40, remote_configs=PLACES, between=between)
        return partial(iterating, name, [make] * 2, policy, **kwargs)

    contenders = {
        "ours": contender("ours.MultiSyncCollector", partial(wrapped, cartpole), envs_per_worker=envs, backend="ray"),
        "stock": contender("stock.RayCollector", partial(wrapped, cartpole, envs), sync=True),
    }
    with mock.patch("torchrl.collectors.RayCollector", RayCollector, create=True):  # where the harness looks
        report(row, interleave(contenders, options), [("ours", "stock", 3 if row == "cartpole-8" else None)])


def relay(options, row, make, make_actor, **stacks):
    replay = SequenceReplayBuffer(100_000, burn_in=40, length=80, stride=40, alpha=0.9, **stacks)
    kwargs = {"frames_per_batch": 2 * 8 * STEPS, "envs_per_worker": 8, "remote_configs": [PLACES[1]] * 2}
    travelled, get = 0, ray.get

    def weigh(reference):
        nonlocal travelled
        travelled += len(pickle.dumps(value := get(reference), 5))
        return value

    with MultiSyncCollector([make] * 2, as_policy(make_actor()), replay_buffer=replay, backend="ray", **kwargs) as c:
        with mock.patch("ray.get", weigh):
            for _ in zip(range(4), c):
                pass
        weighed = replay.write_count
        c.start()
        time.sleep(options.seconds)
        steps, processor, began = replay.write_count, time.process_time(), time.perf_counter()
        time.sleep(options.seconds * options.repeats)
        with c.pause():
            steps, processor = replay.write_count - steps, time.process_time() - processor
            seconds = time.perf_counter() - began
    figures = {
        "bytes a step": travelled / weighed,
        "parent's µs a step": 1e6 * processor / steps,
        "most steps a second for one parent": steps / processor,
        "steps a second from each of these actors": steps / seconds / 2,
    }
    report(row, figures, unit="8 envs a worker")


ROWS = {
    "cartpole-1": partial(collection, envs=1),
    "cartpole-8": partial(collection, envs=8),
    "weights": partial(collection, envs=8, weights=True),
    "relay-vectors": partial(relay, make=cheetah, make_actor=lambda: Actor(mlp(17, 6), discrete=False)),
    "relay-atari": partial(relay, make=pong, make_actor=lambda: Actor(cnn(4, 6)), frame_stack={"observation": 4}),
}

if __name__ == "__main__":
    with loopback.cluster(cpus=4, log_to_driver=False):
        options = parse_options(__doc__, ROWS, ["ours", "stock"], seconds=0.8, repeats=5)
        for row in options.rows:
            ROWS[row](options, row)
