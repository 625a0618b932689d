"""Failures of envs, workers and the parent, with real processes."""

import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.envs import GymWrapper, ParallelEnv

from tests.collectors import world
from tests.collectors.world import IDS, MASK, Count, counts, hold, policy, take, until
from torchrl_ext import MultiSyncCollector, WaitResetCollector, WorkerError
from torchrl_ext.collectors.parent import timeouts

both = pytest.mark.parametrize("cls", [MultiSyncCollector, WaitResetCollector])


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")
        self.lock = threading.Lock()


def explode(*_):
    raise Unpicklable("boom", "bang")


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@both
@pytest.mark.parametrize("phase", ["constructor", "reset", "step", "policy"])
def test_an_exception_arrives_with_its_worker_phase_and_traceback(cls, phase):
    broken = {
        "constructor": explode,
        "reset": partial(Count, on_reset=explode),
        "step": partial(Count, on_step=explode),
    }
    policies = [policy(), TensorDictModule(explode, ["observation"], ["action"]) if phase == "policy" else policy()]
    with pytest.raises(WorkerError, match=f"(?s)worker 1 .* {phase}: .*boom bang.*Traceback.*in explode") as caught:
        for _ in cls([Count, broken.get(phase, Count)], policies, frames_per_batch=8):
            pass
    assert (caught.value.worker, caught.value.phase) == (1, phase)
    assert not multiprocessing.active_children()


def test_inline_keeps_the_original_exception():
    with pytest.raises(WorkerError) as caught:
        take(MultiSyncCollector([partial(Count, on_step=explode)], frames_per_batch=1, backend="inline"), 1)
    assert isinstance(caught.value.__cause__, Unpicklable)


@both
def test_a_killed_worker_is_named_with_its_signal(cls):
    with cls(counts(2), policy(), frames_per_batch=8) as collector:
        take(collector, 1)
        os.kill(collector.get_distant_attr("env.pid")[1], signal.SIGKILL)
        with pytest.raises(WorkerError, match="worker 1 .*SIGKILL"):
            list(collector)
        with pytest.raises(RuntimeError, match="shut down"):
            take(collector, 1)


@both
@pytest.mark.parametrize("how", ["kill", "raise", "hang"])
def test_restart_gives_a_bubble_and_a_new_trajectory(cls, how, tmp_path):
    def fail(env):
        if env.steps == 6 and not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            {"kill": lambda: os.kill(os.getpid(), signal.SIGKILL), "raise": explode, "hang": threading.Event().wait}[
                how
            ]()

    marker, makers = world.marker(), [partial(Count, 1, (50,)), partial(Count, 9, (50,), on_step=fail)]
    with cls(
        makers, marker, frames_per_batch=8, on_failure="restart", timeout=1 if how == "hang" else None
    ) as collector:
        collector.update_envs([None, lambda env: setattr(env, "tag", 2)])
        collector.call_env("set_wrapper_attr", "lengths", (99,))
        marker.module.weight.data.fill_(7)
        batches = take(collector, 1)
        while sum(batch[MASK][1].sum() for batch in batches) < 10:
            batches += [batch for batch in take(collector, 1) if batch[MASK][1].any()]
        assert collector.stats()["worker_1/restarts"] == 1 and collector.get_distant_attr("env.lengths")[1] == (99,)
    steps = torch.cat([batch[1][batch[MASK][1]] for batch in batches])[:10]
    assert steps["observation"][:, 2].tolist() == [0, 1, 2, 3, 4, 5, 0, 1, 2, 3] and steps[world.CUT][5]
    assert (
        steps[IDS][5] != steps[IDS][6] and (steps["marks"][:, 0] == 7).all() and (steps["observation"][:, 0] == 2).all()
    )


@both
def test_restarts_are_bounded(cls):
    with pytest.raises(WorkerError, match="(?s)restarted 5 times.*boom"):
        list(cls([partial(Count, on_step=explode)], frames_per_batch=4, on_failure="restart"))


@both
@pytest.mark.parametrize("phase", ["step", "reset"])
def test_timeout(cls, phase, tmp_path):
    hung = partial(Count, **{f"on_{phase}": hold(tmp_path / "never", lambda env: env.steps == 5)})
    with pytest.raises(WorkerError, match=f"worker 1 .*{phase}: timed out after 0.5 s"):
        for _ in cls([Count, hung], frames_per_batch=8, timeout=0.5):
            pass


def test_timeout_holds_while_a_large_request_waits_for_a_stuck_worker(tmp_path):
    hung, task = partial(Count, on_step=hold(tmp_path / "never", lambda env: True)), np.zeros(10**6)
    fast = partial(Count, on_step=hold(tmp_path / "never.reached", lambda env: True))
    with MultiSyncCollector([fast, hung], frames_per_batch=8, preemptive_threshold=0.5, timeout=1) as collector:
        take(collector, 1)
        with pytest.raises(WorkerError, match="worker 1 .*timed out"):
            collector.update_envs(lambda env: task.sum())


def test_timeout_is_for_one_env_call():
    slow = partial(Count, on_step=world.pause(0.1))
    with MultiSyncCollector([slow], frames_per_batch=8, envs_per_worker=8, timeout=0.7) as collector:
        assert take(collector, 1)[0][MASK].all()


@both
def test_a_silent_call_is_logged(cls, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(timeouts, "SILENCE_LOGGED_S", 0.3)
    hung = partial(Count, on_step=hold(tmp_path / "never", lambda env: True))
    with (
        caplog.at_level(logging.WARNING),
        cls([Count, hung], frames_per_batch=8, preemptive_threshold=0.5) as collector,
    ):
        until(lambda: take(collector, 1) and "worker 1 has been in its step" in caplog.text)


@both
def test_break_and_iterate_again_and_shut_down_twice(cls):
    collector = cls(counts(2), policy(), frames_per_batch=8)
    batches = [*take(collector, 2), collector.next(), *take(collector, 2)]
    pids = collector.get_distant_attr("env.pid")
    collector.shutdown()
    collector.shutdown()
    world.assert_nothing_lost(batches)
    assert all(map(gone, pids))


@both
def test_a_dropped_collector_ends_its_workers(cls):
    collector = cls(counts(1), frames_per_batch=8)
    (pid,) = collector.get_distant_attr("env.pid")
    del collector
    assert gone(pid)


class Changing(gym.Wrapper):
    def __init__(self, env, change):
        super().__init__(env)
        self.change = change

    def step(self, action):
        observation, *rest = self.env.step(action)
        return self.change(observation) if self.env.steps > 2 else observation, *rest


@both
def test_data_that_changes_shape_or_kind_is_an_error(cls):
    def failure(make, actor=None):
        with pytest.raises(WorkerError) as caught:
            list(cls([Count, make], actor, frames_per_batch=8))
        return str(caught.value)

    message = failure(lambda: Changing(Count(), lambda observation: observation[:1]))
    assert "worker 1" in message and "('next', 'observation'): expected shape (4,), got (1,)" in message

    class Integers(Count):
        observation_space = gym.spaces.Box(0, 99, (4,), np.int64)

    assert "'observation'): expected int64, got float32" in failure(
        lambda: Changing(Integers(), lambda observation: observation / 2)
    )
    halves = TensorDictModule(lambda observation: observation[0] / 2, ["observation"], ["action"])
    assert "('action',): expected int64, got float32" in failure(Count, [policy(), halves])
    silent = TensorDictModule(lambda observation: observation, ["observation"], ["other"])
    assert "needs the action ('action',)" in failure(Count, [policy(), silent])
    assert "wrap it in TensorDictModule" in failure(Count, torch.nn.Linear(4, 3))
    assert "returned str" in failure(lambda: "CartPole-v1")


@both
def test_envs_can_start_processes(cls):
    def make():
        return ParallelEnv(2, lambda: GymWrapper(Count(), categorical_action_encoding=True), mp_start_method="fork")

    with cls([make], policy(), frames_per_batch=16) as collector:
        batches = take(collector, 2)
        pids = list(collector.getattr_env("pid"))
    assert len(set(pids)) == 2 and all(map(gone, pids))
    for steps in world.streams(batches).values():
        assert steps["observation"][:7, 2].tolist() == [0, 1, 2, 3, 4, 0, 0]


def test_factories_can_share_locks_and_tensors_with_the_parent(monkeypatch, tmp_path):
    event, total = multiprocessing.get_context("spawn").Event(), torch.zeros(()).share_memory_()
    monkeypatch.setenv("LEVEL", "7")
    monkeypatch.chdir(tmp_path)

    def make():
        assert os.environ["LEVEL"] == "7" and os.getcwd() == str(tmp_path)
        return Count(on_step=lambda env: (event.set(), total.add_(1)))

    with MultiSyncCollector([make], frames_per_batch=3) as collector:
        take(collector, 1)
    assert event.is_set() and total == 3


SCRIPT = """
import re, signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with it ignored
import gymnasium as gym
from torchrl_ext import MultiSyncCollector, WaitResetCollector

class Local(gym.Wrapper):
    def __init__(self, hangs=False):
        super().__init__(gym.make("CartPole-v1"))
        self.hangs, self.pid = hangs, __import__("os").getpid()
    def step(self, action):
        if self.hangs:
            re.match("(a+)+b", "a" * 99)  # never lets go of the GIL
        return self.env.step(action)

gym.register("Local-v0", Local)
makers = [lambda: gym.make("Local-v0"), lambda: Local(hangs=True)]
kinds = MultiSyncCollector, WaitResetCollector
collectors = [cls(makers, frames_per_batch=8, preemptive_threshold=0.5) for cls in kinds]
pids = [pid for collector in collectors for pid in collector.get_distant_attr("env.pid")]
for collector in collectors:
    for _ in zip(range(200), collector):
        pass
print(*pids, flush=True)
"""


@pytest.mark.parametrize("ending", ["kill", "ctrl-c", "exception"])
def test_nothing_outlives_the_parent(ending):
    """The program comes from stdin or -c, defines its own classes, and never calls shutdown."""
    program = SCRIPT + ("raise ValueError" if ending == "exception" else "for _ in collectors[0]: pass")
    command = [sys.executable, "-"] if ending == "exception" else [sys.executable, "-c", program]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, text=True, start_new_session=True) as parent:
        parent.stdin.write(program)
        parent.stdin.close()
        pids = list(map(int, parent.stdout.readline().split()))
        assert len(pids) == 4, parent.stderr.read()
        assert not any("/dev/shm" in area.path for pid in pids[:1] for area in _maps(pid))
        if ending == "kill":
            parent.kill()
        elif ending == "ctrl-c":
            os.killpg(parent.pid, signal.SIGINT)
        assert parent.wait(60) != 0
        until(lambda: all(map(gone, pids)))
        parent.stderr.read()  # ends once every helper process has gone too


def _maps(pid):
    try:
        return psutil.Process(pid).memory_maps()
    except psutil.NoSuchProcess:
        return []


def test_a_script_without_a_guard_is_told_what_to_add(tmp_path):
    (tmp_path / "script.py").write_text(textwrap.dedent(SCRIPT))
    result = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert "WorkerError" in result.stderr and "under `if __name__ == '__main__':`" in result.stderr


def test_rows_larger_than_memory_are_refused():
    with pytest.raises(WorkerError, match=r"needs [\d,]+ bytes"):
        take(MultiSyncCollector([Count], frames_per_batch=10**12), 1)
