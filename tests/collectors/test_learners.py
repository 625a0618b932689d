"""Weights from learners: in another process, and from optimizers while the workers run free."""

import multiprocessing
import os
import pickle
import threading
import time
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.data import Categorical
from torchrl.modules import EGreedyModule

from tests.collectors import world
from tests.collectors.world import Count, counts, marker, until
from torchrl_ext import Collector, MultiSyncCollector, SequenceReplayBuffer, WaitResetCollector


def learn(sender, orders, size):
    for value in iter(orders.recv, None):
        sender.send(marker(value, size))
        orders.send("sent")


def learn_for_ever(sender, size):
    actor = marker(0.0, size)
    while True:
        actor.module.weight.data += 1
        actor.module.offset += 1
        sender.send(actor)


@pytest.mark.parametrize("make", [partial(MultiSyncCollector, counts(2)), partial(Collector, Count)])
def test_the_next_batch_has_the_weights_that_another_process_sent(make):
    context = multiprocessing.get_context("spawn" if make.func is MultiSyncCollector else "fork")
    orders, far_end = context.Pipe()
    with make(marker(size=9), frames_per_batch=8, track_policy_version=True) as collector:
        learner = context.Process(target=learn, args=(collector.weight_sender(), far_end, 9), daemon=True)
        learner.start()
        assert not collector.next()["marks"].any()
        for version in (1, 2, 3):
            orders.send(10.0 * version)
            orders.recv()
            collector.update_policy_weights_()  # which no longer goes back to `policy`
            batch = collector.next()
            assert (batch["marks"] == 10 * version).all() and (batch["policy_version"] == version).all()
        orders.send(None)
        learner.join()


def test_weights_stay_whole_while_running_free_and_when_the_learner_is_killed():
    replay, size = SequenceReplayBuffer(100_000, length=2), 400_000
    envs = counts(1, on_step=world.pause(0.001))
    with WaitResetCollector(envs, marker(0.0, size), frames_per_batch=4, spares=1, replay_buffer=replay) as collector:
        sender = collector.weight_sender()
        collector.start()
        learner = multiprocessing.get_context("spawn").Process(target=learn_for_ever, args=(sender, size))
        learner.start()
        until(lambda: len(replay) and replay[-1]["marks"][0] > 100)
        learner.kill()
        learner.join()
        sender.send(marker(-1.0, size).state_dict())
        until(lambda: replay[-1]["marks"][0] == -1)
    marks = replay[:]["marks"]
    assert (marks == marks[:, :1]).all()


def test_a_sender_is_told_what_is_wrong_and_nothing_is_left(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / ("long" * 30)))
    with MultiSyncCollector(counts(1), marker(1.0), frames_per_batch=2, backend="inline") as collector:
        sender = pickle.loads(pickle.dumps(collector.weight_sender()))
        with pytest.raises(ValueError, match="module.weight.*shape"):
            sender.send(marker(2.0, size=3))
        with pytest.raises(TypeError, match="weights must be"):
            sender.send([1, 2])
        assert (collector.next()["marks"] == 1).all()
    with pytest.raises(RuntimeError, match="shut down"):
        sender.send(marker())
    assert not os.path.exists(os.path.dirname(sender._address))
    until(lambda: not any(thread.name == "torchrl_ext weights" for thread in threading.enumerate()))


class Exploring(torch.nn.Module):
    def __init__(self, temperature):
        super().__init__()
        self.register_buffer("temperature", torch.tensor(temperature))
        self.register_buffer("projection", torch.randn(8))


def explorer(eps=1.0, value=0.0):
    actor = TensorDictSequential(marker(value), EGreedyModule(Categorical(3), eps_init=eps, eps_end=eps))
    actor.own = Exploring(eps)
    return actor


def test_actors_from_factories_keep_their_own_exploration():
    learner, factories = explorer(value=1.0), [partial(explorer, eps) for eps in (0.5, 0.25)]
    with MultiSyncCollector(counts(2), learner, policy_factory=factories, frames_per_batch=4) as collector:
        updates = dict, partial(collector.update_policy_weights_, explorer(value=2.0))
        for value, update in enumerate([*updates, partial(collector.weight_sender().send, explorer(value=3.0))], 1):
            update()
            assert (collector.next()["marks"] == value).all()
            for path in ("policy.module[1].eps", "policy.own.temperature"):
                assert collector.get_distant_attr(path) == [0.5, 0.25]
            assert torch.equal(*collector.get_distant_attr("policy.own.projection"))
        collector.update_policy_weights_({1: {"module.1.eps": torch.tensor(0.125)}})
        assert collector.get_distant_attr("policy.module[1].eps") == [0.5, 0.125]
    with MultiSyncCollector(counts(2), learner, policy_factory=factories[0], frames_per_batch=4) as collector:
        assert collector.get_distant_attr("policy.module[1].eps") == [1, 1]


class Parts(torch.nn.Module):
    """Each of its first four weights equals the number of updates. No optimizer steps the fifth."""

    def __init__(self, size, with_unused):
        super().__init__()
        self.parts = torch.nn.ParameterList(torch.zeros(size) for _ in range(4 + with_unused))
        for part in self.parts:
            part.grad = -torch.ones(size)

    def forward(self, observation):
        return world.choose(observation), torch.stack([self.parts[i][at] for i in range(4) for at in (0, -1)])


@contextmanager
def running_free(size=4, with_unused=False):
    """Checks that no step had half an update, and that the last update arrives."""
    network, replay = Parts(size, with_unused), SequenceReplayBuffer(100_000, length=2)
    actor, envs = TensorDictModule(network, ["observation"], ["action", "marks"]), counts(1, on_step=world.pause(5e-4))
    with MultiSyncCollector(envs, actor, frames_per_batch=4, replay_buffer=replay) as collector:
        collector.start()
        until(lambda: len(replay))
        yield list(network.parts)[:4], replay
        until(lambda: replay[-1]["marks"][0] == network.parts[0][0])
    marks = replay[:]["marks"]
    assert (marks == marks[:, :1]).all()


@pytest.mark.parametrize("with_unused", [False, True])
def test_two_optimizers_make_one_update(with_unused):
    with running_free(with_unused=with_unused) as (parts, replay):
        optimizers = torch.optim.SGD(parts[:2], lr=1), torch.optim.SGD(parts[2:], lr=1)
        for _ in range(10):
            for optimizer in optimizers:
                optimizer.step()
                written = len(replay)
                until(lambda written=written: len(replay) > written + 8)
        assert replay[-1]["marks"][0] > 0


def test_a_burst_beside_another_threads_optimizer():
    done, unrelated = threading.Event(), torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=1)

    def step_for_ever():
        while not done.wait(0.0005):
            unrelated.step()

    with running_free(400_000) as (parts, _):
        threading.Thread(target=step_for_ever, daemon=True).start()
        optimizer = torch.optim.SGD(parts, lr=1)
        for _ in range(500):
            optimizer.step()
    done.set()


def test_a_compiled_update_and_target_weights_that_a_loss_swaps_in():
    with running_free() as (parts, replay):
        step = torch.compile(torch.optim.SGD(parts, lr=1).step, backend="eager")
        for _ in range(5):
            step()
    network, replay = Parts(4, False), SequenceReplayBuffer(100_000, length=2)
    actor = TensorDictModule(network, ["observation"], ["action", "marks"])
    envs = counts(1, on_step=world.pause(5e-4))
    with MultiSyncCollector(envs, actor, frames_per_batch=4, replay_buffer=replay) as collector:
        collector.start()
        optimizer = torch.optim.SGD(network.parameters(), lr=1)
        for _ in range(20):
            optimizer.step()
        network.parts[0] = torch.nn.Parameter(torch.full((4,), -5.0))
        until(lambda: len(replay) and replay[-1]["marks"][-1] == 20)
        time.sleep(0.1)
    assert (replay[:]["marks"] >= 0).all()


def test_a_policy_that_is_copied_from_the_trained_network_after_each_step():
    with running_free() as (parts, _):
        trained = torch.nn.Parameter(torch.zeros(4))
        trained.grad, optimizer = -torch.ones(4), torch.optim.SGD([trained], lr=1)
        for _ in range(3):
            time.sleep(0.1)
            optimizer.step()
            for part in parts:
                part.data.copy_(trained)


def annealed(end, value=0.0):
    return TensorDictSequential(marker(value), EGreedyModule(Categorical(3), eps_end=end, annealing_num_steps=2))


def test_annealed_exploration_outlasts_updates_and_a_resume():
    def make(learner):
        factories = [partial(annealed, end) for end in (0.5, 0.0)]
        return MultiSyncCollector(counts(2), learner, policy_factory=factories, frames_per_batch=4, backend="inline")

    def epsilons(collector, learner):
        learner[0].module.weight.data += 1
        assert (collector.next()["marks"][..., 0] == learner[0].module.weight).all()
        return collector.get_distant_attr("policy.module[1].eps")

    with make(learner := annealed(0.5)) as collector:
        collector.map_fn("policy.module[1].step")
        assert epsilons(collector, learner) == [0.75, 0.5]
        state = collector.state_dict()
    with make(learner := annealed(0.5)) as collector:
        collector.load_state_dict(state)
        assert epsilons(collector, learner) == [0.75, 0.5]
        collector.map_fn("policy.module[1].step")
        assert epsilons(collector, learner) == [0.5, 0]
        collector.update_policy_weights_({"module.1.eps": torch.tensor(0.25)})
        assert epsilons(collector, learner) == [0.25, 0.25]


def test_a_compiled_module_is_sent_to_policies_that_keep_their_epsilons():
    with MultiSyncCollector(counts(2), [explorer(0.5), explorer(0.25)], frames_per_batch=4, backend="inline") as c:
        c.weight_sender().send(torch.compile(explorer(value=2.0)))
        assert (c.next()["marks"] == 2).all() and c.get_distant_attr("policy.module[1].eps") == [0.5, 0.25]
