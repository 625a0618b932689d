"""Arguments, and the replay among TorchRL's own buffers, collectors, transforms and trainer hooks."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader
from torchrl.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from torchrl.data import LazyTensorStorage, ReplayBufferEnsemble, TensorDictReplayBuffer
from torchrl.envs import GymEnv, ObservationNorm, RewardScaling, SerialEnv, StepCounter
from torchrl.trainers import ReplayBufferTrainer

from tests.replay.streams import MASK, check, episode, frequencies, names, stream, with_log
from torchrl_ext import SequenceReplayBuffer, SequenceSampler, SequenceStorage, SequenceWriter
from torchrl_ext.replay import TransitionReplayBuffer


@pytest.mark.parametrize(
    "bad",
    [
        {"max_size": 0},
        {"max_size": 2**40},
        {"max_size": 10.5},
        {"length": 0},
        {"length": "4"},
        {"burn_in": -1},
        {"bootstrap": -1},
        {"stride": 5},
        {"alpha": float("nan")},
        {"beta": -1},
        {"eta": 2},
        {"cross_episodes": "no"},
        {"batch_size": 0},
        {"prefetch": 2},
        {"min_size": 101},
        {"samples_per_insert": 0},
        {"samples_per_insert": float("inf")},
        {"frame_stack": ["pixels"]},
        {"frame_stack": {"pixels": 0}},
        {"frame_stack": {"x": 2}, "state_keys": ["x"]},
        {"device": "cuda:99"},
    ],
    ids=str,
)
def test_a_bad_argument_is_named_and_leaves_no_files(bad, tmp_path):
    with pytest.raises((ValueError, TypeError), match=next(iter(bad))):
        SequenceReplayBuffer(**{"max_size": 100, "length": 4, "path": tmp_path / "replay", **bad})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("bad", [{"frame_stack": {"pixel": 3}}, {"frame_stack": {"pixels": 7}}, {"state_keys": "h"}])
def test_options_that_do_not_fit_the_data(bad):
    replay = SequenceReplayBuffer(100, length=4, **bad)
    with pytest.raises(ValueError, match=next(iter(bad))):
        replay.extend(episode(4))
    assert len(replay) == 0


def test_steps_can_be_read_but_not_changed():
    replay = SequenceReplayBuffer(10, length=2)
    replay.extend(episode(15))
    assert isinstance(replay, TensorDictReplayBuffer)
    assert names(replay[torch.tensor([5, -1])]) == [[0, 0, 5], [0, 0, 14]]
    assert replay["action"].tolist() == list(range(5, 15))
    with pytest.raises(IndexError):
        replay[10]
    with pytest.raises(TypeError, match="cannot be set"):
        replay["action"] = torch.zeros(10)
    with pytest.raises(TypeError, match="cannot be set"):
        replay.set_("action", torch.zeros(10))


def test_indices_keep_their_meaning_after_the_log_wraps():
    replay = SequenceReplayBuffer(10, length=2, batch_size=4)
    replay.extend(episode(12))
    ids, mask = replay.extend(stream(0, 12, 3, 50)), replay["action"] % 4 == 0
    for index, expected in [
        *((form, [12, 13, 14]) for form in (ids, ids.numpy(), ids.tolist(), ids.int(), slice(-3, None), range(7, 10))),
        *((form, [8, 12]) for form in (mask, mask.numpy(), mask.tolist(), mask[:, None], slice(3, None, 4))),
        *((form, 5) for form in (0, -10, np.int64(0), torch.tensor(5))),
        (ids[:, None], [[12], [13], [14]]),
        ([], []),
    ]:
        assert replay[index]["action"].tolist() == expected
    sample = replay.sample()
    assert torch.equal(replay[sample["index"][:, 0]]["pixels"], sample["pixels"][:, 0])
    assert replay.storage.contains(torch.tensor([4, 5, 15])).tolist() == [False, True, False]
    assert next(iter(DataLoader(replay.storage.as_dataset(), 3, collate_fn=copy.copy)))["action"].tolist() == [5, 6, 7]
    assert [len(trajectory.data) for trajectory in replay.query()] == [10]
    for index, cause in ((torch.tensor([4]), "ids run from 5 to 14"), (mask[1:], "mask"), (torch.ones(1), "integers")):
        with pytest.raises(IndexError, match=cause):
            replay[index]


def test_a_deep_copy_is_a_replay_of_its_own():
    replay = SequenceReplayBuffer(100, length=2, stride=2, batch_size=4, alpha=1, samples_per_insert=2)
    replay.extend(episode(10))
    replay.update_priority([4], [1e12])
    other = copy.deepcopy(replay)
    replay.empty()
    other.extend(episode(2, 1), update_priority=False)
    other.update_priority([10], [1])
    assert (len(replay), len(other), other.samples_per_insert) == (0, 12, 2)
    assert (other.sample(wait=True)["index"] == 4).all()
    other.mark_update(torch.tensor([6]))
    assert other.sample(100)["index"].unique().tolist() == [4, 6]


@pytest.mark.parametrize("name", ["set_storage", "set_sampler", "set_writer", "register_save_hook"])
def test_what_cannot_be_replaced_is_refused(name):
    with pytest.raises(TypeError, match="cannot be replaced|hooks"):
        getattr(SequenceReplayBuffer(10, length=2), name)(LazyTensorStorage(10))


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_checkpoint_holds_the_generator(on_disk, prefetch, tmp_path):
    replay, other = (
        SequenceReplayBuffer(100, length=2, batch_size=8, prefetch=prefetch, generator=torch.Generator().manual_seed(n))
        for n in range(2)
    )
    replay.extend(episode(100))
    replay.sample()
    if on_disk:
        replay.dumps(tmp_path)
        other.loads(tmp_path)
    else:
        other.load_state_dict(replay.state_dict())
    assert all(torch.equal(replay.sample()["index"], other.sample()["index"]) for _ in range(4))


@pytest.mark.parametrize("options", [{"sample_from_all": True}, {"p": [0.3, 0.7], "num_buffer_sampled": 4}])
@pytest.mark.parametrize("kind", [partial(SequenceReplayBuffer, length=4, burn_in=2), TransitionReplayBuffer])
def test_demonstrations_beside_online_data(kind, options):
    members = [kind(size, alpha=1, samples_per_insert=1) for size in (40, 100)]
    for env, member in enumerate(members):
        member.extend(stream(env, 0, 150, 10))
    ensemble = ReplayBufferEnsemble(*members, batch_size=64, **options)
    for _ in range(40):
        sample = ensemble.sample()
        for part in sample.set("td_error", (sample["index", "index"] == 124).float()):
            number = int(part["index", "buffer_ids"].max())
            assert (part["observation"][..., 0] == number).all()
            if "validity_mask" in part:
                check(part, 2)
            ensemble[number].update_tensordict_priority(part)
    assert sample.shape[:2].numel() == 64 and (sample["index", "index"] == 124).all()
    assert all(member.wait_to_write(0) and not member.storage.local.drawn for member in members)
    with pytest.raises(ValueError, match="several members"):
        members[0].update_priority(ReplayBufferEnsemble(*members, sample_from_all=True).sample(2)["index"], 1)


def test_an_ensemble_with_a_stock_member():
    members = TransitionReplayBuffer(100, 3), TensorDictReplayBuffer(storage=LazyTensorStorage(100))
    for env, member in enumerate(members):
        member.extend(episode(30, env))
    sample = ReplayBufferEnsemble(*members, sample_from_all=True).sample(8)
    assert sample["observation"][..., 0].tolist() == [[0] * 4, [1] * 4]


def test_samples_for_a_stock_buffer_that_pins_them_do_not_overlap(monkeypatch):
    monkeypatch.setattr(TensorDict, "pin_memory", lambda data: data)  # it needs a GPU
    storage = SequenceStorage(100, state_keys="state", frame_stack={"pixels": 3}, share_frames=True)
    parts = {"storage": storage, "sampler": SequenceSampler(4), "writer": SequenceWriter()}
    replay = TensorDictReplayBuffer(**parts, pin_memory=True)
    replay.extend(episode(10))
    assert all(leaf.is_contiguous() for leaf in replay.sample(3).values(True, True))


def test_the_parts_inside_a_stock_buffer(tmp_path):
    def build():
        return TensorDictReplayBuffer(
            storage=SequenceStorage(100, state_keys=["state"]),
            sampler=SequenceSampler(4, burn_in=2, stride=2, alpha=1, eta=0),
            writer=SequenceWriter(),
            batch_size=200,
        )

    replay = build()
    live = pickle.loads(pickle.dumps(replay))
    for start in (0, 5):
        batch = torch.stack([stream(env, start, 5, 10) for env in range(2)])
        live.extend(batch.set("td_error", torch.ones(2, 5)))
    assert len(replay) == replay.write_count == 20
    sample = replay.sample()
    check(sample, 2, thinned=True)
    assert sample.names == [None, "time"] and sample["index"].shape == sample["priority_weight"].shape == (
        200,
        6,
    )
    sample["td_error"] = torch.where(sample[MASK], (sample["index"] == 2).float(), 1e9)
    live.update_tensordict_priority(sample)
    replay.dumps(tmp_path)
    copies = build(), build()
    copies[0].loads(tmp_path)
    copies[1].load_state_dict(replay.state_dict())
    for other in (replay, *copies, SequenceReplayBuffer.open(replay.storage.path)):
        assert (other.sample(200)["index"] == 2).all()
    replay.update_priority(sample["index"], (sample["index"][:, 0] == 4).float())
    assert (live.sample()["index"] == 4).all()


def test_the_parts_need_each_other():
    with pytest.raises(TypeError, match="SequenceSampler"):
        TensorDictReplayBuffer(storage=SequenceStorage(10), writer=SequenceWriter())
    with pytest.raises(TypeError, match="SequenceStorage"):
        TensorDictReplayBuffer(storage=LazyTensorStorage(10), sampler=SequenceSampler(2), writer=SequenceWriter())
    with pytest.raises(TypeError, match="SequenceWriter"):
        TensorDictReplayBuffer(storage=SequenceStorage(10), sampler=SequenceSampler(2)).extend(episode(2))


def test_transforms():
    norm = ObservationNorm(0.0, 2.0, in_keys=["wide", ("next", "wide")], standard_normal=False)
    replay = SequenceReplayBuffer(100, length=3, stride=3, transform=norm, share_frames=True)
    replay.append_transform(RewardScaling(0.0, 10.0, in_keys=[("next", "reward")]))
    replay.append_transform(lambda data: data.set("written", data["action"] + 1), invert=True)
    data = episode(3)
    replay.extend(data.clone())
    window = replay.sample(1)[0]
    assert torch.equal(window["next", "wide"], data["next", "wide"] * 2.0)
    assert window["next", "reward"].flatten().tolist() == [10, 20, 30]
    assert window["written"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("iterate", [False, True])
def test_the_trainers_hook(iterate):
    replay = SequenceReplayBuffer(100, length=8, stride=1, batch_size=300, alpha=1)
    hook = ReplayBufferTrainer(replay, flatten_tensordicts=True, device=replay.storage.device, iterate=iterate)
    for start in (0, 4):
        batch = torch.stack([stream(env, start, 4, 50) for env in range(3)])
        hook.extend(batch.set(MASK, torch.arange(3)[:, None].expand(3, 4) < 2))
    sample = hook.sample(None)
    check(sample)
    assert sample["validity_mask"].all(1).any() and replay.stats()["write_count"] == 16
    hook.update_priority(sample.set("td_error", (sample["index"] == 3).float()))
    state = hook.state_dict()
    other = SequenceReplayBuffer(100, length=8, stride=1, alpha=1)
    ReplayBufferTrainer(other).load_state_dict(state)
    assert frequencies(other, 2000)[3] == 1


def cartpole(envs=None):
    pytest.importorskip("gymnasium")
    make = partial(GymEnv, "CartPole-v1")
    return (SerialEnv(envs, make) if envs else make()).append_transform(StepCounter())


def assert_unspliced(replay, steps):
    assert replay.write_count == steps
    sample = replay.sample(500)
    inner = sample["validity_mask"][:, 1:]
    for key in ("observation", "step_count"):
        assert torch.equal(sample[key][:, 1:][inner], sample["next", key][:, :-1][inner])
    ends = replay[:]["next", "done"].sum()
    following = with_log(replay, lambda log: log.next)  # every episode is one sequence, across all its chunks
    assert (following[:steps] == torch.arange(steps).numpy()).sum() <= ends + 4
    assert (sample["collector", "traj_ids"][sample["validity_mask"]] >= 0).all()


@pytest.mark.parametrize(("envs", "options"), [(None, {}), (2, {}), (2, {"split_trajs": True})])
def test_batches_of_the_stock_collector(envs, options):
    replay = SequenceReplayBuffer(1000, length=12)
    collector = Collector(cartpole(envs), frames_per_batch=10, total_frames=200, **options)
    for batch in collector:
        replay.extend(batch)
    collector.shutdown()
    assert_unspliced(replay, 200)


def test_a_stock_collector_writes_by_itself():
    replay = SequenceReplayBuffer(1000, length=12)
    collector = Collector(cartpole(2), frames_per_batch=10, total_frames=100, replay_buffer=replay)
    for _ in collector:
        pass
    collector.shutdown()
    assert_unspliced(replay, 100)


@pytest.mark.parametrize(
    ("kind", "envs", "options"),
    [
        (MultiSyncCollector, 2, {"preemptive_threshold": 0.5, "cat_results": "stack"}),
        (MultiSyncCollector, None, {"preemptive_threshold": 0.5, "cat_results": -1}),
        (MultiAsyncCollector, None, {}),
    ],
)
def test_batches_of_stock_multi_collectors(kind, envs, options):
    replay, steps = SequenceReplayBuffer(1000, length=12), 0
    collector = kind([partial(cartpole, envs)] * 2, frames_per_batch=20, total_frames=300, **options)
    try:
        for batch in collector:
            steps += int((batch["collector", "traj_ids"] >= 0).sum())
            replay.extend(batch)
    finally:
        collector.shutdown()
    assert_unspliced(replay, steps)
