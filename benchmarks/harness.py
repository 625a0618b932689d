"""What the collection benchmarks share: options, interleaved timing and the table.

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
from importlib.metadata import version

from torchrl import collectors as stock

import torchrl_ext


def parse_options(description, rows, contenders, seconds, repeats):
    warnings.simplefilter("ignore")
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    for name, choices in (("rows", list(rows)), ("contenders", list(contenders))):
        parser.add_argument(
            f"--{name}", nargs="+", choices=choices, default=choices, metavar="NAME", help=", ".join(choices)
        )
    parser.add_argument("--seconds", type=float, default=seconds, help="the least length of a timed slice")
    parser.add_argument("--repeats", type=int, default=repeats, help="timed slices of each contender")
    options = parser.parse_args()
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "torchrl", "gymnasium"))
    print(f"{os.cpu_count()} cores ({platform.machine()}), Python {platform.python_version()}, {versions}")
    return options


def rate(work, seconds):
    """Frames a second over whole calls of `work`, which returns the frames that it made."""
    frames, start = 0, time.perf_counter()
    while True:
        frames += work()
        if (elapsed := time.perf_counter() - start) >= seconds:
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


@contextmanager
def iterating(name, *args, between=None, warm_batches=2, warm_seconds=0, **kwargs):
    """The contender that iterates a collector, calling `between(collector)` after each batch."""
    collector = build(name, *args, **kwargs)
    try:
        collector.set_seed(0)
        batches = iter(collector)

        def work():
            frames = real_frames(next(batches))
            if between:
                between(collector)
            return frames

        for _ in range(warm_batches):
            work()
        if warm_seconds:
            rate(work, warm_seconds)
        yield lambda seconds: rate(work, seconds)
    finally:
        shut_down(collector)


def interleave(contenders, options):
    """Median rates of the chosen contenders, which are built once and then take turns."""
    with ExitStack() as stack:
        chosen = [name for name in contenders if name in options.contenders]
        runs = {name: stack.enter_context(contenders[name]()) for name in chosen}
        rates = {name: [] for name in runs}
        for _ in range(options.repeats):
            for name, run in runs.items():
                rates[name].append(run(options.seconds))
    return {name: statistics.median(values) for name, values in rates.items()}


def report(row, figures, targets=(), unit="frames/s"):
    """Print a row's figures, then for each `(a, b, least)` of `targets` the ratio a / b and its verdict."""
    shown = (f"{name} {value:,.{0 if value >= 100 else 1}f}" for name, value in figures.items())
    print(f"\n{row} ({unit}): {' | '.join(shown)}")
    for a, b, least in targets:
        if a in figures and b in figures:
            ratio = figures[a] / figures[b]
            verdict = "" if least is None else f"  target {least:g}: {'met' if ratio >= least else 'MISSED'}"
            print(f"    {a} / {b} = {ratio:.2f}{verdict}")
    print(end="", flush=True)
