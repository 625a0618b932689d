"""Policies, factories and generators on a GPU."""

import copy
from functools import partial

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.data import Categorical
from torchrl.envs import GymEnv, ObservationNorm
from torchrl.modules import EGreedyModule

from tests.collectors import world
from tests.collectors.world import counts, marker, take
from tests.tracing.zoo import assert_close
from torchrl_ext import Collector, MultiSyncCollector

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Holding(nn.Linear):
    """Holds the GPU in every way that `Module.to` overlooks. Reports where it ran, and whether CUDA is in use."""

    def __init__(self):
        super().__init__(4, 1, device="cuda")
        self.scale, self.parts = torch.tensor([2.0], device="cuda"), {"shift": [torch.ones(1, device="cuda")]}
        self.device, self.named_device = torch.device("cuda"), "cuda:0"

    def forward(self, x):
        value = super().forward(x.to(self.device).to(self.named_device)) * self.scale + self.parts["shift"][0]
        return value, torch.full_like(value, value.is_cuda), torch.full_like(value, torch.cuda.is_initialized())


def holding():
    values = TensorDictModule(Holding(), ["observation"], ["value", "on_gpu", "in_use"])
    explore = EGreedyModule(Categorical(3), eps_init=0.0, eps_end=0.0, device="cuda")
    return TensorDictSequential(values, world.policy(), explore)


@needs_gpu
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("device", [None, "cpu", "cuda"])
@pytest.mark.parametrize("by_factory", [False, True])
def test_what_a_policy_holds_moves_to_the_workers_device(by_factory, device, batched):
    policy = holding()
    source = {"policy_factory": lambda: copy.deepcopy(policy)} if by_factory else {"policy": policy}
    keywords = {"policy_device": device, "storing_device": "cpu", "batched_inference": batched}
    with MultiSyncCollector(counts(2), frames_per_batch=8, **source, **keywords) as collector:
        collector.next()
        if not by_factory:
            policy[0].module.scale = torch.tensor([3.0], device="cuda")
        batch = collector.next()
    torch.testing.assert_close(batch["value"], policy[0].module(batch["observation"])[0].cpu())
    assert (batch["on_gpu"] == (device == "cuda")).all() and (batch["in_use"] == (device == "cuda")).all()


@needs_gpu
def test_a_policy_that_a_factory_builds_on_the_gpu_moves_whole():
    with MultiSyncCollector(counts(1), policy_factory=holding, frames_per_batch=4, policy_device="cpu") as collector:
        assert not collector.next()["on_gpu"].any()


@needs_gpu
@pytest.mark.parametrize("device", [None, "cpu", "cuda"])
@pytest.mark.parametrize("instance", [False, True])
def test_envs_and_hooks_that_hold_gpu_tensors(instance, device):
    loc = torch.full((3,), 100.0, device="cuda")

    def make():
        norm = ObservationNorm(loc, torch.ones_like(loc), ["observation"])
        return GymEnv("Pendulum-v1", device=loc.device).append_transform(norm)

    policy = TensorDictModule(
        lambda x: (x[..., :1] * 0, torch.tensor(x.is_cuda)), ["observation"], ["action", "on_gpu"]
    )
    keywords = {"env_device": device, "policy_device": "cuda", "pre_collect_hook": partial(torch.sum, loc)}
    with MultiSyncCollector([make() if instance else make], policy, frames_per_batch=4, **keywords) as collector:
        batch = collector.next()
    assert batch["on_gpu"].all()
    assert batch["observation"].device.type == (device or "cuda") and (batch["observation"] > 90).all()


def drawing():
    """Shows the state of the GPU's generator, on a GPU that the collector is not told of."""

    def seed(observation):
        return torch.full(observation.shape[:-1], torch.cuda.initial_seed() % (1 << 62))

    return TensorDictSequential(marker().cuda(), TensorDictModule(seed, ["observation"], ["seed"]))


@needs_gpu
@pytest.mark.parametrize("backend", ["process", "inline"])
def test_workers_generators_are_seeded_and_the_callers_is_untouched(backend):
    torch.cuda.manual_seed(5)
    before, seeds = torch.cuda.get_rng_state(), []
    with MultiSyncCollector(counts(2), policy_factory=drawing, frames_per_batch=4, backend=backend) as collector:
        for seed in (None, 1, 2, 1):
            if seed:
                collector.set_seed(seed)
            seeds.append(collector.next()["seed"][:, 0].tolist())
    assert seeds[1] == seeds[3] and len({5, *seeds[0], *seeds[1], *seeds[2]}) == 7
    with Collector(world.Count(), drawing(), frames_per_batch=2) as collector:
        collector.set_seed(3)
        assert (collector.next()["seed"] != 5).all()
    assert torch.equal(torch.cuda.get_rng_state(), before)


class Telling(world.Count):
    uses_cuda = property(lambda self: torch.cuda.is_initialized())


@needs_gpu
def test_only_the_inference_process_uses_the_gpu():
    policy = TensorDictSequential(marker(1.0, size=1 << 19), world.recurrent_policy())
    envs = [partial(Telling, tag) for tag in (1, 2, 3)]

    def run(policy, **keywords):
        with MultiSyncCollector(envs, policy, frames_per_batch=3 * 6, **keywords) as collector:
            collector.set_seed(0)
            batches = take(collector, 1)
            for update in ({1: marker(2.0, 1 << 19)}, marker(3.0, 1 << 19)):
                collector.update_policy_weights_(update, model_id="policy.module[0]")
                batches.append(collector.next())
            assert not any(collector.get_distant_attr("env.uses_cuda"))
            return batches, repr(collector)

    expected = run(policy)[0]
    batches, description = run(copy.deepcopy(policy).cuda(), policy_device="cuda", batched_inference=True)
    assert "on cuda" in description
    assert_close(torch.cat(batches, -1), torch.cat(expected, -1))


@pytest.mark.parametrize("by_collector", [False, True])
def test_the_compiled_parts_of_a_call_share_one_generation_of_cuda_graphs(by_collector, monkeypatch):
    """The outputs of an earlier generation are void."""
    from torch._inductor.cudagraph_trees import CUDAGraphTreeManager, MarkStepBox

    monkeypatch.setattr(MarkStepBox, "mark_step_counter", 0)
    generations = []

    def backend(graph, _):
        return lambda *inputs: (generations.append(CUDAGraphTreeManager.get_curr_generation()), graph(*inputs))[1]

    parts = [nn.Sequential(nn.Linear(3, 8)), nn.Sequential(nn.Linear(8, 1))]
    parts = parts if by_collector else [torch.compile(part, backend=backend) for part in parts]
    policy = TensorDictSequential(
        TensorDictModule(parts[0], ["observation"], ["hidden"]), TensorDictModule(parts[1], ["hidden"], ["action"])
    )
    options = {"backend": backend} if by_collector else None
    with Collector(GymEnv("Pendulum-v1"), policy, frames_per_batch=3, compile_policy=options) as collector:
        collector.next()
    assert len(generations) >= 3 and len(set(generations)) == 3
