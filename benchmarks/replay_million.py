"""Fill a replay with a million steps of Atari's shapes and LSTM-256 state, copy it while live, and open the copy.

It needs 16 GB of temporary disk. Each frame carries its number, by which the copy's windows are checked.
"""

import shutil
import tempfile
import threading
import time
from itertools import count
from pathlib import Path

import torch

from benchmarks.replay import Workload

WORK = Workload(pixels=True)


def numbers(pixels):
    """A view of each frame's first eight bytes."""
    return pixels[..., 0, :8]


def expected(ids, ahead):
    """The numbers of the frames in these steps' stacks, as bytes. An episode's first frame fills its first stack."""
    episode, step = ids[..., None] // WORK.episode, ids[..., None] % WORK.episode + ahead
    return (episode * 10**6 + (step + torch.arange(-3, 1)).clamp(min=0))[..., None].view(torch.uint8)


def writes(replay):
    for first, chunk in zip(count(0, WORK.chunk), WORK.chunks()):
        ids = torch.arange(first, first + WORK.chunk)
        for ahead, key in enumerate(("pixels", ("next", "pixels"))):
            numbers(chunk[key])[:] = expected(ids, ahead)
        yield replay.extend(chunk.set("id", ids))


def main():
    with tempfile.TemporaryDirectory() as root:
        replay, began = WORK.ours(path=Path(root, "live")), time.perf_counter()
        writer, copied = writes(replay), threading.Event()
        while replay.write_count < 1.1 * WORK.size:
            next(writer)
        size = sum(file.stat().st_size for file in replay.path.iterdir())
        print(f"{replay.write_count:,} steps written in {time.perf_counter() - began:.0f} s")
        print(f"{len(replay):,} held in {size / 1e9:.2f} GB")

        def go_on():
            while not copied.wait(0.2):
                next(writer)

        (thread := threading.Thread(target=go_on)).start()
        shutil.copytree(replay.path, Path(root, "copy"))
        copied.set()
        thread.join()
        print(f"{replay.write_count - 1.1 * WORK.size:,.0f} more written during the copy")
        began = time.perf_counter()
        copy = type(replay).open(Path(root, "copy"))
        print(f"the copy opened in {time.perf_counter() - began:.1f} s with {len(copy):,} steps")
        for _ in range(50):
            sample = copy.sample()
            assert (sample["id"].diff()[sample["validity_mask"][:, 1:] & sample["validity_mask"][:, :-1]] == 1).all()
            for ahead, key in enumerate(("pixels", ("next", "pixels"))):
                assert torch.equal(numbers(sample[key]), expected(sample["id"], ahead))
        print(f"{50 * len(sample):,} windows of the copy are right")


if __name__ == "__main__":
    main()
