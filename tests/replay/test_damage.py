"""Files that are not of one moment, or not as they were written, never serve a wrong step."""

import os
import shutil
import warnings

import pytest
import torch

from tests.replay.processes import running
from tests.replay.streams import FRAMES, check, faults, frequencies, names, stream, with_log
from torchrl_ext import SequenceReplayBuffer
from torchrl_ext.__main__ import inspect

OPTIONS = {"burn_in": 2, "length": 4, "alpha": 1, "frame_stack": {"pixels": FRAMES}, "state_keys": ["state"]}


def write(replay, start, stop):
    for first in range(start, stop, 10):
        replay.extend(stream(0, first, 10, 23))
    return replay


def dumped(path):
    write(SequenceReplayBuffer(100, **OPTIONS), 0, 150).dumps(path)
    return path / "storage"


def times(replay):
    return [number * 23 + step for _, number, step in names(replay[:])]


@pytest.mark.parametrize("route", ["open", "loads", "state_dict"])
def test_one_damaged_step_is_dropped_and_the_rest_goes_on(route, tmp_path):
    replay = SequenceReplayBuffer.open(path := dumped(tmp_path))
    with_log(replay, lambda log: log.columns["action",].put(120 % 100, -1))
    state, replay = replay.state_dict(), write(SequenceReplayBuffer(100, **OPTIONS), 0, 10)
    assert inspect(path) == ["1 steps do not match their checksums"]
    with pytest.warns(RuntimeWarning, match="dropped 1 steps .* holds 99"):
        if route == "open":
            replay = SequenceReplayBuffer.open(path)
        elif route == "loads":
            replay.loads(path)
        else:
            replay.load_state_dict(state)
    for stop in (150, 170, 230):
        assert times(replay) == [time for time in range(stop - 100, stop) if time != 120]
        assert len(replay) == len(times(replay)) and inspect(replay.path) == []
        check(replay.sample(500), 2, thinned=True)
        write(replay, stop, stop + 20 + 40 * (stop > 150))


@pytest.mark.parametrize("holes", [1 << 26, 1, -5])
def test_a_damaged_count_of_holes_hides_no_loss(holes, tmp_path):
    replay = SequenceReplayBuffer.open(path := dumped(tmp_path))
    with_log(replay, lambda log: (log.columns["action",].put(120 % 100, -1), setattr(log.counters, "holes", holes)))
    del replay
    with pytest.warns(RuntimeWarning, match="dropped 1 steps .* holds 99"):
        assert len(SequenceReplayBuffer.open(path)) == 99


def test_damaged_priorities_are_reset(tmp_path):
    replay = SequenceReplayBuffer.open(path := dumped(tmp_path))
    starts = frequencies(replay, 2000).nonzero()[0]
    with_log(replay, lambda log: log.tree.leaves.put([starts[3] % 100, (starts[3] + 1) % 100], 1e30))
    del replay
    assert inspect(path) == ["priorities"]
    with pytest.warns(RuntimeWarning, match="reset 1 priorities"):
        shares = frequencies(SequenceReplayBuffer.open(path), 2000)
    assert shares.nonzero()[0].tolist() == starts.tolist() and shares.max() < 0.05


def test_a_file_that_was_cut_short_keeps_the_steps_that_it_holds(tmp_path):
    file = dumped(tmp_path) / "stack.0.bin"
    os.truncate(file, file.stat().st_size // 2)
    with pytest.warns(RuntimeWarning, match="dropped"):
        replay = SequenceReplayBuffer.open(tmp_path)
    assert 10 < len(replay) < 90
    check(write(replay, 150, 180).sample(500), 2, thinned=True)


def test_a_copy_with_nothing_left_is_refused_and_replaces_nothing(tmp_path):
    file = dumped(tmp_path) / "stack.0.bin"
    file.write_bytes(bytes(file.stat().st_size))
    replay, before = write(SequenceReplayBuffer(100, **OPTIONS), 0, 10), (file.parent / "data.bin").read_bytes()
    for action in (SequenceReplayBuffer.open, replay.loads):
        with pytest.raises(ValueError, match="none of its 100 steps"):
            action(tmp_path)
    assert times(replay) == list(range(10)) and (file.parent / "data.bin").read_bytes() == before


def test_data_that_is_newer_than_the_counters_is_kept(tmp_path):
    replay = write(SequenceReplayBuffer(100, **OPTIONS), 0, 150)
    counters = (replay.path / "counters.bin").read_bytes()
    copy = shutil.copytree(write(replay, 150, 400).path, tmp_path / "copy")
    (copy / "counters.bin").write_bytes(counters)
    with pytest.warns(RuntimeWarning, match="dropped"):
        assert times(SequenceReplayBuffer.open(copy)) == list(range(300, 400))


def test_copies_made_while_another_process_writes(tmp_path):
    replay, data, opened = SequenceReplayBuffer(3000, **OPTIONS), stream(0, 0, 2300, 23), 0
    for _ in range(2):
        replay.extend(data)

    def writer():
        while True:
            for part in data.split(50):
                replay.extend(part)

    with running(writer), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for attempt in range(12):
            try:
                copy = SequenceReplayBuffer.open(shutil.copytree(replay.path, tmp_path / str(attempt)))
            except ValueError as error:  # the writer has gone round the whole log meanwhile
                assert "none of its" in str(error)
                continue
            opened += 1
            assert faults(copy) == []
            if copy.can_sample():
                check(copy.sample(300), 2, thinned=True)
            assert torch.equal(copy["pixels"], data["pixels"][times(copy)])
    assert opened
