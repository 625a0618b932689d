"""The replay against a plain list, over random geometries, chunkings and interleavings."""

import pickle
from dataclasses import dataclass

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.replay.streams import FRAMES, check, faults, names, steps, with_log
from torchrl_ext import SequenceReplayBuffer
from torchrl_ext.replay.windows import locate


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


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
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
    assert 0 < len(replay) <= size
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
