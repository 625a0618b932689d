"""A learner that waits is told when its writers fail, die or finish, and keeps its pace while they pause."""

import os
import pickle
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import pytest

from tests.replay.processes import FORK, finish, run, running
from tests.replay.streams import check, episode
from tests.replay.test_throttle import chunks_due, paced, samples_due
from torchrl_ext import SequenceReplayBuffer
from torchrl_ext.collectors.output.feed import Feed

ENDINGS = {"raise": "ValueError: a bug in the env", "kill": r"its process \(\d+\) died", "finish": "has finished"}


@contextmanager
def writer(replay, ending, steps=0):
    """Another process, which is inside `writing` during the block and has met its `ending` afterwards."""
    begun, go = FORK.Event(), FORK.Event()

    def write():
        with suppress(ValueError), replay.writing(10):
            replay.extend(episode(steps))
            begun.set()
            go.wait()
            if ending == "raise":
                raise ValueError("a bug in the env")

    with running(write) as process:
        assert begun.wait(60)
        yield
        if ending != "kill":
            go.set()
            finish(process)


def fail(replay, ending="raise", steps=0):
    with writer(replay, ending, steps):
        pass


def is_told(replay, cause):
    with pytest.raises(RuntimeError, match=cause):
        replay.sample(wait=True, timeout=60)


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("ratio", [None, 2])
def test_a_learner_that_waits_for_min_size_is_told(ending, ratio):
    replay = paced(ratio, min_size=100)
    assert samples_due(replay) == 0  # before any writer, it waits
    with running(is_told, replay, ENDINGS[ending]) as learner:
        with writer(replay, ending, steps=99):
            assert samples_due(replay) == 0
        finish(learner)
    is_told(SequenceReplayBuffer.open(replay.path), ENDINGS[ending])
    with pytest.raises(RuntimeError, match=ENDINGS[ending]):
        replay.wait_until_sampleable()
    check(replay.sample())


@pytest.mark.parametrize("ending", ["raise", "kill"])
def test_a_learner_that_is_held_gets_no_further_sample(ending):
    replay = paced()
    with ThreadPoolExecutor(1) as pool:
        with writer(replay, ending, steps=20):
            assert samples_due(replay) == 3
            held = pool.submit(is_told, replay, ENDINGS[ending])
        held.result()
    replay.extend(episode(500))
    is_told(replay, ENDINGS[ending])  # though it has credit again


def test_a_writer_that_wrote_nothing():
    replay = paced(None)
    fail(replay, "finish")
    is_told(replay, "has finished, with 0 steps")


@pytest.mark.parametrize("ending", ["raise", "kill"])
@pytest.mark.parametrize("replaced", [False, True])
@pytest.mark.parametrize("first", [False, True])
def test_a_live_writer_keeps_the_learner_going(ending, replaced, first):
    replay = paced()
    with ExitStack() as survivor:
        if first:
            survivor.enter_context(writer(replay, "finish"))
        with writer(replay, ending, steps=20):
            if not first:
                survivor.enter_context(writer(replay, "finish"))
        assert samples_due(replay) == 3
        if replaced:
            fail(replay, "finish")
        assert samples_due(replay) == 0
    if replaced:
        assert samples_due(replay) == 50
    else:
        is_told(replay, ENDINGS[ending])


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("route", ["writing", "open", "copy", "loads", "load_state_dict", "create"])
def test_an_old_ending_does_not_reach_a_new_run(ending, route, tmp_path):
    replay = paced(min_size=100, path=tmp_path / "replay")
    fail(replay, ending, steps=0 if route == "create" else 10)
    replay.dumps(tmp_path / "copy")
    with ExitStack() as stack:
        if route == "writing":
            stack.enter_context(replay.writing(10))
        elif route == "loads":
            replay.loads(tmp_path / "copy")
        elif route == "load_state_dict":
            replay.load_state_dict(replay.state_dict())
        else:
            del replay
            path = tmp_path / ("copy" if route == "copy" else "replay")
            replay = paced(min_size=100, path=path) if route == "create" else SequenceReplayBuffer.open(path)
        assert samples_due(replay) == 0
        replay.extend(episode(100))
        assert samples_due(replay, 1) == 1


def test_a_fork_neither_ends_its_parents_writing_nor_prolongs_it():
    replay = paced(min_size=100)
    with ExitStack() as inner:
        inner.enter_context(replay.writing(10))
        run(inner.__exit__, ValueError, ValueError("in the child"), None)
    is_told(replay, "has finished")
    orphan = FORK.RawValue("q")

    def fork_and_die():
        with replay.writing(10):
            if not os.fork():
                orphan.value = os.getpid()
                time.sleep(300)
            os._exit(0)

    with running(fork_and_die):
        while not orphan.value:
            time.sleep(0.01)
        try:
            is_told(replay, "died")
        finally:
            os.kill(orphan.value, signal.SIGKILL)


def test_every_shard_hears_of_an_error_from_another_thread():
    shards = [paced(), paced()]
    writing, error = Feed(shards, None).writing(10), OSError("worker 3 is gone: é\n" * 1000)
    writing.__enter__()
    with ThreadPoolExecutor(1) as pool:
        assert not pool.submit(writing.__exit__, OSError, error, None).result()
    for shard in shards:
        with pytest.raises(RuntimeError) as raised:
            shard.sample(wait=True)
        assert str(raised.value).endswith(f"OSError: {error}")


def test_a_pause_holds_every_learner_but_the_one_that_pauses():
    replay, unrelated = paced(), paced()
    feed = Feed([paced(), replay], None)
    with feed.writing(10), unrelated.writing(10), ThreadPoolExecutor(1) as other_thread:
        assert chunks_due(replay) == chunks_due(unrelated) == 2
        with feed.pausing():
            with feed.pausing():
                assert samples_due(replay) == 50
            assert samples_due(pickle.loads(pickle.dumps(replay))) == 50
            replay.sample()
            assert samples_due(unrelated) == 3
            assert other_thread.submit(samples_due, replay).result() == 0
            run(lambda: sys.exit(samples_due(replay)))
            is_told(feed.shards[0], "paused by this thread")
        assert (samples_due(replay), chunks_due(replay), samples_due(replay)) == (0, 3, 3)  # and no debt
