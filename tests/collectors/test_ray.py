"""The Ray back end on two nodes. An actor takes seconds to start, so each test asks much of one collector."""

import ctypes
import fcntl
import os
import signal
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import gymnasium as gym
import psutil
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.data import Categorical, Composite, NonTensor, Unbounded
from torchrl.envs import EnvBase

from tests.collectors import ray_driver
from tests.collectors.ray_driver import on_cluster
from tests.collectors.world import (
    CUT,
    IDS,
    MASK,
    Count,
    as_tuples,
    assert_nothing_lost,
    counts,
    jitter,
    marker,
    plain_loop,
    policy,
    streams,
    take,
    until,
)
from torchrl_ext import MultiSyncCollector, SequenceReplayBuffer, WaitResetCollector, WorkerError
from tutorials import loopback

ray = pytest.importorskip("ray")
pytestmark = pytest.mark.xdist_group("ray")

ONE_A_NODE = [{"resources": {"head": 1}}, {"resources": {"other": 1}}]


@pytest.fixture(scope="module")
def driver():
    with ray_driver.running(__name__) as pipe:
        yield pipe


class Chatty(EnvBase):
    """A random walk that also says where it is."""

    def __init__(self):
        super().__init__()
        self.observation_spec = Composite(observation=Unbounded(4), text=NonTensor((), example_data="a"))
        self.action_spec = Categorical(2)

    def _observe(self, position):
        return TensorDict(observation=position, text=f"at {position[0]:.3f} é")

    def _reset(self, tensordict=None, **_):
        return self._observe(torch.randn(4))

    def _step(self, tensordict):
        out = self._observe(tensordict["observation"] + tensordict["action"])
        return out.update({"reward": torch.randn(1), "done": (done := torch.rand(1) < 0.2), "terminated": done})

    def _set_seed(self, seed):
        torch.manual_seed(seed)


class Noisy(torch.nn.Linear):
    def forward(self, observation):
        scores = super().forward(observation)
        return (scores + torch.randn_like(scores)).argmax(-1), scores.bfloat16()


class Placed(Count):
    def node(self):
        return ray.get_runtime_context().get_node_id()

    def close(self):
        if path := getattr(self, "farewell", None):
            time.sleep(0.7)
            path.touch()


def wait_for(gate, when, holding_gil):
    """An env's hook that blocks where `when(env)` holds, for as long as the gate is `shut`."""

    def block(env):
        if when(env):
            Path(f"{gate}.reached").touch()
            with open(gate, "a") as file:
                (ctypes.PyDLL if holding_gil else ctypes.CDLL)(None).flock(file.fileno(), fcntl.LOCK_SH)

    return block


@contextmanager
def shut(gate):
    """Yields a function that tells whether an env has come to the gate."""
    with open(gate, "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield Path(f"{gate}.reached").exists


def collect_until(collector, condition):
    batches = []
    until(lambda: batches.extend(take(collector, 1)) or condition(batches[-1]))
    return batches


def assert_ended(pids):
    assert {actor["State"] for actor in ray._private.state.actors().values()} == {"DEAD"}
    until(lambda: not any(map(psutil.pid_exists, pids)))


def assert_episodes_are_whole(steps, tag):
    """Each trajectory, in the order stored, is a prefix of an episode of the plain loop."""
    episodes = {}
    for step in plain_loop(Count(tag), 5 * int(steps["observation"][:, 1].max()) + 20):
        episodes.setdefault(step[0][1], []).append(step)
    trajectories = {}
    for id, step in zip(steps[IDS].tolist(), as_tuples(steps)):
        trajectories.setdefault(id, []).append(step)
    for own in trajectories.values():
        assert own == episodes[own[0][0][1]][: len(own)]


def test_without_a_cluster_it_says_so_and_starts_none():
    with pytest.raises(RuntimeError, match=r"call ray.init\(\) first"):
        MultiSyncCollector(counts(2), policy(), frames_per_batch=8, backend="ray")
    assert not ray.is_initialized()


@on_cluster
def test_actors_that_could_never_run_are_refused(nodes, directory):
    for options, error, words in [
        ({"num_gpus": 1}, ValueError, "GPU.*no node has"),
        ({"resources": {"head": 1, "other": 1}}, ValueError, "no node has"),
        ({"num_cpus": 2}, ValueError, "8 CPU in all; the cluster has 4"),
        ({"max_restarts": 1}, ValueError, "max_restarts"),
        ({"num_cpu": 1}, ValueError, "num_cpu"),
        ([{}], ValueError, "remote_configs"),
        ([1, 2], TypeError, "remote_configs"),
    ]:
        with pytest.raises(error, match=words):
            WaitResetCollector(counts(2), frames_per_batch=8, spares=1, backend="ray", remote_configs=options)


@on_cluster
def test_seeded_batches_are_the_same_on_every_back_end(nodes, directory):
    """The env class, the policy class and the lambda all live in `__main__`."""
    actor, results = TensorDictModule(Noisy(4, 2), ["observation"], ["action", "scores"]), {}
    for backend in ("inline", "process", "ray"):
        envs = [lambda: gym.make("CartPole-v1"), Chatty]
        with MultiSyncCollector(envs, actor, frames_per_batch=80, envs_per_worker=2, backend=backend) as collector:
            collector.set_seed(3)
            results[backend] = [row for batch in take(collector, 4) for row in batch.unbind(0)]
    for backend in ("process", "ray"):
        for expected, row in zip(results["inline"], results[backend], strict=True):
            assert row.shape == (2, 20) and set(row.keys(True, True)) == set(expected.keys(True, True))
            for key, value in expected.items(True, True):
                assert torch.equal(row[key], value) and row[key].dtype == value.dtype, key
    for row in results["ray"][1::2]:
        for part in (row, row["next"]):
            assert part["text"] == [[f"at {x:.3f} é" for x in env] for env in part["observation"][..., 0]]


def negate_rewards(batch):
    batch["cost"] = -batch["next", "reward"]


@on_cluster
def test_overlap_with_a_sender_a_hook_and_episodes(nodes, directory):
    keywords = {"frames_per_batch": 30, "overlap": True, "post_collect_hook": negate_rewards, "backend": "ray"}
    with MultiSyncCollector(counts(2, on_step=jitter(0.1)), marker(), **keywords) as collector:
        sender, batches = collector.weight_sender(), []
        for value in (1.0, 2.0, 3.0, 4.0):
            batches.append(collector.next())
            sender.send(marker(value))
            assert collector.episodes()["length"].tolist() == [5, 1, 9] * 2
    assert [batch["marks"].unique().tolist() for batch in batches] == [[0], [0], [1], [2]]
    assert all(torch.equal(batch["cost"], -batch["next", "reward"]) for batch in batches)
    assert_nothing_lost(batches)


@on_cluster
def test_a_traced_policy_gives_the_same_steps_and_follows_changes(nodes, directory):
    results = {}
    for backend in ("inline", "ray"):
        actor = TensorDictModule(
            torch.nn.Sequential(torch.nn.Linear(3, 1), torch.nn.Dropout()), ["observation"], ["action"]
        )
        torch.nn.init.ones_(actor.module[0].weight), torch.nn.init.zeros_(actor.module[0].bias)
        with MultiSyncCollector([lambda: gym.make("Pendulum-v1")], actor, frames_per_batch=1100, backend=backend) as c:
            c.set_seed(3)
            results[backend] = c.next()["action"]
            assert "onnxruntime" in repr(c)
            actor.eval()
            batch = c.next()
            torch.testing.assert_close(batch["action"], batch["observation"].sum(-1, keepdim=True))
    assert torch.equal(results["ray"], results["inline"]) and 400 < results["ray"].count_nonzero() < 700


@on_cluster
def test_inside_a_placement_group_the_actors_use_its_resources(nodes, directory):
    def trial():
        keywords = {"frames_per_batch": 4, "backend": "ray"}
        with pytest.raises(ValueError, match="which no bundle has"):
            MultiSyncCollector(counts(1), remote_configs={"resources": {"head": 1}}, **keywords)
        with MultiSyncCollector(counts(1), remote_configs={"resources": {"other": 1}}, **keywords) as collector:
            return tuple(collector.next().shape)

    group = ray.util.placement_group([{"other": ray.cluster_resources()["other"]}])
    inside = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group)
    try:
        assert ray.get(ray.remote(trial).options(num_cpus=0, scheduling_strategy=inside).remote(), timeout=120) == (
            1,
            4,
        )
    finally:
        ray.util.remove_placement_group(group)


@on_cluster
def test_placement_weights_tasks_and_a_killed_actor(nodes, directory):
    actor, envs = marker(size=100_000), [partial(Placed, tag) for tag in (1, 2)]
    options = {"frames_per_batch": 14, "track_policy_version": True, "remote_configs": ONE_A_NODE}
    collector = MultiSyncCollector(envs, actor, backend="ray", **options)
    resources = {node["NodeID"]: node["Resources"] for node in ray.nodes()}
    first, second = (resources[node] for node in collector.call_env("node"))
    assert "head" in first and "other" in second

    batches = take(collector, 2)
    with mock.patch("ray.put", wraps=ray.put) as put:
        for tensor in actor.state_dict().values():
            tensor.fill_(1)
        batches += take(collector, 2)
    assert put.call_count == 1
    collector.update_policy_weights_(marker(5.0, 100_000), worker_ids=[1])
    batches += take(collector, 1)
    for batch, marks, versions in zip(batches[1:], [(0, 0), (1, 1), (1, 1), (1, 5)], [(0, 0), (1, 1), (1, 1), (1, 2)]):
        for row, mark, version in zip(batch, marks, versions):
            assert (row["marks"] == mark).all() and (row["policy_version"] == version).all()
    assert_nothing_lost(batches)

    collector.update_envs([lambda env: setattr(env, "tag", 7), lambda env: Placed(tag=8)])
    assert collector.get_distant_attr("env.tag") == [7, 8]
    (batch,) = take(collector, 1)
    assert (batch["observation"][..., 0] == torch.tensor([[7], [8]])).all() and batch["is_init"][:, 0].all()
    with pytest.raises(WorkerError, match="no attribute 'missing'"):
        collector.call_env("missing")

    collector.update_envs(lambda env: setattr(env, "farewell", directory / "closed"))
    pids = collector.get_distant_attr("env.pid")
    os.kill(pids[1], signal.SIGKILL)
    with pytest.raises(WorkerError, match="worker 1 .* Ray actor was lost"):
        take(collector, 2)
    assert (directory / "closed").exists(), "the other worker's env was not given time to close"
    assert_ended(pids)


@on_cluster
def test_preemption_passes_a_stuck_step_and_loses_nothing(nodes, directory):
    gates = {holding_gil: directory / f"gate{holding_gil}" for holding_gil in (False, True)}
    hooks = [wait_for(gate, lambda env, gate=gate: gate.exists(), gil) for gil, gate in gates.items()]

    def on_step(env):
        for hook in (*hooks, jitter(0.004)):
            hook(env)

    envs = [partial(Count, 1, on_step=jitter(0.002)), partial(Count, 2, on_step=on_step)]
    options = {"frames_per_batch": 48, "envs_per_worker": 2, "preemptive_threshold": 0.5}
    with MultiSyncCollector(envs, policy(), backend="ray", **options) as collector:
        pids, batches = [own[0] for own in collector.get_distant_attr("env.pid")], take(collector, 25)
        for gate in gates.values():
            with shut(gate) as reached:
                batches += collect_until(collector, lambda _: reached())
                batches += take(collector, 4)
                assert batches[-1][0][MASK].all() and not batches[-1][1][MASK].any()
            batches += collect_until(collector, lambda batch: batch[1][MASK].any())
        assert_nothing_lost(batches)
        assert collector.stats()["frames"] == sum(batch[MASK].sum() for batch in batches)
    assert_ended(pids)


@on_cluster
def test_wait_reset_passes_a_reset_that_holds_the_gil(nodes, directory):
    stuck = wait_for(directory / "gate", lambda env: env.episode == 1, holding_gil=True)
    envs = [partial(Count, 1), partial(Count, 2, on_reset=stuck)]
    with WaitResetCollector(envs, policy(), frames_per_batch=32, envs_per_worker=2, backend="ray") as collector:
        with shut(directory / "gate") as reached:
            batches = collect_until(collector, lambda _: reached()) + take(collector, 3)
            assert all(batch[MASK].any() for batch in batches)
            assert [len(streams(batches)[1, env]) for env in (0, 1)] == [5, 5]
        batches += collect_until(collector, lambda batch: batch[1][MASK].any()) + take(collector, 10)
        assert_nothing_lost(batches)


@on_cluster
def test_a_spare_takes_over_from_a_reset_that_holds_the_gil(nodes, directory):
    gate = directory / "gate"
    stuck = wait_for(gate, lambda env: env.episode == 1 and not Path(f"{gate}.reached").exists(), holding_gil=True)
    with WaitResetCollector(counts(1, on_reset=stuck), marker(), frames_per_batch=4, spares=1, backend="ray") as c:
        c.update_envs(lambda env: setattr(env, "tag", env.pid))
        c.update_policy_weights_(marker(2.0))
        with shut(gate) as reached:
            batches = collect_until(c, lambda _: reached()) + take(c, 12)
            steps = streams(batches)[0, 0]
            pids = steps["observation"][:, 0].long()
            assert (pids[:5] == pids[0]).all() and (pids[5:] != pids[0]).all() and (steps["marks"] == 2).all()
            for pid in pids.unique().tolist():
                assert as_tuples(steps[pids == pid]) == plain_loop(Count(pid), int((pids == pid).sum()))
            c.shutdown()
            assert_ended(pids.unique().tolist())


@on_cluster
def test_a_timeout_counts_env_calls_alone(nodes, directory):
    gate = directory / "gate"
    envs = counts(1, on_step=wait_for(gate, lambda env: gate.exists(), holding_gil=True))
    with MultiSyncCollector(envs, policy(), frames_per_batch=4, timeout=1, backend="ray") as collector:
        pids, batches = collector.get_distant_attr("env.pid"), take(collector, 1)
        time.sleep(1.3)
        assert_nothing_lost(batches + take(collector, 1))
        with shut(gate):
            with pytest.raises(WorkerError, match="worker 0 failed in its step: timed out after 1 s"):
                take(collector, 1)
            assert_ended(pids)


@on_cluster
def test_free_running_into_shards(nodes, directory):
    """The replay's pacing holds the actors, and so does a pause; one of them is killed on the way."""
    paced = {"length": 1, "batch_size": 50, "samples_per_insert": 1, "min_size": 50}
    shards = [SequenceReplayBuffer(100_000, **paced) for _ in range(2)]
    options = {"frames_per_batch": 40, "track_policy_version": True, "on_failure": "restart"}
    with MultiSyncCollector(counts(2), marker(size=30_000), replay_buffer=shards, backend="ray", **options) as c:
        written, pids = partial(c.getattr_rb, "write_count"), c.get_distant_attr("env.pid")
        c.start()
        until(lambda: written() >= 100)
        time.sleep(0.3)
        assert written() <= 400 and sum(c.get_distant_attr("env.steps")) <= written() + 40

        def learn():
            c.update_policy_weights_(marker(c.policy_version + 1.0, 30_000))
            return [shard.sample(wait=True) for shard in shards]

        until(lambda: learn() and written() > 1500)
        time.sleep(0.2)
        before = c.stats()
        for _ in range(10):  # A row at a time, so that the actors compete for each.
            for shard in shards:
                shard.sample(10)
            time.sleep(0.04)
        assert all(c.stats()[name] > before[name] for name in ("worker_0/frames", "worker_1/frames"))
        with c.pause():
            before = written()
            for shard in shards * 5:
                shard.sample()
            time.sleep(0.2)
            assert written() == before
        os.kill(pids[1], signal.SIGKILL)
        until(lambda: c.stats()["restarts"] or not learn())
        before = c.stats()["worker_1/frames"]
        assert c.get_distant_attr("env.pid")[1] != pids[1]
        until(lambda: learn() and c.stats()["worker_1/frames"] > before + 100)
    stored = [shard[:] for shard in shards]
    assert not set(stored[0][IDS].tolist()) & set(stored[1][IDS].tolist())
    steps = torch.cat(stored).set(CUT, torch.tensor(False).expand(sum(map(len, stored))))
    assert len(steps) == c.stats()["frames"]
    assert (steps["marks"] == steps["policy_version"].reshape(-1, 1)).all() and len(steps["marks"].unique()) > 3
    for worker in (0, 1):
        assert_episodes_are_whole(steps[steps["collector", "worker_id"] == worker], worker + 1)


@on_cluster
def test_a_removed_node_is_an_error_or_a_bubble(nodes, directory):
    doomed = loopback.add_node(nodes, "doomed")
    there = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(doomed.node_id, soft=True)
    places = [ONE_A_NODE[0], {"scheduling_strategy": there}]
    options = {"policy": marker(), "frames_per_batch": 14, "backend": "ray"}
    with (
        MultiSyncCollector(counts(1), remote_configs=places[1], **options) as strict,
        MultiSyncCollector(counts(2), remote_configs=places, on_failure="restart", **options) as lenient,
    ):
        take(strict, 1)
        before = take(lenient, 3)
        lenient.update_policy_weights_(marker(4.0))
        nodes.remove_node(doomed, allow_graceful=False)
        with pytest.raises(WorkerError, match="worker 0 .* Ray actor was lost"):
            collect_until(strict, lambda _: False)
        before += collect_until(lenient, lambda batch: not batch[1][MASK].any())
        lenient.get_distant_attr("env.pid")  # waits for the new actor
        after = collect_until(lenient, lambda batch: batch[1][MASK].any()) + take(lenient, 2)
        assert lenient.stats()["worker_1/restarts"] >= 1  # Ray may try the dead node once more
    assert_nothing_lost([batch[:1] for batch in before + after])
    old, new = streams(before)[1, 0], streams(after)[1, 0]
    for steps in (old, new):
        assert as_tuples(steps) == plain_loop(Count(2), len(steps))
    assert not set(old[IDS].tolist()) & set(new[IDS].tolist()) and (new["marks"] == 4).all()


@on_cluster
def test_an_env_that_raises_and_a_lost_connection(nodes, directory):
    def refuse(env):
        raise KeyError("no such scene")

    keywords = {"frames_per_batch": 4, "backend": "ray", "remote_configs": ONE_A_NODE[0]}
    with MultiSyncCollector(counts(2), marker(1.0, 1 << 19), **keywords) as collector:
        for value in (2.0, 5.0):  # large weights, which the actors of a node get from one object
            collector.update_policy_weights_(marker(value, 1 << 19))
            collector.map_fn("policy.module.weight.add_", [(1.0,), (2.0,)])
            weights = collector.get_distant_attr("policy.module.weight")
            assert [own.unique().tolist() for own in weights] == [[value + 1], [value + 2]]
        collector.update_policy_weights_()
        with pytest.raises(WorkerError, match=r"(?s)no such scene.*Traceback.*in refuse"):
            collector.update_envs(refuse)
        ray.shutdown()
        try:
            with pytest.raises(RuntimeError, match="ray.shutdown"):
                take(collector, 1)
            assert not ray.is_initialized()
        finally:
            ray.init(address=nodes.address)


if __name__ == "__main__":
    ray_driver.serve(globals())
