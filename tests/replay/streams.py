"""Self-checking data: every value of a step follows from its env, episode and step number."""

import numpy as np
import torch
from tensordict import TensorDict

from torchrl_ext.replay.store import recovery
from torchrl_ext.replay.store.directory import locked

MASK = ("collector", "mask")
FRAMES = 3


def stack_of(code, step):
    """The last FRAMES frames of 40 numbers each; an episode starts with its first frame repeated."""
    times = (step[..., None] + torch.arange(1 - FRAMES, 1)).clamp(min=0)
    return (code[..., None] * 1000 + times)[..., None] + torch.arange(40) * 7


def steps(env, episode, step, done, *, traj=None):
    env, episode, step, done = torch.broadcast_tensors(*map(torch.as_tensor, (env, episode, step, done)))
    code = env * 100_000 + episode

    def seen(step):
        return {
            "observation": torch.stack([env, episode, step], -1).double(),
            "pixels": stack_of(code, step),
            "wide": stack_of(code, step)[..., -1, :] + 1,
            "state": torch.stack([code, step], -1).double(),
        }

    flag = done[..., None]
    return TensorDict(
        {
            **seen(step),
            "action": code + step,
            "is_init": step[..., None] == 0,
            "collector": {"traj_ids": code if traj is None else code * 0 + traj, "episode_step": step},
            "next": {
                **seen(step + 1),
                "reward": step[..., None] + 1.0,
                "done": flag.clone(),
                "terminated": flag.clone(),
                "truncated": flag & False,
            },
        },
        step.shape,
    ).clone()


def episode(length, env=0, number=0, *, done=True, **kwargs):
    step = torch.arange(length)
    return steps(env, number, step, (step == length - 1) & done, **kwargs)


def stream(env, start, count, period):
    """Steps `start` to `start + count` of an env whose episodes all last `period` steps."""
    time = torch.arange(start, start + count)
    return steps(env, time // period, time % period, time % period == period - 1)


def names(data):
    """(env, episode, step) of each step, as nested lists."""
    return data["observation"].long().tolist()


def check(sample, burn_in=0, *, thinned=False):
    """Assert that each window is consecutive steps of one episode, with every value right."""
    valid = sample["validity_mask"]
    assert valid[:, burn_in].all()
    env, number, step = sample["observation"].long().unbind(-1)
    column = torch.arange(valid.shape[1])
    first = valid.int().argmax(1, keepdim=True)
    assert (valid == ((column >= first) & (column < first + valid.sum(1, keepdim=True)))).all()
    for name in (env, number, step - column):
        assert (name == name.gather(1, first))[valid].all(), "spliced window"
    expected = steps(env, number, step, False)
    for key in ("observation", "pixels", "wide", "state"):
        for side in (key, ("next", key)):
            want = expected[side]
            if key == "state" and thinned:
                want = want[torch.arange(len(want)), first[:, 0]][:, None].expand_as(want)
            assert torch.equal(sample[side][valid], want[valid]), side
    assert torch.equal(sample["action"], expected["action"])
    assert torch.equal(sample["next", "reward"], expected["next", "reward"] * valid[..., None])


def check_crossing(sample, period=None):
    """Assert that each window is full, and is one env's steps without a gap, with the true flags."""
    env, number, step = sample["observation"].long().unbind(-1)
    done = sample["next", "done"][..., 0]
    assert sample["validity_mask"].all() and not sample["collector", "cut"].any() and (env == env[:, :1]).all()
    assert torch.equal(number[:, 1:], number[:, :-1] + done[:, :-1])
    assert torch.equal(step[:, 1:], (step[:, :-1] + 1) * ~done[:, :-1])
    assert torch.equal(sample["is_init"][..., 0], step == 0)
    assert period is None or torch.equal(done, step == period - 1)
    assert torch.equal(sample["next", "pixels"], steps(env, number, step, False)["next", "pixels"])


def frequencies(replay, draws=20_000):
    """How often each id was drawn, as a share."""
    ids = torch.cat([replay.sample(2000)["index"][:, 0] for _ in range(draws // 2000)])
    return np.bincount(ids) / len(ids)


def with_log(replay, action):
    """`action(log)`, under the lock."""
    return locked(lambda storage: action(storage.sound_log()))(replay.storage)


def faults(replay):
    return with_log(replay, recovery.faults)
