"""Collection on a two-node Ray cluster on loopback, with 2 workers and 128 steps a row.

The policies are those of benchmarks.collection: categorical on CartPole, squashed on HalfCheetah and pixels on Pong.

Rows:
  cartpole-1, cartpole-8: ours with backend="ray" beside TorchRL's RayCollector, with 1 or 8 envs a worker
  weights: cartpole-8 with new weights before every batch
  one-step: cartpole-8 with rows of one step
  pixels: cartpole-8 with 84×84 colour images, a linear policy and rows of 32 steps, so that the transport shows
  large-weights: cartpole-8 with rows of 8 steps, and 10 million parameters that are sent before every batch
  relay-vectors, relay-atari: free-running into a SequenceReplayBuffer, which every step reaches through the
    parent. Gives the bytes that travel and the parent's processor time for a step, and so the most steps a
    second that one parent can take. Ray's own object transfer between nodes comes on top, in other processes.
"""

import math
import pickle
import time
from functools import partial
from unittest import mock

import ray
from torch import nn
from torchrl.collectors.distributed import RayCollector

from benchmarks.envs import cartpole, cheetah, pong, wrapped
from benchmarks.harness import STEPS, WARM_STEPS, change_weights, interleave, iterating, parse_options, report
from benchmarks.policies import Scale, categorical, categorical_actor, pixels, squashed
from benchmarks.shapes import pixel_cartpole
from torchrl_ext import MultiSyncCollector, SequenceReplayBuffer
from tutorials import loopback

PLACES = [{"num_cpus": 1, "resources": {name: 1}} for name in ("head", "other")]


def linear():
    return categorical_actor(nn.Sequential(Scale(), nn.Flatten(-3), nn.Linear(3 * 84 * 84, 2)))


def collection(options, row, envs=8, make=cartpole, policy=categorical, steps=STEPS, warm_steps=WARM_STEPS, **kwargs):
    kwargs.update(frames_per_batch=2 * envs * steps, total_frames=1 << 40, remote_configs=PLACES)

    def contender(name, make, warm_steps, **own):
        return partial(iterating, name, [make] * 2, policy, warm_frames=2 * envs * warm_steps, **kwargs, **own)

    contenders = {
        "ours": contender(
            "ours.MultiSyncCollector", partial(wrapped, make), warm_steps, envs_per_worker=envs, backend="ray"
        ),
        "stock": contender("stock.RayCollector", partial(wrapped, make, envs), 4 * steps, sync=True),
    }
    with mock.patch("torchrl.collectors.RayCollector", RayCollector, create=True):  # where the harness looks
        report(row, interleave(contenders, options), [("ours", "stock")])


def relay(options, row, make, make_policy, **stacks):
    replay = SequenceReplayBuffer(100_000, burn_in=40, length=80, stride=40, alpha=0.9, **stacks)
    kwargs = {"frames_per_batch": 2 * 8 * STEPS, "envs_per_worker": 8, "remote_configs": [PLACES[1]] * 2}
    travelled, get = 0, ray.get

    def weigh(reference):
        nonlocal travelled
        travelled += len(pickle.dumps(value := get(reference), 5))
        return value

    with MultiSyncCollector([make] * 2, make_policy(), replay_buffer=replay, backend="ray", **kwargs) as c:
        with mock.patch("ray.get", weigh):
            for _ in zip(range(math.ceil(WARM_STEPS / STEPS)), c):  # This is the warm-up too.
                pass
        weighed = replay.write_count
        c.start()
        time.sleep(options.seconds)
        steps, processor, began = replay.write_count, time.process_time(), time.perf_counter()
        time.sleep(options.seconds * options.repeats)
        while replay.write_count - steps < 8 * kwargs["frames_per_batch"]:  # Steps arrive in whole rows.
            time.sleep(0.1)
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
    "cartpole-8": collection,
    "weights": partial(collection, between=change_weights),
    "one-step": partial(collection, steps=1),
    "pixels": partial(collection, make=pixel_cartpole, policy=linear, steps=32),
    "large-weights": partial(
        collection, policy=partial(categorical, 3160), steps=8, warm_steps=32, between=partial(change_weights, values=1)
    ),
    "relay-vectors": partial(relay, make=cheetah, make_policy=squashed),
    "relay-atari": partial(relay, make=pong, make_policy=pixels, frame_stack={"observation": 4}),
}

if __name__ == "__main__":
    with loopback.cluster(cpus=4, log_to_driver=False):
        options = parse_options(__doc__, ROWS, ["ours", "stock"], seconds=0.8, repeats=5)
        for row in options.rows:
            ROWS[row](options, row)
