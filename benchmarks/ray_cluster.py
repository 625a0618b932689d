"""Collection on a two-node Ray cluster on loopback, with 2 workers and 128 steps a row.

The policies are those of benchmarks.collection: categorical on CartPole, squashed on HalfCheetah and pixels on Pong.

Rows:
  cartpole-1, cartpole-8: ours with backend="ray" beside TorchRL's RayCollector, with 1 or 8 envs a worker
  weights: cartpole-8 with new weights before every batch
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
from torchrl.collectors.distributed import RayCollector

from benchmarks.envs import cartpole, cheetah, pong, wrapped
from benchmarks.harness import STEPS, WARM_STEPS, change_weights, interleave, iterating, parse_options, report
from benchmarks.policies import categorical, pixels, squashed
from torchrl_ext import MultiSyncCollector, SequenceReplayBuffer
from tutorials import loopback

PLACES = [{"num_cpus": 1, "resources": {name: 1}} for name in ("head", "other")]


def collection(options, row, envs, weights=False):
    def contender(name, make, **kwargs):
        kwargs.update(frames_per_batch=2 * envs * STEPS, total_frames=1 << 40, remote_configs=PLACES)
        kwargs.update(warm_frames=2 * envs * WARM_STEPS, between=change_weights if weights else None)
        return partial(iterating, name, [make] * 2, categorical, **kwargs)

    contenders = {
        "ours": contender("ours.MultiSyncCollector", partial(wrapped, cartpole), envs_per_worker=envs, backend="ray"),
        "stock": contender("stock.RayCollector", partial(wrapped, cartpole, envs), sync=True),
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
    "cartpole-8": partial(collection, envs=8),
    "weights": partial(collection, envs=8, weights=True),
    "relay-vectors": partial(relay, make=cheetah, make_policy=squashed),
    "relay-atari": partial(relay, make=pong, make_policy=pixels, frame_stack={"observation": 4}),
}

if __name__ == "__main__":
    with loopback.cluster(cpus=4, log_to_driver=False):
        options = parse_options(__doc__, ROWS, ["ours", "stock"], seconds=0.8, repeats=5)
        for row in options.rows:
            ROWS[row](options, row)
