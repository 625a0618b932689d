"""Handlers that interrupt the learner or an env, and envs that use signals themselves."""

import gc
import multiprocessing
import os
import signal
import threading
import time
from functools import partial

import gymnasium
import pytest
import torch
from torchrl.data import LazyTensorStorage, RandomSampler, TensorDictReplayBuffer

from tests.collectors import world
from tests.collectors.parents import script, when_reached
from tests.collectors.world import Count, counts, policy, take, until
from torchrl_ext import Collector, MultiSyncCollector, SequenceReplayBuffer
from torchrl_ext import _signals as signals
from torchrl_ext.replay.store.directory import locked


class SignallingSampler(RandomSampler):
    def sample(self, *args):
        time.sleep(0.1)  # for a write to begin, and wait for this call
        signal.raise_signal(signal.SIGUSR1)
        return super().sample(*args)


@pytest.mark.parametrize("call", ["state_dict", "pause", "shutdown"])
@pytest.mark.parametrize("kind", ["stock", "sequences"])
def test_a_handler_is_served_in_the_middle_of_a_call_to_the_replay(kind, call, handle):
    if kind == "stock":
        replay = TensorDictReplayBuffer(storage=LazyTensorStorage(10**5), sampler=SignallingSampler(), batch_size=2)
        learn = replay.sample
    else:
        replay = SequenceReplayBuffer(10**5, length=2)
        learn = partial(locked(lambda _: (time.sleep(0.1), signal.raise_signal(signal.SIGUSR1))), replay.storage)
    served = []

    def handler(*_):
        if call == "pause":
            with collector.pause():
                served.append(len(replay))
        else:
            served.append(getattr(collector, call)())

    handle(signal.SIGUSR1, handler)
    envs = counts(1, on_step=world.pause(0.001))
    with MultiSyncCollector(envs, policy(), frames_per_batch=4, replay_buffer=replay) as collector:
        collector.start()
        until(lambda: len(replay))
        learn()
    until(lambda: len(replay) == collector.stats()["frames"])
    assert len(served) == 1
    assert replay[:]["observation"].tolist() == [step[0] for step in world.plain_loop(Count(), len(replay))]


def test_a_running_collector_may_be_garbage_collected_inside_a_call_to_the_replay():
    replay = SequenceReplayBuffer(10**4, length=2)
    held = [MultiSyncCollector(counts(1), frames_per_batch=4, replay_buffer=replay, postproc=lambda batch: batch)]
    held[0].start()
    until(lambda: len(replay))
    locked(lambda _: (time.sleep(0.1), held.clear(), gc.collect()))(replay.storage)
    until(lambda: not any(thread.name == "torchrl_ext shutdown" for thread in threading.enumerate()))
    assert not multiprocessing.active_children()


def test_a_handler_can_checkpoint_while_an_env_hangs_in_the_caller(handle, monkeypatch, tmp_path):
    monkeypatch.setattr(signals, "_PATIENCE_S", 0.1)
    gate, states = tmp_path / "gate", []

    def handler(*_):
        states.append(collector.state_dict())
        with pytest.raises(RuntimeError, match="inside its own env"):
            collector.set_seed(0)
        gate.touch()

    handle(signal.SIGTERM, handler)
    env = Count(on_step=world.hold(gate, lambda env: env.steps == 6))
    with Collector(env, policy(), frames_per_batch=4) as collector:
        when_reached(gate, partial(os.kill, os.getpid(), signal.SIGTERM))
        batches = take(collector, 3)
    assert [state["frames"] for state in states] == [4]
    assert torch.cat(batches)["observation"].tolist() == [step[0] for step in world.plain_loop(Count(), 12)]


def test_shutdown_gives_up_on_an_env_that_hangs_in_the_collectors_thread(tmp_path):
    gate, replay = tmp_path / "gate", SequenceReplayBuffer(100, length=2)
    env = gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), world.hold(gate, lambda reward: True))
    collector = Collector(env, frames_per_batch=4, replay_buffer=replay)
    collector.start()
    when_reached(gate, partial(collector.shutdown, timeout=0.1)).join()
    assert collector.closed
    gate.touch()
    until(lambda: not any(thread.name == "torchrl_ext collector" for thread in threading.enumerate()))


def test_an_env_in_the_caller_has_its_own_timer_and_children(tmp_path):
    body = """
        from torchrl_ext import _signals

        def ring(*_):
            raise TimeoutError

        def call_tools(env):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.01)
                time.sleep(30)
            except TimeoutError:
                tool = multiprocessing.get_context("fork").Process(target=time.sleep, args=(30,))
                tool.start()
                time.sleep(0.2)
                tool.terminate()
                tool.join()
                codes.append(tool.exitcode)

        codes, _signals._PATIENCE_S = [], 1000
        signal.signal(signal.SIGALRM, ring)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
        Collector(Count(on_step=call_tools), frames_per_batch=2).next()
        assert codes == [7, 7]
    """
    script(body, tmp_path)


def test_a_signal_to_the_job_spares_what_an_env_has_forked_and_one_from_the_env_does_not(tmp_path):
    body = """
        class Simulated(Count):
            def launch(self):
                self.simulator = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
                self.simulator.start()
                time.sleep(0.3)

            def end(self):
                alive = self.simulator.is_alive()
                self.simulator.terminate()
                self.simulator.join()
                return alive, self.simulator.exitcode

        with MultiSyncCollector([Simulated], frames_per_batch=2) as collector:
            collector.call_env("launch")
            server = psutil.Process(multiprocessing.active_children()[0].pid).parent()
            for process in (server, *server.children(recursive=True)):
                process.terminate()
            time.sleep(1)
            assert collector.call_env("end") == [(True, -signal.SIGTERM)]
    """
    script(body, tmp_path)


def test_a_parent_with_many_files_and_a_fatal_sigpipe_outlives_a_worker(tmp_path):
    body = """
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_NOFILE, (2000, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        files = [open(os.devnull) for _ in range(1100)]
        with MultiSyncCollector(counts(1), frames_per_batch=2, on_failure="restart") as collector:
            for call in (collector.next, collector.state_dict):
                collector.next()
                (worker,) = multiprocessing.active_children()
                worker.kill()
                worker.join()
                call()
            assert collector.stats()["restarts"] == 2
    """
    script(body, tmp_path)


def test_a_long_request_that_ctrl_c_leaves_half_sent_is_no_timeout(handle, monkeypatch):
    handle(signal.SIGINT, signal.default_int_handler)
    ballast = bytes(20 << 20)
    with MultiSyncCollector(counts(1), frames_per_batch=2, timeout=0.5) as collector:
        (worker,) = collector._pool.handles
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(worker, "receive", partial(signal.raise_signal, signal.SIGINT))
            collector.update_envs(lambda env: ballast and None)
        time.sleep(1)
        assert collector.next().shape == (1, 2)


def test_a_learner_that_keeps_the_gil_does_not_hide_a_hung_env(tmp_path):
    envs, replay = counts(1, on_step=world.hold(tmp_path / "gate", lambda env: True)), SequenceReplayBuffer(9, length=2)
    with MultiSyncCollector(envs, frames_per_batch=2, replay_buffer=replay, timeout=0.3) as collector:
        collector.start()
        with pytest.raises(RuntimeError, match="timed out"):
            for _ in range(100):
                sum(range(20_000_000))
                time.sleep(0.05)
                collector.stats()
