"""`samples_per_insert` and `min_size` hold both sides, and never for ever."""

import pickle
import threading
import time

import pytest

from tests.replay.processes import FORK, running
from tests.replay.streams import episode, stream
from torchrl_ext import SequenceReplayBuffer
from torchrl_ext.batch import SequenceSink


def paced(ratio=2, **options):
    """A sample is 20 learning steps, as episodes of 10 steps need no padding."""
    return SequenceReplayBuffer(1000, length=5, stride=5, batch_size=4, samples_per_insert=ratio, **options)


def write(replay, env, running=None):
    with replay.writing(10):
        chunk = episode(10, env)
        while True:
            if replay.wait_to_write(0.05):
                replay.extend(chunk)
            elif running:
                running.set()


def samples_due(replay, most=50):
    for count in range(most):
        try:
            replay.sample(wait=True, timeout=0)
        except TimeoutError:
            return count
    return most


def chunks_due(replay, most=50):
    for count in range(most):
        if not replay.wait_to_write(0):
            return count
        replay.extend(episode(10))
    return most


@pytest.mark.parametrize("ratio", [0.5, 8])
def test_the_ratio_holds_across_processes(ratio):
    replay = paced(ratio, min_size=200)
    assert isinstance(replay, SequenceSink)
    with running(write, replay, 0), running(write, replay, 1):
        for count in range(1, 80):
            replay.sample(wait=True, timeout=60)
            credit = ratio * (replay.write_count - 200) - 20 * count
            assert -20 <= credit <= max(20, ratio * 10) + 2 * ratio * 10


def test_each_side_waits_for_the_other():
    replay = paced(min_size=30)
    with replay.writing(10):
        assert samples_due(replay) == 0
        assert chunks_due(replay) == 5
        assert samples_due(replay) == 3
        assert chunks_due(replay) == 3
        assert len(replay.extend(episode(500))) == 500


def test_a_finished_writer_frees_the_learner_and_leaves_no_debt():
    replay = paced()
    with replay.writing(10):
        chunks_due(replay)
    assert samples_due(replay) == 50
    with replay.writing(10):
        assert (chunks_due(replay), samples_due(replay)) == (3, 3)


@pytest.mark.parametrize("wait", [False, True])
def test_a_killed_learner_frees_the_writers(wait):
    replay, sampled = paced(), FORK.Event()
    with replay.writing(10):
        assert chunks_due(replay) == 2  # for a learner that has not come yet
        with running(lambda: (replay.sample(wait=wait), sampled.set(), time.sleep(300))):
            assert sampled.wait(60)
            assert chunks_due(replay) == 1
        assert chunks_due(replay) == 50
        assert samples_due(replay) <= 3  # its successor has nothing to make up for


@pytest.mark.parametrize("leave", ["shutdown", "drop"])
def test_a_learner_that_has_gone_frees_the_writers(leave):
    replay = paced()
    learner = pickle.loads(pickle.dumps(replay))
    chunks_due(replay)
    replay.sample()  # a look at the data does not make a learner
    learner.sample(wait=True)
    assert chunks_due(replay) == 2
    if leave == "shutdown":
        learner.shutdown()
    else:
        del learner
    assert chunks_due(replay) == 50


def test_a_reopened_replay_waits_for_its_new_learner(tmp_path):
    replay = paced(path=tmp_path)
    chunks_due(replay)
    replay.sample(wait=True)
    del replay
    assert chunks_due(SequenceReplayBuffer.open(tmp_path)) == 1


def test_waiting_for_data():
    replay = SequenceReplayBuffer(100, length=2, batch_size=2, min_size=10)
    with pytest.raises(RuntimeError, match="empty"):
        replay.sample()
    replay.extend(stream(0, 0, 9, 50))
    with pytest.raises(TimeoutError, match="min_size=10"):
        replay.sample(wait=True, timeout=0.01)
    cancel = threading.Event()
    threading.Timer(0.02, cancel.set).start()
    with pytest.raises(RuntimeError, match="cancelled"):
        replay.sample(wait=True, cancel_event=cancel)
    threading.Timer(0.02, replay.extend, [stream(0, 9, 1, 50)]).start()
    assert replay.sample(wait=True).shape == (2, 2)
    replay.empty()
    threading.Timer(0.02, replay.shutdown).start()
    with pytest.raises(RuntimeError, match="shut down"):
        replay.sample(wait=True)


def test_only_real_steps_that_were_delivered_are_charged():
    replay = SequenceReplayBuffer(1000, length=8, stride=8, batch_size=2, samples_per_insert=3, prefetch=1)
    with replay.writing(10):
        for _ in range(5):
            with pytest.raises(RuntimeError, match="empty"):
                replay.sample()
        replay.extend(stream(0, 0, 30, 3))
        assert samples_due(replay) == 30 * 3 // (2 * 3) + 1


def test_a_chunk_that_cannot_be_paced_is_refused():
    with pytest.raises(ValueError, match="1001"):
        paced().writing(1001)
