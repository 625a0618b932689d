"""Crashes, reopening, copies, and files that are damaged."""

import errno
import json
import os
import resource
import shutil
import signal
import sys
from itertools import count

import psutil
import pytest
import torch

from benchmarks.soak_replay import soak
from tests.replay.processes import run, running
from tests.replay.streams import FRAMES, check, episode, faults, frequencies, names, stream, with_log
from torchrl_ext import SequenceReplayBuffer
from torchrl_ext.__main__ import main

OPTIONS = {"burn_in": 2, "length": 4, "stride": 2, "alpha": 1, "frame_stack": {"pixels": FRAMES}}


def filled(path=None, **options):
    replay = SequenceReplayBuffer(60, path=path, batch_size=50, **OPTIONS, **options)
    for start in range(0, 100, 10):
        replay.extend(stream(0, start, 10, 23))
    return replay


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


class Death(BaseException):
    pass


def dies_at(line, action):
    """Stop `action` at the given line among those that change the log; False if it ends before that."""
    lines = count()

    def trace(frame, event, arg):
        if event == "line" and next(lines) == line:
            raise Death
        return trace

    changing = {
        "append",
        "_write",
        "commit",
        "_evict",
        "write",
        "_fill",
        "link",
        "_list",
        "_link_rows",
        "refresh",
        "reweigh",
        "_set_weights",
        "repair",
    }
    previous = sys.gettrace()
    sys.settrace(lambda frame, *_: trace if frame.f_code.co_name in changing else None)
    try:
        action()
    except Death:
        return True
    finally:
        sys.settrace(previous)
    return False


@pytest.mark.parametrize("state_keys", [None, ["state"]])
def test_a_write_may_stop_at_any_line(state_keys):
    replay, start = filled(state_keys=state_keys), 100
    for line in count():
        replay.extend(stream(0, start, 9, 23))
        chunk, before = stream(0, start + 9, 7, 23), replay.write_count
        died = dies_at(line, lambda: replay.extend(chunk))  # noqa: B023
        assert faults(replay) == []
        written = replay.write_count - before
        assert written in (0, 7) and len(replay) >= 53
        assert names(replay[-9 - written :]) == names(stream(0, start, 9 + written, 23))
        check(replay.sample(), 2, thinned=bool(state_keys))
        start += 16
        if not died:
            break
    assert line > 50


def test_adding_a_step_of_each_env_may_stop_at_any_line():
    replay = SequenceReplayBuffer(60, **OPTIONS)
    steps = (torch.cat([stream(env, time, 1, 5 + env) for env in range(3)]) for time in count())
    for line in count():
        replay.add(next(steps))
        replay.add(next(steps))
        step, before = next(steps), replay.write_count
        died = dies_at(line, lambda: replay.add(step))  # noqa: B023
        assert faults(replay) == [] and replay.write_count - before in (0, 3)
        if replay.write_count == before and line % 2:  # or else the step is lost
            replay.add(step)
        check(replay.sample(50), 2)
        if not died:
            break
    assert line > 50


def test_an_update_may_stop_at_any_line():
    replay = filled()
    for line in count():
        died = dies_at(line, lambda: replay.update_priority(torch.arange(100), torch.rand(100)))
        assert faults(replay) == []
        if not died:
            break
    assert line > 8


def test_real_kills(tmp_path):
    assert soak(12, tmp_path)["committed steps compared"] > 0


def test_open_after_the_owner_is_killed(tmp_path):
    def owner():
        replay = filled(tmp_path, beta=0.3, samples_per_insert=2, min_size=7)
        replay.update_priority([92], [1e12])
        os.kill(os.getpid(), signal.SIGKILL)

    with running(owner) as process:
        process.join()
    replay = SequenceReplayBuffer.open(str(tmp_path))
    assert (len(replay), replay.write_count) == (60, 100)
    assert (replay.batch_size, replay.beta, replay.samples_per_insert, replay.min_size) == (50, 0.3, 2, 7)
    assert names(replay[:]) == names(stream(0, 40, 60, 23))
    assert frequencies(replay, 2000)[92] == 1
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="open"):
        filled(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("route", ["state_dict", "dumps", "open"])
@pytest.mark.parametrize("used", [False, True])
def test_copies_are_real(route, used, tmp_path):
    replay = filled(state_keys=["state"], beta=0.2)
    replay.update_priority([92], [1e12])
    other = filled(state_keys=["state"]) if used else SequenceReplayBuffer(60, **OPTIONS, state_keys=["state"])
    torch.save(replay.state_dict(), tmp_path / "state.pt")
    other.dumps(tmp_path)  # to be overwritten
    replay.dumps(tmp_path)
    replay.extend(episode(60, 5))
    if route == "state_dict":
        other.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    elif route == "dumps":
        other.loads(tmp_path)
    else:
        other = SequenceReplayBuffer.open(tmp_path)
    assert (len(other), other.write_count, other.beta, faults(other)) == (60, 100, 0.2, [])
    assert names(other[:]) == names(stream(0, 40, 60, 23))
    assert names(other.sample(1))[0][2] == [0, 4, 0]
    other.extend(stream(1, 0, 45, 23))
    check(other.sample(100), 2, thinned=True)
    assert names(replay[:]) == names(episode(60, 5))
    assert not list(tmp_path.rglob("*.pkl"))


def test_a_copy_that_does_not_fit_changes_nothing(tmp_path):
    replay = filled(tmp_path / "storage")
    with pytest.raises(ValueError, match="max_size"):
        replay.load_state_dict(SequenceReplayBuffer(61, **OPTIONS).state_dict())
    other = SequenceReplayBuffer(60, **OPTIONS)
    other.extend(episode(5).exclude("action"))
    with pytest.raises(ValueError, match="action"):
        replay.load_state_dict(other.state_dict())
    with pytest.raises(FileExistsError, match="in use"):
        other.dumps(tmp_path)
    assert names(replay[:]) == names(stream(0, 40, 60, 23))


@pytest.mark.parametrize("count_too", [False, True])
def test_empty(count_too):
    replay = filled(prefetch=2)
    replay.sample()
    replay.empty(count_too)
    assert (len(replay), replay.write_count) == (0, 0 if count_too else 100)
    with pytest.raises(RuntimeError, match="empty"):
        replay.sample()
    assert replay.extend(stream(0, 100, 5, 23)).tolist() == [100, 101, 102, 103, 104]
    assert replay.sample()["index"].min() == 100


def edit_manifest(path, change):
    manifest = json.loads((path / "manifest.json").read_text())
    change(manifest)
    (path / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: os.truncate(path / "data.bin", 1000), "data.bin is truncated"),
        (lambda path: os.truncate(path / "counters.bin", 0), "counters.bin is truncated"),
        (lambda path: os.truncate(path / "manifest.json", 100), "manifest.* is damaged"),
        (lambda path: (path / "manifest.json").write_text("[]"), "manifest.* is damaged"),
        (lambda path: (path / "counters.bin").write_bytes(b"\xff" * 80), "counters.bin is damaged"),
        (lambda path: (path / "counters.bin").write_bytes(bytes(80)), "counters.bin is damaged"),
        (lambda path: edit_manifest(path, lambda m: m["storage"].update(max_size=9)), "checksum"),
        (lambda path: edit_manifest(path, lambda m: m.update(format_version=3)), "version 3"),
        (lambda path: (path / "manifest.json").unlink(), "manifest.json"),
        (lambda path: (path / "data.bin").unlink(), "data.bin"),
    ],
)
def test_damage_is_named_and_nothing_overwritten(damage, cause, tmp_path, capsys):
    filled(tmp_path)
    damage(tmp_path)
    before = contents(tmp_path)
    with pytest.raises((ValueError, OSError), match=cause):
        SequenceReplayBuffer.open(tmp_path)
    assert main(["inspect", str(tmp_path)]) == 1
    assert capsys.readouterr().err.startswith("error")
    assert contents(tmp_path) == before


def test_a_disk_that_is_too_small(tmp_path, monkeypatch):
    data = episode(1).set("large", torch.zeros(1, 2**20))
    needed = shutil.disk_usage(tmp_path).total * 2
    replay = SequenceReplayBuffer(needed // 2**22, length=1, path=tmp_path)
    with pytest.raises(OSError, match=r"needs \d+ bytes") as error:
        replay.extend(data)
    assert error.value.errno == errno.ENOSPC and len(replay) == 0
    del replay, error
    replay = SequenceReplayBuffer(10, length=1, path=tmp_path)  # the same path can be tried again
    replay.extend(data)
    stat = (tmp_path / "data.bin").stat()
    assert stat.st_blocks * 512 >= stat.st_size


@pytest.mark.parametrize("option", ["-f", "-v", "-n"])
def test_a_limit_is_named_and_the_path_can_be_used_again(option, tmp_path):
    data = episode(1).set("large", torch.zeros(1, 2**18))

    def create():
        SequenceReplayBuffer(200, length=1, path=tmp_path).extend(data)

    def limited():
        kind = {"-f": resource.RLIMIT_FSIZE, "-v": resource.RLIMIT_AS, "-n": resource.RLIMIT_NOFILE}[option]
        os.close(lowest_free := os.open(os.devnull, os.O_RDONLY))
        most = {"-f": 2**20, "-v": psutil.Process().memory_info().vms + 2**26, "-n": lowest_free + 2}[option]
        resource.setrlimit(kind, (most, most))
        with pytest.raises(OSError, match=f"raise `ulimit {option}`"):
            create()

    run(limited)
    create()


def test_odd_names_stay_inside_a_private_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    replay = SequenceReplayBuffer(10, length=2, stride=2, path="répertoire à moi/replay")
    monkeypatch.chdir("/")
    keys = ["../x", "a/b", ("a", "b"), "a.b", "é\n"]
    data = episode(2)
    for value, key in enumerate(keys):
        data[key] = torch.full((2, 9), value)
    replay.extend(data)
    sample = SequenceReplayBuffer.open(replay.path).sample(1)
    assert [int(sample[key].max()) for key in keys] == [0, 1, 2, 3, 4]
    assert {file.parent for file in tmp_path.rglob("*") if file.is_file()} == {replay.path}
    assert all(file.stat().st_mode & 0o077 == 0 for file in [replay.path, *replay.path.iterdir()])


def test_a_directory_with_other_files_is_refused(tmp_path):
    (tmp_path / "manifest.json").write_text("mine")
    with pytest.raises(FileExistsError):
        SequenceReplayBuffer(10, length=1, path=tmp_path)
    assert contents(tmp_path) == {"manifest.json": b"mine"}


def test_inspect(tmp_path, capsys):
    replay = filled(tmp_path)
    assert main(["inspect", str(tmp_path)]) == 0
    text = capsys.readouterr().out
    for part in (
        "60 held of 60, 100 written",
        "4 (3 ended, 1 unfinished)",
        "('next', 'pixels')",
        "health    ok",
    ):
        assert part in text
    with_log(replay, lambda log: log.next[:5].fill(10**9))
    assert main(["inspect", str(tmp_path)]) == 1
    assert "damaged: links" in capsys.readouterr().out
