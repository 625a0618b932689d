"""Ctrl-C, and a signal handler that uses the replay, at any line."""

import fcntl
import gc
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import torch

from tests.replay.processes import run
from tests.replay.streams import check, episode, faults, names, stream
from tests.replay.test_durability import OPTIONS, filled
from torchrl_ext import SequenceReplayBuffer
from torchrl_ext.replay import copies

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")  # an interrupted `open` is closed by its refcount


def at_line(number, handler, action):
    """Run `action`, with `handler` before the `number`th distinct line; False if there are not so many."""
    seen = set()

    def trace(frame, event, arg):
        file = frame.f_code.co_filename
        if "site-packages" in file and "torchrl_ext" not in file:
            return None
        if file.endswith(("_signals.py", "contextlib.py")):  # real signals wait there; these are those that do not
            return None
        caller = frame.f_back
        place = (frame.f_code, frame.f_lineno, event, caller.f_code, caller.f_lineno)
        if event in ("call", "line") and place not in seen:
            seen.add(place)
            if len(seen) == number + 1:
                handler()
        return trace

    previous = sys.gettrace()
    gc.disable()  # or the lines would be those of other objects' finalizers
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(previous)
        gc.enable()
    return len(seen) > number


def ctrl_c():
    raise KeyboardInterrupt


def is_locked(replay):
    with open(replay.path / "turn.lock") as mutex:
        try:
            fcntl.flock(mutex, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        return False


def assert_unlocked(replay, other_thread):
    assert not is_locked(replay)
    assert other_thread.submit(faults, replay).result(60) == []


def time_out(replay):
    with pytest.raises(TimeoutError):
        replay.sample(wait=True, timeout=0.001)


ACTIONS = {
    "extend": ({}, lambda replay, chunk: replay.extend(chunk)),
    "sample": ({"samples_per_insert": 1e6}, lambda replay, _: replay.sample(wait=True)),
    "update": ({}, lambda replay, _: replay.update_priority(torch.arange(100), torch.rand(100))),
    "wait to sample": ({"samples_per_insert": 1e-6}, lambda replay, _: time_out(replay)),
    "wait to write": ({"samples_per_insert": 1e6}, lambda replay, _: replay.wait_to_write(0.001)),
}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Python drops those in finalizers
@pytest.mark.parametrize("name", ACTIONS)
def test_ctrl_c_at_any_line(name):
    options, action = ACTIONS[name]
    replay, chunk = filled(**options), episode(7, 1)
    with replay.writing(10), ThreadPoolExecutor(1) as other_thread:
        for line in count():
            replay.extend(episode(7, 2, line))  # a write that is given up may still have made its room
            replay.sample(1)
            before, written = names(replay[-20:]), replay.write_count
            try:
                if not at_line(line, ctrl_c, lambda: action(replay, chunk)):
                    break
            except KeyboardInterrupt:  # here its frames are still alive, as in a script that now saves its work
                assert_unlocked(replay, other_thread)
                added = replay.write_count - written
                assert added in (0, 7) and names(replay[-20 - added :]) == before + names(chunk)[:added]
                check(replay.sample(4), 2)
    assert line > 30


def test_ctrl_c_at_any_line_of_the_first_write(tmp_path):
    chunk = episode(7).select("observation", ("next", "observation"))
    with ThreadPoolExecutor(1) as other_thread:
        for line in count(step=7):
            replay = SequenceReplayBuffer(20, length=2, path=tmp_path / str(line))
            try:
                if not at_line(line, ctrl_c, lambda: replay.extend(chunk)):  # noqa: B023
                    break
            except KeyboardInterrupt:
                replay.extend(chunk)
                assert_unlocked(replay, other_thread)
                assert names(SequenceReplayBuffer.open(replay.path)[:]) in (names(chunk), names(chunk) * 2)


def test_real_signals_while_prefetching():
    def storm():
        replay, chunk, rng, armed = filled(prefetch=2, samples_per_insert=1e6), episode(7, 1), random.Random(0), []
        signal.signal(signal.SIGALRM, lambda *_: armed and armed.pop() and ctrl_c())
        sys.unraisablehook = lambda _: None

        def work():
            """Some Pythons leave the jump of a `while` out of the `try` around it."""
            armed.append(True)
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 3e-3))
            while armed:
                replay.extend(chunk)
                replay.update_priority(replay.sample(wait=True)["index"], 1)

        with ThreadPoolExecutor(1) as other_thread:
            for _ in range(300):
                try:
                    work()
                except KeyboardInterrupt:
                    assert other_thread.submit(faults, replay).result(60) == []
                    check(replay.sample(), 2)
        replay.shutdown()

    run(storm)


def test_a_signal_handler_can_copy_the_replay_in_the_middle_of_a_write():
    replay, copy, refusals = filled(), SequenceReplayBuffer(60, **OPTIONS), []

    def handler():
        held = is_locked(replay) and not replay.storage.directory._leaving
        assert copies.export(replay.storage, lambda *_: is_locked(replay)) and is_locked(replay) >= held
        saved.append((len(replay), replay.state_dict()))
        try:
            with replay.pausing():
                replay.update_priority([0], [1])
        except RuntimeError as error:
            refusals.append(str(error))

    for line in count():
        saved, start = [], replay.write_count
        chunk = stream(0, start, 7, 23)
        if not at_line(line, handler, lambda: replay.extend(chunk)):  # noqa: B023
            break
        assert not is_locked(replay)
        copy.load_state_dict(saved[0][1])
        assert len(copy) == saved[0][0] >= 30 and copy.write_count in (start, start + 7)
        assert faults(copy) == faults(replay) == []
        assert names(copy[:]) == names(stream(0, copy.write_count - len(copy), len(copy), 23))
        check(copy.sample(8), 2)
    assert refusals and all("signal handler" in text for text in refusals)
