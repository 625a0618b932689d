"""The collectors' other interfaces and options beside TorchRL's, on CartPole under the categorical policy.

single-…: `Collector`, on one env with rows of 128 steps unless the name says otherwise.
multi-…: `MultiSyncCollector`, on 2 workers of one env each.
wait-reset: `WaitResetCollector`, beside stock's `MultiSyncCollector`.
sender: a `weight_sender()` sends after each row of one step; stock updates in its own process.
call-…: a method of an idle `MultiSyncCollector`, in calls a second.
run-…: a whole run of so many steps on `Collector`, in a new interpreter, from its constructor to its shutdown.
"""

import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from multiprocessing import get_context

from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.data.postprocs import MultiStep

import torchrl_ext
from benchmarks.envs import cartpole, wrapped
from benchmarks.harness import (
    STEPS,
    WARM_STEPS,
    WORKERS,
    build,
    change_weights,
    interleave,
    iterating,
    multi_sync,
    parse_options,
    rate,
    report,
    shut_down,
)
from benchmarks.policies import categorical, untraceable

SOURCES = ("ours", "stock")
MAKE = partial(wrapped, cartpole)


def single(make_policy=categorical, envs=1, steps=STEPS, **kwargs):
    kwargs |= {"frames_per_batch": envs * steps, "warm_frames": envs * WARM_STEPS}
    make = partial(wrapped, cartpole, envs)
    return {source: partial(iterating, f"{source}.Collector", make, make_policy, **kwargs) for source in SOURCES}


def multi(make_policy=categorical, **kwargs):
    return {source: multi_sync(source, MAKE, make_policy, 1, **kwargs) for source in SOURCES}


def stock_buffer():
    return TensorDictReplayBuffer(storage=LazyTensorStorage(100_000))


def into_replay(make_replay, steps):
    """`Collector` writes to a buffer, which for stock is always its own."""

    @contextmanager
    def contender(source, make_replay):
        collector = build(
            f"{source}.Collector", MAKE, categorical(), frames_per_batch=steps, replay_buffer=make_replay()
        )
        batches = iter(collector)

        def work():
            next(batches)
            return steps

        for _ in range(0, WARM_STEPS, steps):
            work()
        yield partial(rate, work)
        shut_down(collector)

    return {"ours": partial(contender, "ours", make_replay), "stock": partial(contender, "stock", stock_buffer)}


def wait_reset():
    stock = multi_sync("stock", MAKE, categorical, 1)
    ours = partial(iterating, "ours.WaitResetCollector", *stock.args[1:], **stock.keywords)
    return {"ours": ours, "stock": stock}


def sender():
    senders = {}

    def send(policy, collector):
        if not senders:
            senders[None] = collector.weight_sender()
        senders[None].send(policy)

    return {**multi(steps=1, between=change_weights), "ours": multi_sync("ours", MAKE, categorical, 1, 1, between=send)}


def calls(call):
    @contextmanager
    def contender(source):
        collector = build(f"{source}.MultiSyncCollector", [MAKE] * WORKERS, categorical(), frames_per_batch=2 * STEPS)
        collector.next()

        def work():
            call(collector)
            return 1

        try:
            yield partial(rate, work)
        finally:
            shut_down(collector)

    return {source: partial(contender, source) for source in SOURCES}


def _run(source, steps):
    env, policy, start = MAKE(), categorical(), time.perf_counter()
    collector = build(f"{source}.Collector", env, policy, frames_per_batch=100, total_frames=steps)
    frames = sum(batch.numel() for batch in collector)
    collector.shutdown()
    return frames / (time.perf_counter() - start)


def whole_run(steps):
    @contextmanager
    def contender(source):
        def run(seconds):
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                return pool.submit(_run, source, steps).result()

        yield run

    return {source: partial(contender, source) for source in SOURCES}


ROWS = {
    "single": single,
    "single-steps-1": partial(single, steps=1),
    "single-steps-1-untraceable": partial(single, untraceable, steps=1),
    "single-steps-1-no-policy": partial(single, lambda: None, steps=1),
    "single-steps-1-weights": partial(single, steps=1, between=change_weights),
    "single-steps-1-stock-buffer": partial(into_replay, stock_buffer, steps=1),
    "single-steps-1-transitions": partial(into_replay, partial(torchrl_ext.TransitionReplayBuffer, 100_000), steps=1),
    "single-steps-16384": partial(single, steps=16_384),
    "single-envs-64": partial(single, envs=64),
    "single-envs-64-steps-1": partial(single, envs=64, steps=1),
    "single-split-trajs": partial(single, split_trajs=True),
    "single-whole-episodes": partial(single, trajs_per_batch=8, traj_format="padded"),
    "single-multi-step": partial(single, postproc=MultiStep(0.99, 3)),
    "single-reset-each-4-steps": partial(single, steps=4, reset_at_each_iter=True),
    "multi-steps-1-untraceable": partial(multi, untraceable, steps=1),
    "multi-steps-1-weights": partial(multi, steps=1, between=change_weights),
    "multi-cat": partial(multi, cat_results=0),
    "multi-preempted": partial(multi, preemptive_threshold=0.5),
    "multi-hook": partial(multi, post_collect_hook=len),
    "wait-reset": wait_reset,
    "sender": sender,
    "call-update-weights": partial(calls, lambda collector: collector.update_policy_weights_()),
    "call-state-dict": partial(calls, lambda collector: collector.state_dict()),
    "call-set-seed": partial(calls, lambda collector: collector.set_seed(0)),
    "call-stats": partial(calls, lambda collector: collector.stats()),
    "call-attribute": partial(calls, lambda collector: collector.getattr_env("batch_size")),
    "run-100": partial(whole_run, 100),
    "run-1200": partial(whole_run, 1200),
    "run-12000": partial(whole_run, 12_000),
}


def main():
    options = parse_options(__doc__, ROWS, SOURCES, seconds=0.3, repeats=3)
    for row in options.rows:
        unit = "calls/s" if row.startswith("call") else "frames/s"
        report(row, interleave(ROWS[row](), options), [SOURCES], unit)


if __name__ == "__main__":
    main()
