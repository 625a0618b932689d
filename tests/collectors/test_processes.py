"""Signals, threads, limits and unusual parents."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from functools import partial

import psutil
import pytest
import tensordict.nn
import torch
from tensordict.nn import TensorDictModule

from tests.collectors import world
from tests.collectors.parents import ROOT, script, when_reached
from tests.collectors.world import Count, counts, policy, take, until
from torchrl_ext import Collector, MultiSyncCollector, SequenceReplayBuffer, WorkerError, _os
from torchrl_ext import _signals as signals


def test_signals_at_random_moments():
    command = [sys.executable, "-m", "benchmarks.soak_signals", "--rounds", "10", "--seconds", "0.3"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, start_new_session=True)
    assert result.returncode == 0 and "'interrupts'" in result.stdout, result.stderr[-3000:]


def test_a_job_is_signalled_suspended_and_loses_its_server_under_a_long_tmpdir(tmp_path):
    (long := tmp_path / ("long" * 40)).mkdir()
    body = """
        import subprocess
        caught, batches = [], []
        with MultiSyncCollector(counts(2, on_step=pause(0.05)), policy(), frames_per_batch=4, timeout=1) as collector:
            workers = [child.pid for child in multiprocessing.active_children()]
            job = [psutil.Process(workers[0]).ppid(), *workers, os.getpid()]
            for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
                signal.signal(number, lambda *_: caught.append(collector.state_dict()["frames"]))
                os.killpg(0, number)
                for pid in job:
                    os.kill(pid, number)
                batches += take(collector, 1)
            pids = " ".join(map(str, job))
            with subprocess.Popen(["sh", "-c", f"sleep 0.1; kill -STOP {pids}; sleep 1.6; kill -CONT {pids}"]):
                batches += take(collector, 6)
            os.kill(job[0], signal.SIGKILL)
            try:
                take(collector, 100)
                sys.exit("no error")
            except WorkerError:
                pass
        assert len(caught) == 6
        assert_nothing_lost(batches)
        assert MultiSyncCollector(counts(1), frames_per_batch=2).next().shape == (1, 2)
    """
    script(body, tmp_path, TMPDIR=str(long))


def test_each_limit_works_or_says_what_to_change_and_leaves_no_worker(tmp_path):
    body = """
        def attempt(limit, value, workers=1, frames=4, env=Count):
            earlier = resource.getrlimit(limit)
            resource.setrlimit(limit, (value, earlier[1]))
            try:
                with MultiSyncCollector([env] * workers, marker(), frames_per_batch=frames) as collector:
                    collector.next(), collector.state_dict()
                return "worked"
            except Exception as error:
                return str(error)
            finally:
                resource.setrlimit(limit, earlier)
                assert not multiprocessing.active_children()

        assert attempt(resource.RLIMIT_FSIZE, 50 << 20) == "worked"
        assert "ulimit -f" in attempt(resource.RLIMIT_FSIZE, 1 << 20)
        assert "ulimit -f" in attempt(resource.RLIMIT_FSIZE, 50 << 20, frames=1 << 20)
        for spare in (1, 3, 6, 9, 14, 20):
            assert "ulimit -n" in (text := attempt(resource.RLIMIT_NOFILE, psutil.Process().num_fds() + spare, 8)), text
        assert "ulimit -v" in (text := attempt(resource.RLIMIT_AS, 1 << 44, env=lambda: os._exit(1))), text
        room = psutil.Process().memory_info().vms + (100 << 20)
        assert "ulimit -v" in (text := attempt(resource.RLIMIT_AS, room, frames=1 << 22)), text
    """
    script(body, tmp_path)


def collect_once():
    with MultiSyncCollector(counts(1), policy(), frames_per_batch=6) as collector:
        world.assert_nothing_lost(take(collector, 2))


def test_a_forked_daemon_makes_its_own_collector_and_leaves_its_parents_alone():
    def child():
        for call in (collector.next, collector.stats, collector.update_policy_weights_):
            with pytest.raises(RuntimeError, match="only in the process that made it"):
                call()
        collector.shutdown()
        collect_once()

    with MultiSyncCollector(counts(1), policy(), frames_per_batch=4) as collector:
        batches = take(collector, 1)
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        process.join()
        assert process.exitcode == 0
        world.assert_nothing_lost(batches + take(collector, 1))


def test_hundreds_of_shared_tensors():
    tensors = [torch.full((1,), i).share_memory_() for i in range(270)]
    with MultiSyncCollector([lambda: Count(int(sum(tensors)))], frames_per_batch=1) as collector:
        assert collector.next()["observation"][0, 0, 0] == sum(range(270))


@pytest.mark.skipif(not hasattr(signal, "SIGRTMIN"), reason="needs real-time signals")
def test_a_signal_without_a_name_is_given_by_its_number():
    with MultiSyncCollector(counts(1), policy(), frames_per_batch=4) as collector:
        os.kill(collector.get_distant_attr("env.pid")[0], signal.SIGRTMIN + 1)
        with pytest.raises(WorkerError, match=f"killed by signal {signal.SIGRTMIN + 1}"):
            take(collector, 2)


def test_on_the_facilities_of_other_systems(monkeypatch, tmp_path):
    """Temporary files for shared memory, written blocks for reserved ones, and a server that has imported nothing."""
    monkeypatch.setattr(_os, "LINUX", False)
    replay = SequenceReplayBuffer(100, length=2, path=tmp_path / "replay")
    with MultiSyncCollector(counts(1), policy(), frames_per_batch=8, replay_buffer=replay) as collector:
        take(collector, 2)
    assert replay[:]["observation"].tolist() == [step[0] for step in world.plain_loop(Count(), 16)]
    body = """
        from torchrl_ext.collectors.backends import launch
        launch.FORKS_AFTER_IMPORTS = False
        with MultiSyncCollector(counts(1), policy(), frames_per_batch=6) as collector:
            server = psutil.Process(multiprocessing.active_children()[0].pid).parent()
            assert not any("torch" in area.path.rpartition("/")[2][:8] for area in server.memory_maps())
            assert_nothing_lost(take(collector, 2))
    """
    script(body, tmp_path)


@pytest.mark.parametrize("cls", [partial(MultiSyncCollector, num_workers=1), Collector])
def test_ctrl_c_in_a_step_and_in_postproc_loses_nothing(cls, handle):
    handle(signal.SIGINT, signal.default_int_handler)
    parent, calls = os.getpid(), iter(range(99))

    def postproc(batch):
        if (call := next(calls)) == 1:
            signal.raise_signal(signal.SIGINT)
        elif call == 2:
            raise KeyboardInterrupt  # as the second Ctrl-C does
        return batch

    make = partial(Count, on_step=lambda env: env.steps == 1 and os.kill(parent, signal.SIGINT))
    batches, interrupts = [], 0
    with cls(make, policy(), frames_per_batch=4, postproc=postproc) as collector:
        while len(batches) < 5:
            try:
                batches.append(collector.next().reshape(1, 4).refine_names(None, "time"))
            except KeyboardInterrupt:
                interrupts += 1
        assert collector.stats()["frames"] == 20
    assert interrupts in (2, 3) and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    world.assert_nothing_lost(batches)


def test_ctrl_c_reaches_an_env_that_hangs_in_the_caller(handle, monkeypatch, tmp_path):
    handle(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(signals, "_PATIENCE_S", 0.1)
    gate = tmp_path / "gate"
    with Collector(Count(on_step=world.hold(gate, lambda env: env.steps == 2)), frames_per_batch=4) as collector:
        when_reached(gate, partial(os.kill, os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            collector.next()
        gate.touch()
        batch = collector.next()
    assert batch["collector", "episode_step"].tolist() == [0, 1, 0, 0] and batch[world.CUT].tolist() == [0, 1, 0, 0]


def test_ctrl_c_in_a_request_keeps_later_answers_in_step(handle, tmp_path):
    handle(signal.SIGINT, signal.default_int_handler)
    gate = tmp_path / "gate"
    with MultiSyncCollector(counts(1), frames_per_batch=4) as collector:
        when_reached(gate, partial(os.kill, os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            collector.update_envs(world.hold(gate, lambda env: True))
        gate.touch()
        assert collector.get_distant_attr("env.tag") == [1]


@pytest.mark.parametrize("source", ["handler", "thread"])
@pytest.mark.parametrize("call", ["state_dict", "update_policy_weights_", "stats", "next", "shutdown"])
def test_a_call_while_the_loop_waits_is_served_or_refused(call, source, handle, tmp_path):
    gate, results = tmp_path / "gate", []
    envs = counts(1, on_step=world.hold(gate, lambda env: env.steps == 2))

    def act(*_):
        if call != "shutdown":
            gate.touch()
        try:
            results.append(getattr(collector, call)())
        except RuntimeError as error:
            results.append(error)

    handle(signal.SIGUSR1, act)
    with MultiSyncCollector(envs, policy(), frames_per_batch=4) as collector:
        thread = when_reached(gate, act if source == "thread" else partial(os.kill, os.getpid(), signal.SIGUSR1))
        if call == "shutdown":
            with pytest.raises(RuntimeError, match="the collector has been shut down"):
                collector.next()
            thread.join()
            assert collector.closed and not multiprocessing.active_children()
            return
        batches = take(collector, 1)
        thread.join()
        if call == "next" and source == "thread":
            batches = sorted([*batches, results[0]], key=lambda batch: batch["observation"][0, 0, 1:3].tolist())
        world.assert_nothing_lost(batches + take(collector, 1))
    (result,) = results
    assert isinstance(result, RuntimeError) == (call == "next" and source == "handler")


@pytest.mark.parametrize("when", ["between batches", "in its policy"])
@pytest.mark.parametrize("on_failure", ["raise", "restart"])
def test_a_frozen_worker_times_out_and_holds_no_update_up(when, on_failure, tmp_path):
    def act(observation):
        if when == "in its policy" and observation[2] == 3 and not (tmp_path / "once").exists():
            (tmp_path / "once").touch()
            os.kill(os.getpid(), signal.SIGSTOP)
        return world.choose(observation)

    actor = TensorDictModule(act, ["observation"], ["action"])
    with MultiSyncCollector(counts(1), actor, frames_per_batch=2, timeout=0.5, on_failure=on_failure) as collector:
        collector.next()
        if when == "between batches":
            os.kill(multiprocessing.active_children()[0].pid, signal.SIGSTOP)
        collector.update_policy_weights_({})
        if on_failure == "raise":
            with pytest.raises(WorkerError, match="timed out after 0.5 s"):
                take(collector, 2)
        else:
            take(collector, 2)
            assert collector.stats()["restarts"] == 1


def test_a_signal_to_one_worker_alone_ends_it():
    with MultiSyncCollector(counts(1), frames_per_batch=2) as collector:
        multiprocessing.active_children()[0].terminate()
        with pytest.raises(WorkerError, match="SIGTERM"):
            take(collector, 10**6)


def test_a_write_that_can_never_succeed_is_an_error_for_the_caller_and_the_learner():
    replay = SequenceReplayBuffer(1000, length=2, batch_size=2, frame_stack={"misspelt": 4}, samples_per_insert=1)
    with MultiSyncCollector(counts(1), frames_per_batch=8, replay_buffer=replay, on_failure="restart") as collector:
        collector.start()
        with pytest.raises(RuntimeError, match="misspelt"):
            replay.sample(wait=True)
        with pytest.raises(WorkerError, match="misspelt"):
            collector.stats()


def test_a_pause_holds_other_learners_to_their_pace():
    replay = SequenceReplayBuffer(5000, length=4, batch_size=8, samples_per_insert=1, min_size=16)
    outcomes = []

    def learn():
        try:
            for _ in range(50):
                replay.sample(wait=True, timeout=0.3)
        except TimeoutError as error:
            outcomes.append(error)

    with MultiSyncCollector(counts(1), frames_per_batch=8, replay_buffer=replay) as collector:
        collector.start()
        replay.sample(wait=True)
        with collector.pause():
            (thread := threading.Thread(target=learn)).start()
            thread.join()
        assert outcomes and len(replay.sample(wait=True)) == 8


def test_a_batch_larger_than_memory_is_refused_although_each_row_fits():
    with pytest.raises(MemoryError, match=r"needs [\d,]+ bytes.*frames_per_batch"):
        MultiSyncCollector(counts(4), frames_per_batch=_os.memory_bytes() // 60, backend="inline")


@pytest.mark.parametrize("backend", ["process", "inline"])
def test_a_batch_under_inference_mode_changes_nothing_later(backend):
    marker = world.marker(size=1 << 18)
    with torch.inference_mode():
        collector = MultiSyncCollector(counts(1), marker, frames_per_batch=2, backend=backend)
    with collector:
        for i in range(6):
            for tensor in marker.state_dict().values():
                tensor.fill_(i)
            with torch.inference_mode(i % 3 == 0):
                assert collector.next()["marks"].unique().tolist() == [i]


def test_workers_have_the_callers_global_options_each_time():
    class Shows(Count):
        options = property(lambda _: (tensordict.nn.composite_lp_aggregate(), tensordict.list_to_stack()))

    for value in (True, False):
        with tensordict.nn.set_composite_lp_aggregate(value), tensordict.set_list_to_stack(not value):
            with MultiSyncCollector([Shows], frames_per_batch=1) as collector:
                assert collector.get_distant_attr("env.options") == [(value, not value)]


def test_frames_never_go_backwards():
    replay, interval = SequenceReplayBuffer(50_000, length=4), sys.getswitchinterval()
    with MultiSyncCollector(counts(1), frames_per_batch=4, replay_buffer=replay, reset_at_each_iter=True) as collector:
        sys.setswitchinterval(1e-5)
        try:
            collector.start()
            seen = [0]
            while seen[-1] < 1500:
                seen.append(collector.stats("aggregate")["frames"])
        finally:
            sys.setswitchinterval(interval)
    assert seen == sorted(seen)


def test_a_closed_collector_holds_no_files_threads_or_shared_memory():
    def held():
        own = psutil.Process()
        return own.num_fds(), threading.active_count(), sum("torchrl_ext-" in area.path for area in own.memory_maps())

    collect_once()
    gc.collect()
    before = held()
    with MultiSyncCollector(counts(3), world.marker(), frames_per_batch=6, timeout=5) as collector:
        batch = collector.next()
    until(lambda: all(now <= then for now, then in zip(held(), before)), 5)
    assert collector.stats()["frames"] == batch.numel()


def test_a_worker_frees_the_locks_that_its_env_has_made():
    def make():
        env = Count()
        world.lock = multiprocessing.get_context("spawn").Lock()  # which outlives the env
        env.lock_file = f"/dev/shm/sem.{world.lock._semlock.name[1:]}"
        return env

    with MultiSyncCollector([make], frames_per_batch=2) as collector:
        assert os.path.exists(file := collector.getattr_env("lock_file"))
    assert not os.path.exists(file)
