"""A replay that was stored in each format version opens whole. The archives are never made again.

Each has 70 steps written to a log of 50, in episodes of 10. Frame n is filled with n, and so is state n. Those of
format 1 were made by release 0.1.0. format_1_copies.zip has a replay of the default stride, its dump and its state.
"""

import fcntl
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest
import torch

from tests.replay.streams import faults
from tests.replay.test_interrupts import at_line, ctrl_c
from torchrl_ext import SequenceReplayBuffer
from torchrl_ext.__main__ import main

OPTIONS = {"burn_in": 2, "length": 4, "alpha": 1, "frame_stack": {"pixels": 2}, "state_keys": ["state"]}


@pytest.fixture(autouse=True)
def nothing_is_dropped():
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        yield


def unpack(name, path):
    with zipfile.ZipFile(Path(__file__).with_name(name)) as archive:
        archive.extractall(path)
    return path


def assert_whole(replay, stride):
    assert (len(replay), replay.write_count, faults(replay)) == (50, 70, [])
    steps, n = replay[:], torch.arange(20, 70)
    assert torch.equal(steps["action"], n) and torch.equal(steps["next", "done"][:, 0], n % 10 == 9)
    frames = torch.stack([n - (n % 10 > 0).long(), n], 1)[..., None].expand(50, 2, 128)
    assert torch.equal(steps["pixels"].long(), frames) and torch.equal(steps["next", "pixels"][:, 1, 0].long(), n + 1)

    sample = replay.sample(2000)
    assert (sample["action"][:, 2] == 42).float().mean() > 0.4  # by its priority
    replay.update_priority(sample["index"], 1)
    sample = replay.sample(2000)
    learning = sample["action"][:, 2]
    assert set(learning.tolist()) == set(range(20, 70, stride))
    assert torch.equal(sample["validity_mask"][:, 2:].sum(1), (10 - learning % 10).clamp(max=sample.shape[1] - 2))
    assert torch.equal(sample["state"][:, 0, 0].long(), sample["action"][:, 0])


@pytest.mark.parametrize("name", ["format_1.zip", "format_2.zip"])
def test_a_replay_opens_whole(name, tmp_path, capsys):
    data = (unpack(name, tmp_path) / "data.bin").read_bytes()
    assert main(["inspect", str(tmp_path)]) == 0 and "50 held of 50" in capsys.readouterr().out
    assert (tmp_path / "data.bin").read_bytes() == data
    with ThreadPoolExecutor(3) as ranks:
        handles = list(ranks.map(SequenceReplayBuffer.open, [tmp_path] * 3))
    assert_whole(handles.pop(), 2)
    handles.clear()
    assert len(SequenceReplayBuffer.open(tmp_path)) == 50 and not any(file.is_dir() for file in tmp_path.iterdir())


@pytest.mark.parametrize("route", ["replay", "dump", "loads", "state_dict"])
def test_copies_in_format_1_serve_the_program_that_made_them(route, tmp_path):
    files = {file: file.read_bytes() for file in unpack("format_1_copies.zip", tmp_path).rglob("*.*")}
    replay = SequenceReplayBuffer(50, **OPTIONS)
    if route == "loads":
        replay.loads(tmp_path / "dump")
        assert {file: file.read_bytes() for file in files} == files
    elif route == "state_dict":
        for _ in range(2):
            replay.load_state_dict(torch.load(tmp_path / "state_dict.pt"))
    else:
        replay = SequenceReplayBuffer.open(tmp_path / route)
    assert replay.beta == 0.3
    assert_whole(replay, 1)
    dreamer = SequenceReplayBuffer(50, length=50, cross_episodes=True)
    dreamer.extend(replay[:])
    assert dreamer.sample(1)["action"].tolist() == [list(range(20, 70))]
    replay.extend(replay[:20].update({key: torch.zeros(20, 40) for key in ("state", ("next", "state"))}))
    assert replay["action"].tolist() == [*range(40, 70), *range(20, 40)]


def test_an_upgrade_that_is_cut_short_is_taken_up(tmp_path):
    for line in count(step=41):
        path = unpack("format_1.zip", tmp_path / str(line))
        try:
            if not at_line(line, ctrl_c, lambda: SequenceReplayBuffer.open(path)):  # noqa: B023
                break
        except KeyboardInterrupt:
            assert SequenceReplayBuffer.open(path)["action"].tolist() == list(range(20, 70))
    assert line > 500


def test_a_replay_that_an_older_release_uses_is_left_alone(tmp_path):
    with open(unpack("format_1.zip", tmp_path) / "users.lock") as users:
        fcntl.flock(users, fcntl.LOCK_SH)
        with pytest.raises(RuntimeError, match="older release"):
            SequenceReplayBuffer.open(tmp_path)
