"""Changes to a policy other than its weights reach the workers, or are refused by name."""

import copy
import io
import threading
import types
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.objectives import A2CLoss, DQNLoss

from tests.collectors import world
from tests.tracing import zoo
from torchrl_ext import Collector, MultiSyncCollector


def pendulum():
    return gym.make("Pendulum-v1")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 1), nn.Identity())
        self.gain, self.config = 1.0, types.SimpleNamespace(offsets=[0.0])
        self.table, self.array = torch.zeros(1), np.zeros(1, np.float32)

    def forward(self, x):
        extra = self.config.offsets[-1] + self.table + torch.from_numpy(self.array) + getattr(self, "late", 0)
        return self.layers(x) * self.gain + extra + float(self.training)


CHANGES = {
    "eval": lambda net: net.eval(),
    "a float": lambda net: setattr(net, "gain", 2.0),
    "a new attribute": lambda net: setattr(net, "late", 3),
    "a nested list": lambda net: net.config.offsets.append(1.0),
    "a tensor, in place": lambda net: net.table.data.fill_(4),
    "an array, in place": lambda net: net.array.fill(5),
    "an activation": lambda net: net.layers.__setitem__(1, nn.Tanh()),
    "a layer made anew": lambda net: net.layers.__setitem__(0, nn.Linear(3, 1)),
    "a layer appended": lambda net: net.layers.append(nn.Softplus()),
    "a hook": lambda net: net.layers.register_forward_hook(lambda module, inputs, output: -output),
    "a hook removed": lambda net: net.layers._forward_hooks.clear(),
    "an attribute deleted": lambda net: delattr(net, "late"),
}


def assert_follows(collector, net):
    batch = collector.next()
    torch.testing.assert_close(batch["action"], net(batch["observation"]))


@pytest.mark.parametrize("kind", ["process", "inline", "function", "in place"])
def test_each_change_arrives_with_the_next_batch(kind, monkeypatch):
    monkeypatch.setattr(zoo.tracer, "WARM_UP_CALLS", 3)
    net = Net()
    policy = TensorDictModule(net, ["observation"], ["action"])
    if kind == "function":
        policy = lambda td: td.set("action", net(td["observation"]))  # noqa: E731
    keywords = {"backend": "process" if kind == "process" else "inline", "init_fn": zoo.trace_soon}
    cls, envs = (Collector, pendulum) if kind == "in place" else (MultiSyncCollector, [pendulum] * 2)
    with cls(envs, policy, frames_per_batch=8, **keywords) as collector:
        for change in CHANGES.values():
            collector.set_seed(0)  # tracing begins anew, without the wait that follows a change
            world.take(collector, 3)
            change(net)
            assert_follows(collector, net)


def test_a_change_waits_for_the_update_and_outlives_a_restart():
    net = Net()
    policy, before = TensorDictModule(net, ["observation"], ["action"]), copy.deepcopy(net)
    keywords = {"update_at_each_batch": False, "on_failure": "restart"}
    with MultiSyncCollector([pendulum], policy, frames_per_batch=4, **keywords) as collector:
        net.gain = 5.0
        assert_follows(collector, before)
        collector.update_policy_weights_(net.state_dict(prefix="module."))
        assert_follows(collector, net)
        collector.update_envs(lambda env: None)
        collector._pool.handles[0].process.kill()
        assert_follows(collector, net)
        assert collector.stats()["restarts"] == 1


def test_what_a_worker_holds_of_its_own_survives_other_changes():
    net = Net()
    with MultiSyncCollector(
        [pendulum] * 2, TensorDictModule(net, ["observation"], ["action"]), frames_per_batch=4
    ) as c:
        c.map_fn("policy.module.__setattr__", [("gain", 2.0), ("gain", 3.0)])
        net.eval()
        net.activations = net(torch.zeros(3))  # what a learner's forward pass leaves behind is not sent
        c.next()
        assert c.get_distant_attr("policy.module.gain") == [2, 3]
        assert c.get_distant_attr("policy.training") == [True, True]
        assert c.get_distant_attr("policy.module.training") == [False, False]
        assert not hasattr(c.get_distant_attr("policy.module")[0], "activations")


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("name", ["lstm", "gru", "unlike agents"])
def test_a_policy_stays_traced_and_current_while_a_torchrl_loss_swaps_its_parameters(name, in_place, monkeypatch):
    monkeypatch.setattr(zoo.tracer, "WARM_UP_CALLS", 60)
    make_env, policy = zoo.build(name)
    if name == "unlike agents":
        critic = TensorDictModule(nn.Linear(5, 1), [("agents", "observation")], ["state_value"])
        loss, key = A2CLoss(policy, critic, entropy_bonus=False), ("agents", "loc")
        loss.set_keys(action=("agents", "action"))
    else:
        loss, key = DQNLoss(policy[:3], action_space="categorical"), "action_value"
    optimizer = torch.optim.SGD(loss.parameters(), 0.01)
    cls, envs = (Collector, make_env) if in_place else (partial(MultiSyncCollector, backend="inline"), [make_env])
    with cls(envs, policy, frames_per_batch=40) as collector:
        for _ in range(5):
            batch = collector.next().reshape(-1)
            torch.testing.assert_close(batch[key], policy(batch.clone())[key], rtol=1e-4, atol=1e-4)
            batch["advantage"] = batch["value_target"] = torch.ones(40, 3, 1)
            sum(value for name, value in loss(batch).items() if name.startswith("loss")).backward()
            optimizer.step()
        assert zoo.is_traced(collector)


@pytest.mark.parametrize("in_place", [False, True])
def test_an_agent_that_keeps_its_optimizer_and_logs_stays_traced(in_place, monkeypatch):
    monkeypatch.setattr(zoo.tracer, "WARM_UP_CALLS", 60)

    class Agent(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.losses, self.updates = nn.Linear(3, 1), [], 0
            self.optimizer = torch.optim.Adam(self.parameters(), 0.1)

        def forward(self, observation):
            return self.layer(observation)

        def learn(self, batch):
            (loss := self(batch["observation"]).square().mean()).backward()
            self.optimizer.step()
            self.losses.append(loss.item())
            self.updates += 1

    agent = Agent()
    cls, envs = (Collector, pendulum) if in_place else (partial(MultiSyncCollector, backend="inline"), [pendulum])
    with cls(envs, agent, frames_per_batch=40) as collector:
        for _ in range(5):
            assert_follows(collector, agent)
            agent.learn(collector.next())
        assert zoo.is_traced(collector)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.gain, self.memory = 0, 1.0, []
        self.filter = types.SimpleNamespace(last=torch.zeros(1))

    def forward(self, observation):
        self.calls += 1
        self.filter.last = self.filter.last + 0 * observation[..., :1]
        return self.filter.last + self.scaled()

    def scaled(self):
        return self.calls * self.gain

    def remember(self, value):
        self.memory.append(value)


@pytest.mark.parametrize("backend", ["process", "inline"])
def test_a_worker_keeps_its_state_when_the_caller_runs_the_policy_too_and_gets_no_logs_or_data(backend):
    policy = Stateful()
    with MultiSyncCollector([pendulum], policy, frames_per_batch=3, backend=backend) as collector:
        first = collector.next()
        policy(first["observation"])
        policy.gain, policy.collector, policy.log = 10.0, collector, threading.Lock()
        policy.remember(threading.Lock())
        assert collector.next()["action"].flatten().tolist() == [40, 50, 60]
        assert collector.get_distant_attr("policy.memory") == [[]]


def test_a_later_change_replaces_what_map_fn_has_set():
    net = Net()
    with MultiSyncCollector([pendulum], TensorDictModule(net, ["observation"], ["action"]), frames_per_batch=4) as c:
        c.map_fn("policy.module.__setattr__", [("gain", 2.0)])
        c.next()
        net.gain = 3.0
        assert_follows(c, net)


REFUSED = {
    "layers.2.bias": lambda net: net.layers.append(nn.Linear(1, 1)),
    "layers.0.bias": lambda net: net.layers.__setitem__(0, nn.Identity()),
    "layers.0.weight": lambda net: net.layers.__setitem__(0, nn.Linear(2, 1)),
    "Net.late": lambda net: setattr(net, "late", threading.Lock()),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_sent_is_refused_by_name_and_nothing_is_lost(name):
    net = Net()
    layers = list(net.layers)
    with MultiSyncCollector([pendulum], TensorDictModule(net, ["observation"], ["action"]), frames_per_batch=4) as c:
        c.next()
        REFUSED[name](net)
        with pytest.raises((TypeError, ValueError), match=f"policy.*{name}"):
            c.next()
        net.layers = nn.Sequential(*layers)
        vars(net).pop("late", None)
        assert c.next()["collector", "episode_step"].tolist() == [[4, 5, 6, 7]]
        assert_follows(c, net)
        with pytest.raises(AttributeError, match="collector.policy"):
            c.policy = Net()


def test_a_policy_read_back_is_an_ordinary_module_and_calls_change_the_workers():
    make_env, policy = zoo.build("lstm")
    with MultiSyncCollector([make_env], policy, frames_per_batch=70, init_fn=zoo.trace_soon) as collector:
        step = collector.next()[0, 0]
        assert zoo.is_traced(collector)
        (fetched,) = collector.get_distant_attr("policy")
        collector.map_fn("policy.module[1].module.append", [(nn.Softmax(-1),)])
        torch.testing.assert_close(collector.next()["action_value"].sum(-1), torch.ones(1, 70))
    torch.save(fetched, io.BytesIO())
    twin = copy.deepcopy(fetched)
    for parameter in twin.parameters():
        parameter.data.zero_()
    assert not twin(step.clone())["memory"].any()
    torch.testing.assert_close(fetched(step.clone())["memory"], step["memory"])
