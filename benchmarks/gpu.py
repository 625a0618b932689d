"""Checks and times what uses a GPU. A check that fails ends the run.

feed: samples of 64 windows of 120 Atari steps with LSTM-256 state, from the replay to the device.
collection: the policies of `benchmarks.collection` with their weights on the device, sent after each batch.
inference: 32 envs that sleep 20 ms a step, under an MLP of 25M parameters, as in `benchmarks.inference`.
weights: a learner on the device changes that MLP and sends it, and two workers take one step with it.

With `--device cpu` it runs anywhere, and says nothing about a GPU.
"""

import argparse
import time
import warnings
from functools import partial

import torch
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer

from benchmarks import inference, replay
from benchmarks.envs import Sleeper, cartpole, pong, wrapped
from benchmarks.harness import WARM_STEPS, change_weights, iterating, rate, report
from benchmarks.policies import categorical, categorical_actor, pixels
from torchrl_ext import MultiSyncCollector


def check(condition, what):
    if not condition:
        raise SystemExit(f"FAILED: {what}")
    print(f"ok: {what}", flush=True)


def finish(device):
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def feed(device, options):
    work, rates = replay.Workload(pixels=True, size=20_000), {}

    def filled(**keywords):
        torch.manual_seed(0)
        buffer = work.ours(generator=torch.Generator().manual_seed(0), **keywords)
        work.fill(buffer)
        return buffer

    def draw(buffer):
        buffer.sample().to(device)
        finish(device)
        return 1

    columns = work.burn_in + work.length
    for name, storage_device in (("stock", "cpu"), ("stock, stored on the device", device)):
        stock = TensorDictReplayBuffer(
            storage=LazyTensorStorage(work.size, device=storage_device),
            sampler=SliceSampler(slice_len=columns, end_key=("next", "done"), cache_values=True),
            batch_size=replay.BATCH * columns,
        )
        work.fill(stock)
        draw(stock)
        rates[name] = rate(partial(draw, stock), options.seconds)
    plain = filled()
    expected = [plain.sample() for _ in range(3)]
    rates["sample().to(device)"] = rate(partial(draw, plain), options.seconds)
    for prefetch in (0, 2):
        buffer = filled(device=device, prefetch=prefetch)
        samples = [buffer.sample() for _ in expected]
        same = all(got.device.type == device.type and (got.cpu() == own).all() for got, own in zip(samples, expected))
        check(same, f"with prefetch={prefetch}, samples are on {device} and equal those on the CPU")
        rates[f"device=, prefetch={prefetch}"] = rate(partial(draw, buffer), options.seconds)
        buffer.shutdown()
    report("feed", rates, unit="samples/s")


def collection(device, options):
    steps, on_device = 128, {"policy_device": device, "env_device": "cpu", "storing_device": "cpu"}
    groups = {
        "Collector": {"stock": on_device, "ours": on_device, "stock, device=": {"device": device}},
        "MultiSyncCollector": {"stock": on_device, "ours": on_device, "ours, workers on the CPU": {}},
    }
    groups["Collector"] |= {"ours, device=": {"device": device}, "ours, on the CPU": {"policy_device": "cpu"}}
    groups["MultiSyncCollector"]["ours, batched"] = {"policy_device": device, "batched_inference": True}
    for task, make, network, envs in (("CartPole", cartpole, categorical, 1), ("Pong", pong, pixels, 8)):
        for cls, forms in groups.items():
            workers, rates = 1 if cls == "Collector" else options.collectors, {}
            factory = partial(wrapped, make, envs)
            for name, keywords in forms.items():
                with iterating(
                    f"{name.split(',')[0]}.{cls}",
                    factory if cls == "Collector" else [factory] * workers,
                    lambda network=network: network().to(device),
                    frames_per_batch=workers * envs * steps,
                    warm_frames=workers * envs * (WARM_STEPS if "CPU" in name else steps),
                    between=change_weights,
                    **keywords,
                ) as run:
                    rates[name] = run(options.seconds)
            report(f"{task}, {cls}, {workers} × {envs} envs", rates)


def make_policy(options, device="cpu"):
    return categorical_actor(inference.large_network(options.width)).to(device)


@torch.no_grad()
def acted_with(policy, batch, device):
    """Whether the stored logits and log-probabilities are this policy's."""
    steps = batch.reshape(-1).to(device)
    distribution = policy.get_dist(steps.select("observation"))
    close = partial(torch.allclose, rtol=1e-2, atol=1e-3)
    return close(distribution.logits, steps["logits"].log_softmax(-1)) and close(
        distribution.log_prob(steps["action"]), steps["action_log_prob"]
    )


def watched_cartpole():
    env = cartpole()
    env.uses_cuda = torch.cuda.is_initialized
    return env


def batched_inference(device, options):
    policy, keywords = make_policy(options, device), {"policy_device": device, "batched_inference": True}
    with MultiSyncCollector([watched_cartpole] * 4, policy, frames_per_batch=4 * 32, **keywords) as collector:
        runs = []
        for _ in range(2):
            collector.set_seed(0)
            runs.append(collector.next())
        check(acted_with(policy, runs[0], device), "each step has the policy's outputs for its own observation")
        check(torch.equal(runs[0]["action"], runs[1]["action"]), "a seed repeats the actions")
        check(not any(collector.call_env("uses_cuda")), "no worker uses CUDA")
    make_env = partial(Sleeper, inference.STEP_SECONDS)
    work = inference.Workload(make_env, partial(make_policy, options), options.workers, 1, steps=32, warm_steps=128)
    rates = {}
    for name, keywords in (("batched", {"policy_device": device}), ("stock-threads", {"device": device})):
        with work.contender(name, **keywords) as run:
            rates[name] = run(options.seconds)
    rates["envs alone"] = options.workers / inference.STEP_SECONDS
    report("inference", rates, [("batched", "stock-threads"), ("batched", "envs alone")])


def weights(device, options):
    policy, times = make_policy(options, device), {}
    forms = {
        "workers on the CPU": {},
        f"workers on {device}": {"policy_device": device},
        "batched": {"policy_device": device, "batched_inference": True},
        "batched, by weight_sender()": {"policy_device": device, "batched_inference": True},
    }
    for name, keywords in forms.items():
        with MultiSyncCollector([cartpole] * 2, policy, frames_per_batch=2, **keywords) as collector:
            send = collector.weight_sender().send if "sender" in name else collector.update_policy_weights_
            spent, began = [], time.perf_counter()
            while len(spent) < 5 or time.perf_counter() - began < options.seconds:
                with torch.no_grad():
                    for parameter in list(policy.parameters())[-2:]:
                        parameter.copy_(torch.randn(parameter.shape))
                finish(device)
                start = time.perf_counter()
                send(policy)
                batch = collector.next()
                spent.append(time.perf_counter() - start)
            check(acted_with(policy, batch, device), f"{name}: the next step has the new weights")
            times[name] = 1e3 * sorted(spent)[len(spent) // 2]
    report("weights", times, unit="ms from the update to the batch")


def main():
    rows = {"feed": feed, "collection": collection, "inference": batched_inference, "weights": weights}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--rows", nargs="+", choices=rows, default=list(rows))
    parser.add_argument("--seconds", type=float, default=5, help="the least length of each timing")
    parser.add_argument("--width", type=int, default=2048, help="of the MLP")
    parser.add_argument("--workers", type=int, default=32, help="in the inference row")
    parser.add_argument("--collectors", type=int, default=4, help="workers in the collection row")
    options = parser.parse_args()
    device = options.device
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU; `--device cpu` runs the same code without one")
    warnings.simplefilter("ignore")
    print(f"{torch.cuda.get_device_name(device) if device.type == 'cuda' else device}, torch {torch.__version__}\n")
    for row in options.rows:
        rows[row](device, options)


if __name__ == "__main__":
    main()
