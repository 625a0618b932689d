"""Running a function in another process, and failing the test if it fails."""

import multiprocessing
from contextlib import contextmanager

import torch

FORK = multiprocessing.get_context("fork")


def _run(function, args):
    torch.set_num_threads(1)
    function(*args)


@contextmanager
def running(function, *args, context=FORK):
    """The process, which is killed at the end of the block if it is still there."""
    process = context.Process(target=_run, args=(function, args))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def finish(*processes):
    for process in processes:
        process.join(120)
        assert process.exitcode == 0


def run(function, *args, context=FORK):
    with running(function, *args, context=context) as process:
        finish(process)
