"""Samples on a device, and ahead of time."""

import threading
from contextlib import contextmanager

import pytest
import torch

from tests.replay.processes import run
from tests.replay.streams import FRAMES, check, stream
from torchrl_ext import SequenceReplayBuffer
from torchrl_ext.replay import sampler
from torchrl_ext.replay.transfer import StagedTransfer

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def filled(**options):
    replay = SequenceReplayBuffer(
        300,
        batch_size=8,
        burn_in=5,
        length=30,
        stride=5,
        frame_stack={"pixels": FRAMES},
        state_keys=["state"],
        **options,
    )
    for start in range(0, 400, 25):
        replay.extend(stream(0, start, 25, 90))
    torch.manual_seed(0)
    return replay


@pytest.mark.parametrize("shared", [False, True])
def test_the_staged_path_sends_the_compact_form(shared, monkeypatch):
    expected, sent = filled(share_frames=shared).sample(), []

    class Watched(StagedTransfer):
        def send(self, array, dtype):
            sent.append(array.nbytes)
            return super().send(array, dtype)

        @contextmanager
        def underway(self):
            with super().underway():
                yield
                staging = list(self.staging)
            for block in staging:  # as its next user would
                block.fill_(255)

    monkeypatch.setattr(sampler, "transfer_to", lambda device, spare: Watched(device))
    sample = filled(share_frames=shared).sample()
    assert (sample == expected).all()
    assert sum(sent) < sample["pixels"].nbytes


def test_staging_is_held_until_the_copies_have_ended():
    transfer, seen = StagedTransfer(torch.device("cpu")), []

    class Stream:
        def synchronize(self):
            seen.append(len(transfer.staging))

    transfer.stream = Stream()
    with transfer.underway():
        transfer.take(torch.arange(5).numpy(), torch.arange(2).numpy())
    assert (seen, transfer.staging) == ([1], [])


def test_every_tensor_reaches_the_device():
    sample = filled(device="meta", prefetch=1).sample()
    assert sample.device.type == "meta" and all(leaf.is_meta for leaf in sample.values(True, True))
    assert sample["pixels"].shape == (8, 35, FRAMES, 40)


def test_prefetch_gives_the_same_samples_and_survives_a_fork():
    plain = filled()
    expected = [plain.sample() for _ in range(6)]
    before = set(threading.enumerate())
    replay = filled(prefetch=2)
    for sample in expected:
        assert (replay.sample() == sample).all()
    assert len(replay.sample(3)) == 3
    run(lambda: [check(replay.sample(), 5, thinned=True) for _ in range(4)])
    replay.shutdown()
    assert set(threading.enumerate()) <= before


@needs_gpu
@pytest.mark.parametrize("shared", [False, True])
def test_cuda(shared):
    plain = filled(share_frames=shared, alpha=1)
    expected = [plain.sample() for _ in range(20)]
    replay = filled(share_frames=shared, alpha=1, device="cuda", prefetch=2)
    samples = [replay.sample() for _ in expected]
    for got, sample in zip(samples, expected):
        assert got.device.type == "cuda" and (got.cpu() == sample).all()
    replay.update_tensordict_priority(got.set("td_error", torch.rand(got.shape, device="cuda")))
    run(replay.extend, stream(1, 0, 5, 90))  # a forked writer, after CUDA was initialised
