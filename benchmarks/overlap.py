"""Collection with and without overlap, under a learner that takes as long as a batch does.

In the sleeping rows, 4 workers step an env that sleeps 2 ms, and the learner computes. In the computing row, one worker
steps 8 HalfCheetahs while the learner computes on the other core. The learner changes the weights after each batch.
"""

import time
from contextlib import contextmanager
from functools import partial

import torch

from benchmarks.envs import Sleeper, cheetah
from benchmarks.harness import WARM_STEPS, change_weights, interleave, parse_options, rate, real_frames, report
from benchmarks.policies import categorical, squashed
from torchrl_ext import MultiSyncCollector, WaitResetCollector

_SLEEPERS = [partial(Sleeper, 0.002, number=i) for i in range(4)]
ROWS = {
    "sleeping": (partial(MultiSyncCollector, _SLEEPERS, frames_per_batch=4 * 64), categorical),
    "sleeping-spares": (partial(WaitResetCollector, _SLEEPERS, frames_per_batch=4 * 64, spares=1), categorical),
    "computing": (partial(MultiSyncCollector, [cheetah], frames_per_batch=8 * 512, envs_per_worker=8), squashed),
}


@contextmanager
def training(make_collector, make_policy, learner, overlap):
    """The first contender times a batch, and puts that into `learner` for both."""
    policy, matrix = make_policy(), torch.rand(64, 64)
    with make_collector(policy, overlap=overlap) as collector:

        def work():
            frames, until = real_frames(collector.next()), time.perf_counter() + learner.get("seconds", 0)
            while time.perf_counter() < until:
                matrix @ matrix
            change_weights(policy, collector)
            return frames

        for _ in range(2 * WARM_STEPS // collector.next().shape[-1] + 1):
            change_weights(policy, collector)
            collector.next()
        if not learner:
            learner["seconds"] = collector.requested_frames_per_batch / rate(work, 1)

        def run(seconds):
            work()  # Its batch may have been collected during another contender's turn.
            frames = rate(work, seconds)
            collector.call_env("get_wrapper_attr", "spec")  # Waits for the batch in progress.
            return frames

        yield run


def main():
    options = parse_options(__doc__, ROWS, ["plain", "overlap"], seconds=3, repeats=3)
    torch.set_num_threads(1)
    for row in options.rows:
        learner = {}
        contenders = {name: partial(training, *ROWS[row], learner, name == "overlap") for name in ("plain", "overlap")}
        report(row, interleave(contenders, options), [("overlap", "plain")])


if __name__ == "__main__":
    main()
