"""Weight updates and checkpoints."""

import io
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.envs import CatFrames, Compose, EnvCreator, GymEnv, SerialEnv, TransformedEnv, VecNormV2
from torchrl.weight_update import NoWeightSyncScheme, SharedMemWeightSyncScheme

from tests.collectors import world
from tests.collectors.world import IDS, counts, marker, take
from torchrl_ext import MultiSyncCollector, WaitResetCollector


def marks(collector):
    batch = take(collector, 1)[0]
    assert (batch["marks"] == batch["marks"][:, :1, :1]).all()
    return batch["marks"][:, 0, 0].tolist()


def fill(policy, value):
    for tensor in policy.state_dict().values():
        tensor.fill_(value)


def test_batches_follow_the_policy_and_sent_weights_stay():
    policy = marker()
    with MultiSyncCollector(counts(3), policy, frames_per_batch=6, track_policy_version=True) as collector:
        assert marks(collector) == marks(collector) == [0, 0, 0] and collector.policy_version == 0
        fill(policy, 1)
        assert marks(collector) == [1, 1, 1]
        collector.update_policy_weights_(TensorDict.from_module(marker(5.0)), worker_ids=[1])
        fill(policy, 2)
        assert marks(collector) == marks(collector) == [2, 5, 2]
        collector.update_policy_weights_({0: marker(6.0), 2: marker(7.0).state_dict()})
        assert marks(collector) == [6, 5, 7] and policy.module.weight == 2
        collector.update_policy_weights_(worker_ids=2)
        assert marks(collector) == [6, 5, 2]
        collector.update_policy_weights_(TensorDict.from_module(policy))
        fill(policy, 3)
        assert marks(collector) == [3, 3, 3]
        versions = take(collector, 1)[0]["next", "policy_version"][:, 0].tolist()
        assert versions == list(collector.worker_policy_versions().values()) == [4, 3, 5]


def test_updates_can_be_left_to_the_caller():
    policy = marker()
    keywords = {"update_at_each_batch": False, "weight_sync_schemes": {"policy": SharedMemWeightSyncScheme()}}
    with MultiSyncCollector(counts(2), policy, frames_per_batch=4, **keywords) as collector:
        fill(policy, 1)
        assert marks(collector) == [0, 0]
        collector.update_policy_weights_()
        assert marks(collector) == [1, 1]
        collector.update_policy_weights_({"module.weight": torch.full((1,), 4.0)})
        collector.update_policy_weights_(weights_dict={"policy.module": {"offset": torch.full((1,), 4.0).numpy()}})
        assert marks(collector) == [4, 4]
    schemes = {"policy": NoWeightSyncScheme()}
    with MultiSyncCollector(counts(1), policy, frames_per_batch=2, weight_sync_schemes=schemes) as collector:
        fill(policy, 2)
        assert marks(collector) == [1]


def test_wrong_weights_are_refused_whole():
    with MultiSyncCollector(counts(2), marker(), frames_per_batch=4, backend="inline") as collector:
        with pytest.raises(ValueError, match=r"module.weight.*\(1,\).*\(3,\)"):
            collector.update_policy_weights_({0: marker(1.0), 1: marker(1.0, size=3)})
        with pytest.raises(KeyError, match="bias|weight"):
            collector.update_policy_weights_(torch.nn.Linear(1, 1))
        with pytest.raises(ValueError, match="no worker 2"):
            collector.update_policy_weights_(worker_ids=[2])
        assert marks(collector) == [0, 0]


def test_factories_and_functions_get_weights_too():
    with MultiSyncCollector(counts(2), policy_factory=[marker, partial(marker, 1.0)], frames_per_batch=4) as collector:
        assert marks(collector) == [0, 1]
        with pytest.raises(ValueError, match="policy_factory"):
            collector.update_policy_weights_()
        collector.update_policy_weights_(marker(2.0))
        assert marks(collector) == [2, 2]
    inner = marker()
    with MultiSyncCollector(counts(1), lambda td: inner(td), frames_per_batch=2) as collector:
        fill(inner, 3)
        assert marks(collector) == [3]


def test_large_weights_stay_whole_under_a_worker_that_is_stuck_in_its_policy(tmp_path):
    gate = tmp_path / "gate"

    class Slow(world.Marker):
        def forward(self, observation):
            before = self.weight[0].clone()
            world.hold(gate, lambda tag: tag == 2 and observation[2] == 1)(observation[0])
            return world.choose(observation), torch.stack([before, self.weight[-1]])

    actor = world.TensorDictModule(Slow(size=300_000), ["observation"], ["action", "marks"])
    with MultiSyncCollector(counts(2), actor, frames_per_batch=8, preemptive_threshold=0.5) as collector:
        batches = []
        while not (tmp_path / "gate.reached").exists():
            batches += take(collector, 1)
        for value in range(1, 5):
            fill(actor, value)
            batches += take(collector, 1)
            assert batches[-1]["marks"][0, -1, 0] == value
        gate.touch()
        while sum(batch[world.MASK][1].sum() for batch in batches) < 3:
            batches += take(collector, 1)
    assert world.streams(batches)[1, 0]["marks"][:3].tolist() == [[0, 0], [0, 0], [4, 4]]


def test_an_update_is_never_half_applied():
    versions = [marker(float(i), size=300_000) for i in range(3)]
    with MultiSyncCollector(counts(2), versions[0], frames_per_batch=100) as collector:
        done = threading.Event()

        def keep_updating():
            while not done.wait(0.0002):
                collector.update_policy_weights_(versions[collector.policy_version % 2 + 1])

        collector.update_policy_weights_(versions[1])
        thread = threading.Thread(target=keep_updating)
        thread.start()
        seen = torch.cat([batch["marks"] for batch in take(collector, 40)], 1)
        done.set()
        thread.join()
    assert (seen == seen[..., :1]).all() and set(seen.unique().tolist()) == {1, 2}


@pytest.mark.parametrize("cls", [MultiSyncCollector, partial(WaitResetCollector, spares=1)])
def test_checkpoint_and_resume(cls):
    def make():
        keys = {"in_keys": ["observation"]}
        transforms = Compose(VecNormV2(**keys, out_keys=["scaled"]), CatFrames(2, -1, **keys, out_keys=["frames"]))
        return TransformedEnv(GymEnv("CartPole-v1", categorical_action_encoding=True), transforms)

    def read_means(collector):
        return [loc["observation"].tolist() for loc in collector.get_distant_attr("env.transform[0].loc")]

    def build(value):
        actor = world.TensorDictModule(Pushing(value), ["observation"], ["action", "marks"])
        return actor, cls([make] * 2, actor, frames_per_batch=40, total_frames=200)

    _, collector = build(3.0)
    with collector:
        before = take(collector, 3)
        collector.update_policy_weights_({"module.weight": torch.full((1,), 4.0)}, worker_ids=[1])
        frames, file, means = collector.stats()["frames"], io.BytesIO(), None
        while means != (means := read_means(collector)):  # a last reset may still move them
            file.seek(0)
            torch.save(collector.state_dict(), file)
    actor, collector = build(0.0)
    with collector:
        collector.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert read_means(collector) == means
        after = list(collector)
    assert 200 <= frames + sum(batch[world.MASK].sum() for batch in after) < 240 and actor.module.weight == 3
    assert [steps["marks"].unique().tolist() for steps in world.streams(after).values()] == [[3], [4]]
    old, new = ({i for batch in batches for i in batch[IDS].flatten().tolist()} for batches in (before, after))
    assert old & new <= {-1}


@pytest.mark.parametrize("envs", [1, 2])
def test_an_env_creator_shares_its_statistics_also_after_a_resume(envs):
    creator = EnvCreator(lambda: TransformedEnv(GymEnv("CartPole-v1"), VecNormV2(in_keys=["observation"], decay=1)))

    def count():
        return int(creator().transform._count["observation"])

    with MultiSyncCollector([creator] * 2, frames_per_batch=100, envs_per_worker=envs) as collector:
        take(collector, 1)
        assert count() > 60
        collector.load_state_dict(collector.state_dict())
        take(collector, 1)
        assert count() > 130


def test_a_checkpoint_can_be_taken_before_the_first_step():
    def make():
        return TransformedEnv(GymEnv("CartPole-v1"), CatFrames(2, -1, in_keys=["observation"]))

    with MultiSyncCollector([partial(SerialEnv, 2, make)], frames_per_batch=4, backend="inline") as collector:
        collector.load_state_dict(collector.state_dict())
        assert take(collector, 1)[0]["observation"].shape == (1, 2, 2, 8)


class Pushing(world.Marker):
    def forward(self, observation):
        return torch.zeros((), dtype=torch.long), self.weight + 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_learner_keeps_its_actors_off_the_gpu():
    policy = marker().cuda()
    probe = world.TensorDictModule(lambda: torch.tensor(torch.cuda.is_initialized()), [], ["cuda"])
    with MultiSyncCollector(counts(2), world.TensorDictSequential(policy, probe), frames_per_batch=4) as collector:
        fill(policy, 1)
        assert marks(collector) == [1, 1] and not take(collector, 1)[0]["cuda"].any()
    with MultiSyncCollector(
        counts(2), policy, frames_per_batch=4, policy_device="cuda", storing_device="cuda"
    ) as collector:
        assert marks(collector) == [1, 1] and take(collector, 1)[0]["marks"].is_cuda


@pytest.mark.parametrize("release", ["0_1", "0_2"])
def test_a_checkpoint_of_each_release_resumes(release):
    """After 40 frames with a bias of 0.5, and of -0.25 in worker 1."""
    state = torch.load(Path(__file__).with_name(f"checkpoint_{release}.pt"))
    actor = TensorDictModule(torch.nn.Linear(3, 1), ["observation"], ["action"])
    envs = [lambda: TransformedEnv(GymEnv("Pendulum-v1"), VecNormV2(["observation"]))] * 2
    with MultiSyncCollector(envs, actor, frames_per_batch=20, total_frames=60, backend="inline") as collector:
        collector.load_state_dict(state)
        saved = collector.state_dict()["worker1"]["envs"]
        (batch,) = collector
    torch.testing.assert_close(saved, state["worker1"]["envs"])
    assert batch["action"].flatten().tolist() == [0.5] * 10 + [-0.25] * 10 and actor.module.bias == 0.5
    assert batch["collector", "traj_ids"].min() > 1
