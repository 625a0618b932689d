"""What the collection benchmarks share: options, interleaved timing and printing.

A contender is a function that returns a context manager. Entering it builds and warms up the thing
to time, and gives `run(seconds) -> frames a second`. Between runs a contender must be idle.
"""

import argparse
import os
import platform
import statistics
import time
import warnings
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.metadata import version

import torch
from torchrl import collectors as stock

import torchrl_ext

WORKERS, STEPS = 2, 128
# Our workers trace a policy after 1,000 calls, and a transform's reset after 1,000 resets. Timing begins well after.
WARM_STEPS = 1500


def parse_options(description, rows, contenders, seconds, repeats, off_by_default=()):
    warnings.simplefilter("ignore")
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    for name, choices in (("rows", list(rows)), ("contenders", list(contenders))):
        default = [choice for choice in choices if choice not in off_by_default]
        parser.add_argument(
            f"--{name}", nargs="+", choices=choices, default=default, metavar="NAME", help=", ".join(choices)
        )
    parser.add_argument("--seconds", type=float, default=seconds, help="the least length of a timed slice")
    parser.add_argument("--repeats", type=int, default=repeats, help="timed slices of each contender")
    options = parser.parse_args()
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "torchrl", "gymnasium"))
    print(
        f"{os.cpu_count()} cores ({platform.machine()}), Python {platform.python_version()}, {versions}\n", flush=True
    )
    return options


def rate(work, seconds, clock=time.perf_counter):
    """Frames a second over whole calls of `work`, which returns the frames that it made."""
    frames, start = 0, clock()
    while True:
        frames += work()
        if (elapsed := clock() - start) >= seconds:
            return frames / elapsed


def real_frames(batch):
    mask = batch.get(("collector", "mask"), None)
    if mask is None and (ids := batch.get(("collector", "traj_ids"), None)) is not None:
        mask = ids >= 0
    return batch.numel() if mask is None else int(mask.sum())


def build(name, *args, **kwargs):
    """A collector by its class's name, such as "ours.MultiSyncCollector" or "stock.MultiSyncCollector"."""
    source, name = name.split(".")
    if source == "stock" and name.startswith("Multi"):
        kwargs["num_threads"] = 1
    return getattr(torchrl_ext if source == "ours" else stock, name)(*args, **kwargs)


def shut_down(collector):
    """Stock leaves its weight schemes to __del__, which starts a thread and so hangs while the interpreter exits."""
    collector.shutdown()
    for scheme in (vars(collector).get("_weight_sync_schemes") or {}).values():
        scheme.shutdown()


@torch.no_grad()
def change_weights(policy, collector, values=None):
    """Stands in for a learner: changes every value of each parameter, or the first few, and sends them."""
    for parameter in policy.parameters():
        parameter.view(-1)[:values] += 1e-6
    collector.update_policy_weights_()


@contextmanager
def iterating(name, make, make_policy, *, warm_frames, warm_seconds=0, between=None, clock=time.perf_counter, **kwargs):
    """The contender that iterates a collector, calling `between(policy, collector)` after each batch."""
    torch.manual_seed(0)
    policy = make_policy()
    collector = build(name, make, policy=policy, **kwargs)
    try:
        collector.set_seed(0)
        batches = iter(collector)

        def work():
            frames = real_frames(next(batches))
            if between:
                between(policy, collector)
            return frames

        while warm_frames > 0:
            warm_frames -= work()
        if warm_seconds:
            rate(work, warm_seconds)
        yield partial(rate, work, clock=clock)
        if name.startswith("ours"):
            print(repr(collector))
    finally:
        shut_down(collector)


def multi_sync(source, make, make_policy, envs, steps=STEPS, transforms=False, **kwargs):
    """The contender that iterates "ours" or "stock" `MultiSyncCollector`, with `envs` envs in each worker.

    `transforms` says that the envs are CartPoles under transforms, for which ours warms up until it traces resets too.
    """
    warm_frames = WARM_STEPS * envs
    if transforms and source == "ours":
        warm_frames += WARM_STEPS * 23  # An episode under random actions lasts about 22 steps.
    kwargs |= {"frames_per_batch": WORKERS * envs * steps, "warm_frames": WORKERS * warm_frames}
    return partial(iterating, f"{source}.MultiSyncCollector", [make] * WORKERS, make_policy, **kwargs)


def interleave(contenders, options):
    """Median rates of the chosen contenders, which are built once and then take turns.

    "name:form" is one of several forms of the contender "name".
    """
    with ExitStack() as stack:
        chosen = [name for name in contenders if name.split(":")[0] in options.contenders]
        runs = {name: stack.enter_context(contenders[name]()) for name in chosen}
        rates = {name: [] for name in runs}
        for _ in range(options.repeats):
            for name, run in runs.items():
                rates[name].append(run(options.seconds))
    return {name: statistics.median(values) for name, values in rates.items()}


def number(value):
    """A whole number from 100 on, and three significant digits below."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def report(row, figures, ratios=(), unit="frames/s"):
    """Print a row's figures, then a / b for each `(a, b)` of `ratios`."""
    print(f"{row} ({unit}): {' | '.join(f'{name} {number(value)}' for name, value in figures.items())}")
    for a, b in ratios:
        if a in figures and b in figures:
            print(f"    {a} / {b} = {figures[a] / figures[b]:.2f}")
    print(flush=True)


def print_table(title, columns, rows):
    """Print Markdown. A row maps columns to text or numbers, and a column that no row has is left out."""
    columns = [column for column in columns if any(column in row for row in rows)]
    if not columns:
        return
    print(f"{title}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for row in rows:
        cells = (row.get(column, "") for column in columns)
        print(f"| {' | '.join(cell if isinstance(cell, str) else number(cell) for cell in cells)} |")
    print()
