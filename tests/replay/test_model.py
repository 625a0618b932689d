"""The replay against a plain list, over random geometries, layouts, key conventions, interleavings and damage."""

import pickle
import random
import shutil
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.replay.streams import FRAMES, check, check_crossing, faults, names, steps, with_log
from torchrl_ext import SequenceReplayBuffer
from torchrl_ext.__main__ import inspect
from torchrl_ext.replay import TransitionReplayBuffer
from torchrl_ext.replay.windows import locate

IDS, CLOCK, WORKER = (("collector", name) for name in ("traj_ids", "episode_step", "worker_id"))
FLAGS = ("done", "terminated", "truncated")


def seeded(examples):
    return settings(max_examples=examples, deadline=None, derandomize=True, database=None)


@dataclass
class Env:
    number: int
    episode: int = 0
    step: int = 0

    def run(self, dones):
        rows = []
        for done in dones:
            rows.append((self.number, self.episode, self.step, done))
            self.episode, self.step = (self.episode + 1, 0) if done else (self.episode, self.step + 1)
        return rows


writes = st.tuples(
    st.integers(0, 2),  # the env
    st.lists(st.sampled_from([False] * 6 + [True]), min_size=1, max_size=30),  # its done flags
    st.sampled_from([False] * 5 + [True]),  # whether the chunk is lost on its way
)


@seeded(250)
@given(
    size=st.integers(1, 70),
    burn_in=st.integers(0, 5),
    length=st.integers(1, 6),
    bootstrap=st.integers(0, 2),
    stride=st.integers(1, 6),
    thinned=st.booleans(),
    stacked=st.booleans(),
    shared=st.booleans(),
    clock=st.booleans(),
    script=st.lists(writes, min_size=1, max_size=20),
)
def test_against_a_list(size, burn_in, length, bootstrap, stride, thinned, stacked, shared, clock, script):
    stride = min(stride, length)
    replay = SequenceReplayBuffer(
        size,
        burn_in=burn_in,
        length=length,
        bootstrap=bootstrap,
        stride=stride,
        state_keys=["state"] if thinned else None,
        frame_stack={"pixels": FRAMES} if stacked else None,
        share_frames=shared,
    )
    handles = [replay, replay, pickle.loads(pickle.dumps(replay))]
    envs, written = [Env(i) for i in range(3)], []
    for number, dones, lost in script:
        rows = envs[number].run(dones)
        if not lost:
            chunk = steps(*zip(*rows), traj=0)  # all trajectory ids collide
            handles[number].extend(chunk if clock else chunk.exclude(("collector", "episode_step")))
            written += rows
    assert replay.write_count == len(written)
    if not written:
        return
    assert len(replay) == min(len(written), size)
    assert faults(replay) == []
    held = {row[:3]: row[3] for row in written[-len(replay) :]}
    assert [tuple(name) for name in names(replay[:])] == list(held)
    if not replay.can_sample():
        assert thinned
        return

    sample = replay.sample(64)
    check(sample, burn_in, thinned=thinned)
    for window, valid, done, cut, index in zip(
        names(sample),
        sample["validity_mask"].tolist(),
        sample["next", "done"][..., 0].tolist(),
        sample["collector", "cut"].tolist(),
        sample["index"][:, 0].tolist(),
    ):
        env, number, step = window[burn_in]
        assert written[index][:3] == (env, number, step)
        real = [column for column, flag in enumerate(valid) if flag]
        first, last = real[0], real[-1]
        assert last == len(valid) - 1 or (env, number, window[last][2] + 1) not in held
        if first and (env, number, window[first][2] - 1) in held:  # only for want of an evicted state
            assert thinned and len(held) < len(written)
        ended = held[tuple(window[last])]
        assert done == [c == first - 1 or (c == last and (ended or c < len(valid) - 1)) for c in range(len(valid))]
        assert cut == [flag and not (c == last and ended) for c, flag in enumerate(done)]

    if not thinned or len(held) == len(written):
        windows = with_log(replay, lambda log: locate(log, log.tree.leaves.nonzero()[0]))
        assert len(torch.from_numpy(windows.slots[:, burn_in : burn_in + length]).unique()) == len(held)


def rolled_out(rng, envs, length):
    """`[envs, time]` steps, and what each step is followed by in its env."""
    rows = [Env(env).run([rng.random() < 0.15 for _ in range(length)]) for env in range(envs)]
    data = torch.stack([steps(*zip(*row)) for row in rows])
    return data, {row[i][:3]: row[i + 1][:3] for row in rows for i in range(length - 1)}


def in_convention(data, convention):
    """The same steps, with the keys that some kind of user has. "observation" stays, or moves to "seen"."""
    data, (env, number, step) = data.clone(), data["observation"].long().unbind(-1)
    if convention == "ours":
        return data.set(WORKER, env)
    ids, data = data[IDS], data.exclude("collector")
    if convention in ("root ids", "episode", "root done"):
        data = data.exclude("is_init").set("traj_ids" if convention == "root ids" else "episode", ids)
    if convention == "root done":
        data = data.update(data["next"].select(*FLAGS)).exclude(*(("next", flag) for flag in FLAGS))
    elif convention == "counted episodes":
        data["episode"] = number
    elif convention == "step count":
        data["step_count"], data["next", "step_count"] = step[..., None], step[..., None] + 1
    elif convention == "versions":
        data[IDS], data["policy_version"] = ids, torch.arange(data.shape[-1]).expand(data.shape)
        data["next", "policy_version"] = data["policy_version"]
    elif convention == "overwritten state":
        data[IDS], data["belief"], data["next", "belief"] = ids, *torch.rand(2, *data.shape, 2)
    elif convention == "only next":
        data = data.set(IDS, ids).rename_key_("observation", "seen").exclude("pixels", "wide", "state")
    return data


def write_in_layout(replay, data, layout, width):
    chunks = data.split(width, 1)
    if layout == "add":
        for step in data.unbind(1):
            replay.add(step)
    elif layout == "envs per step":
        for step in data.unbind(1):
            replay.extend(step)
    elif layout == "one row":
        replay.extend(torch.cat([chunk.reshape(-1) for chunk in chunks]))
    elif layout == "stack":
        replay.extend(torch.stack(chunks))
    else:
        for chunk in chunks:
            if layout == "flat":
                chunk = chunk.reshape(-1)
            elif layout != "rows":
                chunk = chunk.permute(1, 0).clone()
            replay.extend(chunk.refine_names("time", None) if layout == "named time first" else chunk)


CONVENTIONS = ["ours", "root ids", "episode", "root done", "counted episodes", "step count", "versions"]
CONVENTIONS += ["overwritten state", "only next", "observations alone"]
PLAIN_LAYOUTS = ["rows", "add", "named time first"]


@seeded(200)
@given(
    convention=st.sampled_from(CONVENTIONS),
    layout=st.sampled_from([*PLAIN_LAYOUTS, "flat", "one row", "stack", "time first", "envs per step"]),
    crosses=st.booleans(),
    envs=st.integers(1, 4),
    width=st.sampled_from([1, 2, 4, 12]),
    size=st.sampled_from([30, 100]),
    moved=st.booleans(),
    rng=st.integers().map(random.Random),
)
def test_layouts_and_conventions(convention, layout, crosses, envs, width, size, moved, rng):
    """Windows are never spliced. They are whole, unless the batch is refused or does not say which env is which."""
    data, successor = rolled_out(rng, envs, 24)
    crosses &= layout in PLAIN_LAYOUTS or convention == "ours"  # a first flat batch can hide a change of env
    options = {"length": 3, "stride": 1, "frame_stack": {"pixels": FRAMES}}
    replay = SequenceReplayBuffer(size, cross_episodes=crosses and not moved, **options)
    try:
        write_in_layout(replay, in_convention(data, convention), layout, width)
    except ValueError as error:
        assert layout not in PLAIN_LAYOUTS and convention not in ("ours", "root ids", "versions", "only next")
        assert "Nothing shows" in str(error)
        return
    if moved:
        old, replay = replay, SequenceReplayBuffer(size, cross_episodes=crosses, **options)
        for start in range(0, len(old), 17):
            replay.extend(old[start : start + 17])
    key = "seen" if convention == "only next" else "observation"
    held = {tuple(name) for name in replay[key].long().tolist()}
    assert len(held) == min(size, 24 * envs) and faults(replay) == []

    expected = set()
    for name in held:
        window = [name]
        while len(window) < 3 and (after := successor.get(window[-1])) in held and (crosses or after[2]):
            window.append(after)
        if len(window) == 3 or not crosses:
            expected.add(tuple(window))
    sample = replay.sample(1500)
    drawn = zip(sample[key].long().tolist(), sample["validity_mask"].sum(1).tolist())
    found = {tuple(map(tuple, window[:count])) for window, count in drawn}
    if layout in PLAIN_LAYOUTS or convention in ("ours", "root ids", "versions", "overwritten state", "only next"):
        assert found == expected
    else:
        assert found <= {window[:count] for window in expected for count in (1, 2, 3)}


def spoil(file, earlier, how, rng):
    content = bytearray(file.read_bytes())
    start = rng.randrange(len(content))
    stop = min(start + rng.choice([8, 100, 4096]), len(content))
    if how == "bit":
        content[start] ^= 1 << rng.randrange(8)
    elif how == "zeros":
        content[start:stop] = bytes(stop - start)
    elif how == "noise":
        content[start:stop] = rng.randbytes(stop - start)
    elif how == "stale":
        content[start:stop] = earlier.read_bytes().ljust(len(content), b"\0")[start:stop]
    else:
        content = content[:start] if how == "short" else earlier.read_bytes()
    file.write_bytes(content)


@seeded(150)
@given(
    kind=st.sampled_from(["windows", "thinned", "crossing", "transitions"]),
    damages=st.lists(st.sampled_from(["bit", "zeros", "noise", "stale", "short", "old"]), min_size=1, max_size=3),
    loads=st.booleans(),
    rng=st.integers().map(random.Random),
)
def test_damage(kind, damages, loads, rng):
    """Whatever opens serves only true steps, has said what it lacks, and can be written to."""

    def make(**options):
        options |= {"alpha": 1, "frame_stack": {"pixels": FRAMES}}
        if kind == "transitions":
            return TransitionReplayBuffer(60, 3, 1.0, **options)
        options |= {"state_keys": ["state"] if kind == "thinned" else None, "cross_episodes": kind == "crossing"}
        return SequenceReplayBuffer(60, burn_in=2, length=3, share_frames=loads, **options)

    data, replay = rolled_out(rng, 2, 70)[0], make()
    with tempfile.TemporaryDirectory() as root, warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for name, part in zip(("earlier", "copy"), data[:, :50].split(rng.choice([25, 40, 48]), 1)):
            for chunk in part.split(6, 1):
                replay.extend(chunk)
            shutil.copytree(replay.path, Path(root, name))
        for how in damages:
            file = rng.choice([Path(root, "copy", "data.bin"), rng.choice(sorted(Path(root, "copy").glob("*.bin")))])
            if file.stat().st_size:
                spoil(file, Path(root, "earlier", file.name), how, rng)
        try:
            found = inspect(Path(root, "copy"))
            if loads:
                (copy := make()).loads(Path(root, "copy"))
            else:
                copy = type(replay).open(Path(root, "copy"))
        except ValueError as error:
            assert "damaged" in str(error)
            return
        whole = names(copy[:]) == names(replay[:])
        assert whole or (found and any("dropped" in str(warning.message) for warning in said))
        for _ in range(2):
            assert faults(copy) == []
            held = copy[:]
            expected = steps(*held["observation"].long().unbind(-1), held["next", "done"][:, 0])
            assert len(held) == len(copy) and (held == expected.select(*held.keys(True, True))).all()
            if copy.can_sample() and kind == "transitions":
                sample = copy.sample(200)
                ahead = sample["next", "observation"] - sample["observation"]
                assert not ahead[:, :2].any() and torch.equal(ahead[:, 2:].long(), sample["steps_to_next_obs"])
            elif copy.can_sample() and kind == "crossing":
                check_crossing(copy.sample(200))
            elif copy.can_sample():
                check(copy.sample(200), 2, thinned=kind == "thinned")
            copy.extend(data[:, 50:65])
