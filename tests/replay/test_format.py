"""A replay that was stored in each format version opens whole. The archives are never made again."""

import zipfile
from pathlib import Path

import torch

from torchrl_ext import SequenceReplayBuffer


def test_format_1(tmp_path):
    """It has 70 steps written to a log of 50, in episodes of 10. Frame n is filled with n, and so is state n."""
    with zipfile.ZipFile(Path(__file__).with_name("format_1.zip")) as archive:
        archive.extractall(tmp_path)
    replay = SequenceReplayBuffer.open(tmp_path)
    assert (len(replay), replay.write_count) == (50, 70)
    steps, n = replay[:], torch.arange(20, 70)
    assert torch.equal(steps["action"], n) and torch.equal(steps["next", "done"][:, 0], n % 10 == 9)
    frames = torch.stack([n - (n % 10 > 0).long(), n], 1)[..., None].expand(50, 2, 128)
    assert torch.equal(steps["pixels"].long(), frames) and torch.equal(steps["next", "pixels"][:, 1, 0].long(), n + 1)

    sample = replay.sample(2000)
    learning = sample["action"][:, 2]
    assert set(learning.tolist()) == set(range(20, 70, 2)) and (learning == 42).float().mean() > 0.4  # priority 24
    assert torch.equal(sample["state"][:, 0, 0].long(), sample["action"][:, 0])
