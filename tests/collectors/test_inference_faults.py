"""The inference process fails, hangs, or is signalled."""

import multiprocessing
import os
import signal
import time
from functools import partial

import psutil
import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential

from tests.collectors import world
from tests.collectors.parents import script
from tests.collectors.test_inference import Batched, explores, exploring, marks, probe
from tests.collectors.world import MASK, assert_nothing_lost, counts, marker, streams, take
from torchrl_ext import WorkerError


def failing(how, trigger):
    """Fails once, in the first call after the file `trigger` is made."""

    def check(observation):
        if trigger.exists():
            trigger.unlink()
            time.sleep(1000) if how == "hangs" else os.kill(os.getpid(), how)
        return observation

    return TensorDictModule(check, ["observation"], ["_"])


FAULTS = {"hangs": "timed out after 1 s", signal.SIGSTOP: "timed out", signal.SIGKILL: "killed by SIGKILL"}


@pytest.mark.parametrize("how", FAULTS)
def test_it_is_an_error_and_nothing_is_left(how, tmp_path):
    policy = TensorDictSequential(failing(how, tmp_path / "now"), world.policy())
    with Batched(counts(2), policy, frames_per_batch=8, timeout=1) as collector:
        collector.next()
        processes = [psutil.Process(own.pid) for own in multiprocessing.active_children()]
        (tmp_path / "now").touch()
        with pytest.raises(WorkerError, match=f"the inference process failed in its policy: .*{FAULTS[how]}"):
            collector.next()
    assert len(processes) == 3 and not any(own.is_running() for own in processes)


@pytest.mark.parametrize("how", ["hangs", signal.SIGKILL])
def test_a_restart_loses_no_step_state_or_weights(how, tmp_path):
    policy = TensorDictSequential(failing(how, tmp_path / "now"), marker(1.0), world.recurrent_policy())
    with Batched(counts(3), policy, frames_per_batch=3 * 4, timeout=1, on_failure="restart") as collector:
        collector.update_policy_weights_(marker(7.0), worker_ids=[1], model_id="policy.module[1]")
        collector.map_fn("policy.train", [(False,), (True,), (True,)])
        batches = take(collector, 1)
        (tmp_path / "now").touch()
        batches += take(collector, 2)
        assert collector.stats()["restarts"] == 1 and marks(batches[-1]) == [[1], [7], [1]]
        assert collector.get_distant_attr("policy.training") == [False, True, True]
    assert_nothing_lost(batches)
    for steps in streams(batches).values():
        going = ~steps["is_init"][1:, 0]
        assert torch.equal(steps["recurrent_state_h"][1:][going], steps["next", "recurrent_state_h"][:-1][going])


def test_a_restarted_worker_is_served_with_its_weights():
    with Batched(counts(2), marker(1.0), frames_per_batch=8, on_failure="restart") as collector:
        collector.update_policy_weights_({0: marker(4.0)})
        os.kill(collector.get_distant_attr("env.pid")[0], signal.SIGKILL)
        for value in (2.0, 3.0):
            collector.update_policy_weights_({1: marker(value)})
            collector.next()
        batch = next(batch for batch in collector if batch[MASK].all())
        assert marks(batch) == [[4], [3]] and collector.stats()["restarts"] == 1


@pytest.mark.parametrize("name", ["worker 0", "the inference process"])
def test_a_restart_keeps_the_epsilons_that_map_fn_set(name):
    with Batched(counts(2), exploring(0.5), frames_per_batch=2 * 24, on_failure="restart") as collector:
        collector.update_policy_weights_(exploring(0.75))
        collector.map_fn("policy.module[3].eps.add_", [(-0.75,), (0.25,)])
        next(own for own in multiprocessing.active_children() if own.name == name).kill()
        batch = next(batch for batch in collector if collector.stats()["restarts"] and batch[MASK].all())
        assert explores(batch) == [False, True] and collector.get_distant_attr("policy.module[3].eps") == [0, 1]
        collector.update_policy_weights_(exploring(0.25))
        assert collector.get_distant_attr("policy.module[3].eps") == [0.25] * 2


def picky(observation):
    if ((observation[..., 0] == 2) & (observation[..., 2] == 4)).any():
        raise ValueError("a bad observation")
    return world.choose(observation)


def test_an_error_is_that_of_the_worker_whose_rows_cause_it():
    policy = TensorDictSequential(probe(), TensorDictModule(picky, ["observation"], ["action"]))
    with Batched(counts(3), policy, frames_per_batch=3 * 8) as collector:
        with pytest.raises(
            WorkerError, match="worker 1 failed in its policy: .*ValueError: a bad observation"
        ) as caught:
            collector.next()
    assert "in picky" in str(caught.value) and caught.value.worker == 1


@pytest.mark.parametrize("on_failure", ["raise", "restart"])
def test_a_factory_that_raises(on_failure):
    with pytest.raises(WorkerError, match="the inference process failed in its constructor.*ZeroDivisionError"):
        Batched(counts(2), policy_factory=partial(divmod, 1, 0), frames_per_batch=4, on_failure=on_failure)


def test_it_survives_a_signal_to_the_whole_job_and_ends_with_the_parent(tmp_path):
    body = f"""
        signal.signal(signal.SIGTERM, lambda *_: None)
        collector = MultiSyncCollector(counts(2), policy(), frames_per_batch=8, batched_inference=True)
        batches = take(collector, 1)
        job = psutil.Process().children(recursive=True)
        for process in job:
            process.send_signal(signal.SIGTERM)
        assert_nothing_lost(batches + take(collector, 2))
        open({str(tmp_path / "pids")!r}, "w").write(" ".join(str(own.pid) for own in job))
        os._exit(0)
    """
    script(body, tmp_path)
    pids = list(map(int, (tmp_path / "pids").read_text().split()))
    assert len(pids) >= 4

    def has_ended(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    world.until(lambda: all(map(has_ended, pids)))
