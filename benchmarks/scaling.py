"""Free-running collection into replay, and scaling with the number of workers, under the categorical policy.

free-1, free-8: 2 workers of 1 or 8 CartPoles write chunks of 128 steps into a shared buffer, unprompted.
    Stock is MultiAsyncCollector with a TensorDictReplayBuffer in shared memory.
workers: 1 to 32 workers, on an env that sleeps 10 ms a step; ours only.
"""

import time
from contextlib import ExitStack, contextmanager
from functools import partial

from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

import torchrl_ext
from benchmarks.envs import Sleeper, cartpole, wrapped
from benchmarks.harness import (
    STEPS,
    WARM_STEPS,
    WORKERS,
    build,
    interleave,
    iterating,
    parse_options,
    report,
    shut_down,
)
from benchmarks.policies import categorical

SIZE = 200_000


@contextmanager
def free_running(name, make_replay, *args, warm_frames, steps_per_count=1, **kwargs):
    """The contender that counts the steps written while a collector runs, and pauses it in between."""
    replay = make_replay()
    collector = build(name, *args, replay_buffer=replay, **kwargs)

    def next_write():
        count = replay.write_count
        while replay.write_count == count:
            time.sleep(0.002)
        return replay.write_count, time.perf_counter()

    def run(seconds):
        paused.close()
        first, start = next_write()
        time.sleep(seconds)
        last, stop = next_write()
        paused.enter_context(collector.pause())
        return (last - first) * steps_per_count / (stop - start)

    try:
        with ExitStack() as paused:
            collector.start()
            while replay.write_count * steps_per_count < warm_frames:
                next_write()
            run(0.3)
            yield run
    finally:
        shut_down(collector)


def free(row, options):
    envs = int(row.removeprefix("free-"))
    warm_frames = WORKERS * envs * WARM_STEPS
    contenders = {
        "ours": partial(
            free_running,
            "ours.MultiSyncCollector",
            lambda: torchrl_ext.SequenceReplayBuffer(SIZE, length=32),
            [partial(wrapped, cartpole)] * WORKERS,
            categorical(),
            warm_frames=warm_frames,
            frames_per_batch=WORKERS * envs * STEPS,
            envs_per_worker=envs,
        ),
        "stock": partial(
            free_running,
            "stock.MultiAsyncCollector",
            lambda: TensorDictReplayBuffer(storage=LazyTensorStorage(SIZE, ndim=1 + (envs > 1)), shared=True),
            [partial(wrapped, cartpole, envs)] * WORKERS,
            categorical(),
            warm_frames=warm_frames,
            frames_per_batch=envs * STEPS,
            steps_per_count=envs,  # A two-dimensional stock buffer counts time steps, not env steps.
        ),
    }
    report(row, interleave(contenders, options), [("ours", "stock")])


def workers(options):
    if "ours" not in options.contenders:
        return
    for count in (1, 2, 4, 8, 16, 32):
        args = "ours.MultiSyncCollector", [partial(Sleeper, 0.01)] * count, categorical
        ours = partial(iterating, *args, frames_per_batch=count * 32, warm_frames=count * WARM_STEPS)
        rates = interleave({"ours": ours}, options)
        if count == 1:
            alone = rates["ours"]
        report(f"workers-{count}", {**rates, "linear": alone * count}, [("ours", "linear")])


def main():
    options = parse_options(__doc__, ["free-1", "free-8", "workers"], ["ours", "stock"], seconds=1.5, repeats=3)
    for row in options.rows:
        workers(options) if row == "workers" else free(row, options)


if __name__ == "__main__":
    main()
