"""Real frames a second from 8 envs whose steps sleep 2 ms and whose resets are slow; 64 steps a row.

Rows:
  1s, 30s: resets of that length
  learner: 1 s resets, and after each batch a pause as long as a full row takes
  instant: no reset time; cartpole-1, cartpole-8: the same on CartPole, with 2 workers of 1 or 8 envs
Contenders:
  wait, no-rejoin, spares: WaitResetCollector as it is, with rejoin=False, and with enough spares
  sync, preempt: our MultiSyncCollector, and with preemption at 0.5; stock, stock-preempt: TorchRL's
  stock-async: AsyncBatchedCollector, whose flat batches also fill while the learner works

The limit is min(rows / step, envs * episode / (episode * step + reset)), with the measured step time.
"""

import math
import time
from argparse import Namespace
from functools import partial

from benchmarks.envs import Sleeper, cartpole, wrapped
from benchmarks.harness import WARM_STEPS, interleave, iterating, parse_options, rate, report
from benchmarks.policies import plain

ENVS, STEPS, STEP_SECONDS, EPISODE = 8, 64, 0.002, 200
CONTENDERS = ["wait", "no-rejoin", "spares", "sync", "preempt", "stock", "stock-preempt", "stock-async"]
RATIOS = [
    ("wait", "limit"),
    ("spares", "limit with spares"),
    *(("wait", name) for name in ("sync", "stock", "stock-preempt", "stock-async")),
]

# Reset seconds, whether there is a learner, and the contenders.
SLEEPING = {
    "1s": (1, False, CONTENDERS),
    "30s": (30, False, ["wait", "stock", "stock-async"]),
    "learner": (1, True, ["wait", "spares", "stock", "stock-async"]),
    "instant": (0, False, ["wait", "sync"]),
}


def in_short_slices(options):
    """Without slow resets there are no cycles to cover, and taking turns evens out noise."""
    return Namespace(contenders=options.contenders, seconds=options.seconds / 20, repeats=5 * options.repeats)


def sleeping(row, options):
    reset, learner, names = SLEEPING[row]
    step = 1 / rate(lambda: time.sleep(STEP_SECONDS) or 1, 0.5)
    envs = [partial(wrapped, partial(Sleeper, STEP_SECONDS, reset, number)) for number in range(ENVS)]

    def contender(name, frames_per_batch=ENVS * STEPS, **kwargs):
        # Ours warms up until every process has traced the policy, which with 30 s resets none does in this run.
        traces = name.startswith("ours") and reset <= 1
        warm_steps = WARM_STEPS * (1 + kwargs.get("spares", 0)) if traces else STEPS
        # A slice starts and ends on the first batch after a deadline. Both deadlines fall inside resets,
        # so with long ones the slice is a whole number of episode-and-reset cycles.
        return partial(
            iterating,
            name,
            envs,
            plain,
            frames_per_batch=frames_per_batch,
            between=(lambda *_: time.sleep(STEPS * step)) if learner else None,
            warm_frames=frames_per_batch * warm_steps // STEPS,
            warm_seconds=1,
            **kwargs,
        )

    contenders = {
        "wait": contender("ours.WaitResetCollector"),
        "no-rejoin": contender("ours.WaitResetCollector", rejoin=False),
        "spares": contender("ours.WaitResetCollector", spares=math.ceil(reset / (Sleeper.LENGTHS[0] * step))),
        "sync": contender("ours.MultiSyncCollector"),
        "preempt": contender("ours.MultiSyncCollector", preemptive_threshold=0.5),
        "stock": contender("stock.MultiSyncCollector"),
        "stock-preempt": contender("stock.MultiSyncCollector", preemptive_threshold=0.5),
        # One 30 s cycle is only three full batches, too coarse to time.
        "stock-async": contender(
            "stock.AsyncBatchedCollector", STEPS if reset > 1 else ENVS * STEPS, env_backend="threading"
        ),
    }
    if reset:
        rates = {}
        for name in names:  # One at a time: resets go on between batches, so a waiting contender would gain.
            rates |= interleave({name: contenders[name]}, options)
    else:
        rates = interleave({name: contenders[name] for name in names}, in_short_slices(options))
    paced = 2 * step if learner else step
    rates["limit"] = ENVS * EPISODE / (EPISODE * paced + reset)
    if "spares" in names:
        rates["limit with spares"] = ENVS / paced
    report(row, rates, RATIOS)


def fast(row, options):
    envs = int(row.removeprefix("cartpole-"))
    args = [cartpole] * 2, plain
    kwargs = {"frames_per_batch": 2 * envs * STEPS, "envs_per_worker": envs, "warm_frames": 2 * envs * WARM_STEPS}
    contenders = {
        "wait": partial(iterating, "ours.WaitResetCollector", *args, **kwargs),
        "sync": partial(iterating, "ours.MultiSyncCollector", *args, **kwargs),
    }
    report(row, interleave(contenders, in_short_slices(options)), RATIOS)


def main():
    options = parse_options(__doc__, [*SLEEPING, "cartpole-1", "cartpole-8"], CONTENDERS, seconds=12, repeats=1)
    for row in options.rows:
        (sleeping if row in SLEEPING else fast)(row, options)


if __name__ == "__main__":
    main()
