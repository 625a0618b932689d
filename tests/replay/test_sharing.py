"""A replay is live in every process and thread, whatever way it got there."""

import copy
import fcntl
import gc
import multiprocessing
import os
import pickle
import shutil
import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import psutil
import pytest
import torch
import torch.distributed as dist

from tests.replay.processes import FORK, finish, run, running
from tests.replay.streams import FRAMES, MASK, check, episode, faults, frequencies, stream, with_log
from torchrl_ext import SequenceReplayBuffer


def visitor(argument, inbox, outbox):
    handles = [argument, inbox.get(), cloudpickle.loads(inbox.get()), pickle.loads(inbox.get())]
    outbox.put([len(handle) for handle in handles])
    handles.append(inbox.get())  # sent after the first write
    torch.manual_seed(0)
    outbox.put([handle.sample()["index"].tolist() for handle in handles])
    for env, handle in enumerate(handles):
        handle.extend(episode(10, 1 + env))
    handles[1].update_priority([3], [1e9])


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_every_route_gives_a_live_view(method):
    context = multiprocessing.get_context(method)
    replay = SequenceReplayBuffer(1000, length=3, stride=1, batch_size=16, alpha=1, prefetch=1)
    inbox, outbox = context.Queue(), context.Queue()
    with running(visitor, replay, inbox, outbox, context=context) as process:
        for message in (replay, cloudpickle.dumps(replay), pickle.dumps(replay)):
            inbox.put(message)
        assert outbox.get(timeout=120) == [0] * 4
        replay.extend(episode(100))
        torch.manual_seed(0)
        mine = replay.sample()["index"].tolist()
        inbox.put(replay)
        assert len({str(draw) for draw in [mine, *outbox.get(timeout=120)]}) == 6
        finish(process)
    assert len(replay) == replay.write_count == len(copy.copy(replay)) == 150
    assert frequencies(replay, 2000)[3] == 1


def write(replay, env, chunks):
    for part in stream(env, 0, chunks * 9, 31).split(9):
        replay.extend(part)


def test_threads_and_processes_race_on_a_small_ring():
    replay = SequenceReplayBuffer(120, burn_in=2, length=8, frame_stack={"pixels": FRAMES}, batch_size=32)
    with (
        running(write, replay, 0, 600) as a,
        running(write, replay, 1, 600) as b,
        ThreadPoolExecutor(3) as pool,
    ):

        def read():
            while a.is_alive() or b.is_alive():
                check(replay.sample(wait=True), 2)

        for job in [
            pool.submit(write, replay, 2, 300),
            pool.submit(write, replay, 3, 300),
            pool.submit(read),
        ]:
            job.result()
        finish(a, b)
    assert replay.write_count == 1800 * 9
    assert faults(replay) == []


def test_a_copy_that_a_writer_overtakes_is_made_again(monkeypatch):
    from torchrl_ext.replay import sampler

    replay, gather = SequenceReplayBuffer(20, length=5), sampler.gather
    replay.extend(episode(20))

    def overtaken(*args):
        monkeypatch.undo()
        replay.extend(stream(1, 0, 10, 3))
        return gather(*args)

    monkeypatch.setattr(sampler, "gather", overtaken)
    check(replay.sample(100))


def test_fork_while_the_lock_is_held():
    replay = SequenceReplayBuffer(100, length=3)
    held, release = threading.Event(), threading.Event()

    threading.Thread(target=with_log, args=(replay, lambda _: (held.set(), release.wait()))).start()
    held.wait()
    with running(write, replay, 0, 1) as child:
        child.join(0.3)
        assert replay.write_count == 0
        release.set()
        finish(child)
    assert len(replay) == 9


def test_a_forked_child_does_not_keep_a_dead_parents_lock():
    replay, orphan = SequenceReplayBuffer(100, length=3), FORK.RawValue("q")

    def fork_and_die(log):
        if not (pid := os.fork()):
            time.sleep(300)
            os._exit(0)
        orphan.value = pid
        os.kill(os.getpid(), signal.SIGKILL)

    with running(with_log, replay, fork_and_die):
        while not orphan.value:
            time.sleep(0.01)
        try:
            assert len(replay) == 0
        finally:
            os.kill(orphan.value, signal.SIGKILL)


def test_a_fork_is_a_new_source():
    replay = SequenceReplayBuffer(100, length=8)
    first, second = episode(8).split(4)
    replay.extend(first)
    run(replay.extend, second)
    assert replay.sample(200)["validity_mask"].sum(1).max() == 4


def test_a_renamed_directory_still_serves_forks_under_one_lock(tmp_path):
    replay, entered = SequenceReplayBuffer(100, length=3, path=tmp_path / "old"), FORK.Event()
    write(replay, 0, 1)
    (tmp_path / "old").rename(tmp_path / "new")
    SequenceReplayBuffer(100, length=3, path=tmp_path / "old")  # whose locks are not this replay's
    run(write, replay, 1, 1)
    with (
        running(with_log, replay, lambda _: (entered.set(), time.sleep(300))),
        open(tmp_path / "new" / "turn.lock") as mutex,
    ):
        assert entered.wait(60)
        with pytest.raises(BlockingIOError):
            fcntl.flock(mutex, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert len(SequenceReplayBuffer.open(tmp_path / "new")) == 18


def test_a_removed_directory_serves_its_handles_and_tells_their_forks():
    replay = SequenceReplayBuffer(100, length=3, batch_size=4)
    write(replay, 0, 1)
    shutil.rmtree(replay.path)
    write(replay, 1, 1)
    check(replay.sample(wait=True))

    def is_told():
        with pytest.raises(FileNotFoundError, match="removed"):
            replay.sample(wait=True)

    run(is_told)
    replay.empty()
    is_told()


def test_a_temporary_directory_goes_with_its_last_user():
    replay = SequenceReplayBuffer(100, length=3)
    path, message, go = replay.path, pickle.dumps(replay), FORK.Event()
    run(lambda: write(pickle.loads(message), 0, 1))
    assert len(SequenceReplayBuffer.open(path)) == 9
    with running(go.wait) as child:
        del replay
        assert len(pickle.loads(message)) == 9
        go.set()
        finish(child)
    assert not path.exists()
    with pytest.raises(FileNotFoundError, match="path=.*dumps"):
        pickle.loads(message)


def test_a_directory_left_by_a_kill_is_swept(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    alive = SequenceReplayBuffer(100, length=3)
    lookalike = shutil.copytree(alive.path, tmp_path / f"{alive.path.name}-copy")
    with running(lambda: [SequenceReplayBuffer(100, length=3), os.kill(os.getpid(), signal.SIGKILL)]) as child:
        child.join()
    assert len(list(tmp_path.glob("torchrl_ext-*"))) == 3
    new = SequenceReplayBuffer(100, length=3)
    assert set(tmp_path.glob("torchrl_ext-*")) == {alive.path, new.path, lookalike}


def test_a_handle_on_another_replays_files(tmp_path):
    message = pickle.dumps(SequenceReplayBuffer(100, length=3, path=tmp_path / "replay"))
    shutil.rmtree(tmp_path / "replay")
    SequenceReplayBuffer(100, length=3, path=tmp_path / "replay")
    with pytest.raises(FileNotFoundError, match="another replay.*path=.*dumps"):
        pickle.loads(message)


def test_descriptors_stay_flat():
    replay = SequenceReplayBuffer(100, length=3, batch_size=2, samples_per_insert=1)
    write(replay, 0, 1)
    gc.collect()
    before = psutil.Process().num_fds()
    kept = [pickle.loads(pickle.dumps(replay)).sample(wait=True) for _ in range(50)]
    assert psutil.Process().num_fds() == before
    check(torch.cat(kept))


def rank_main(rank, replay, store, results):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    cuda = torch.cuda.device_count() > 1
    dist.init_process_group("nccl" if cuda else "gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    device = torch.device("cuda", rank) if cuda else torch.device("cpu")
    replay = SequenceReplayBuffer.open(replay.path, device=device, prefetch=2)
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1).to(device))
    optimizer, drawn = torch.optim.Adam(model.parameters()), []
    for _ in range(20):
        sample = replay.sample(wait=True, timeout=100)
        check(sample.cpu())
        error = model(sample["observation"].float()) - sample["next", "reward"]
        optimizer.zero_grad()
        (error[..., 0].square() * sample["priority_weight"])[sample[MASK]].mean().backward()
        optimizer.step()
        replay.update_tensordict_priority(sample.set("td_error", torch.full_like(error, 0.1 * (1 + rank))))
        drawn.append(sample["index"][:, 0].tolist())
    results.put((drawn, model.module.weight.tolist()))
    dist.destroy_process_group()


def write_when_due(replay, env):
    with replay.writing(9):
        for start in range(0, 2000, 9):
            assert replay.wait_to_write(120)
            replay.extend(stream(env, start, 9, 31))


def test_two_ddp_ranks_learn_while_writers_write(tmp_path):
    replay = SequenceReplayBuffer(10_000, length=4, batch_size=8, alpha=1, samples_per_insert=2, min_size=100)
    spawn = multiprocessing.get_context("spawn")
    results = spawn.Queue()
    with (
        running(write_when_due, replay, 0) as first_writer,
        running(write_when_due, replay, 1) as second_writer,
        running(rank_main, 0, replay, tmp_path / "store", results, context=spawn) as first,
        running(rank_main, 1, replay, tmp_path / "store", results, context=spawn) as second,
    ):
        finish(first, second, first_writer, second_writer)
    (drawn_a, weights_a), (drawn_b, weights_b) = results.get(), results.get()
    assert weights_a == weights_b
    assert all(a != b for a, b in zip(drawn_a, drawn_b))
    assert max(drawn_a[0]) < 300 < max(map(max, drawn_a))
    assert set(with_log(replay, lambda log: log.tree.leaves.round(3))) == {0, 0.1, 0.2, 1}
