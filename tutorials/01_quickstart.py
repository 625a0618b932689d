"""
Quickstart: actors, a replay and a learner
==========================================

Three workers play CartPole, and one of them is slow. Their steps go into a sequence replay. A recurrent
Q-learner in another process trains on it, and its weights go back to the workers.

    python tutorials/01_quickstart.py
"""

import argparse
import multiprocessing
import statistics
import time
from pathlib import Path

import gymnasium as gym
import matplotlib.pyplot as plt
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.data import Categorical
from torchrl.modules import MLP, EGreedyModule, LSTMModule, QValueModule
from torchrl.objectives import SoftUpdate
from tqdm import tqdm

from torchrl_ext import MultiSyncCollector, R2D2Loss, SequenceReplayBuffer

# %%
# Envs
# ----
# A worker builds its envs from a function, which may return a gymnasium env as it is. The slow one
# stands for a worker on a busy machine or in a heavy scene.


def make_env():
    # The pole's angle is a tenth the size of the other inputs, and matters most.
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda x: x * (1, 1, 10, 1), None)


class Slow(gym.Wrapper):
    def step(self, action):
        time.sleep(0.001)
        return super().step(action)


def make_slow_env():
    return Slow(make_env())


# %%
# The network
# -----------
# These are TorchRL's own modules. The collector finds the LSTM, carries its state from step to step and
# clears it at each reset.


def make_policy():
    network = TensorDictSequential(
        TensorDictModule(MLP(4, 64, depth=0, activate_last_layer=True), ["observation"], ["hidden"]),
        LSTMModule(64, 64, in_key="hidden", out_key="hidden"),
        TensorDictModule(MLP(64, 2, num_cells=[64], activation_class=torch.nn.ReLU), ["hidden"], ["action_value"]),
        QValueModule(action_space="categorical"),
    )
    return TensorDictSequential(network, EGreedyModule(Categorical(2)))


# %%
# The learner
# -----------
# This runs in its own process. The replay that it is handed is a live view of the same files, so it sees
# every later write, and the priorities that it sets hold for everyone. `sender` takes its weights to the workers.


def learn(replay, sender, seed):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    policy = make_policy().to(device)
    network, explore = policy
    loss = R2D2Loss(network, gamma=0.98, value_rescaling=True)
    target = SoftUpdate(loss, tau=0.05)
    optimizer = torch.optim.Adam(network.parameters(), lr=2e-3, fused=True)
    while True:
        for _ in range(16):
            sample = replay.sample(wait=True).to(device)  # [32 windows, 4 + 12 + 5 steps]
            loss(sample)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
            target.step()
            replay.update_tensordict_priority(sample)
        explore.eps.fill_(max(0.02, 1 - replay.write_count / 8000))
        sender.send(policy)


# %%
# Collecting
# ----------
# A batch is `[workers, envs, time]`, and `batch[i]` is always worker `i`. It is due once two of the three
# workers have filled their rows. The slow worker's rows end in a bubble, where `("collector", "mask")` is
# False; it goes on from there in the next batch, and the replay joins the pieces and drops the bubbles.
# With `samples_per_insert`, collecting and learning wait for each other.


def train(seed, target_return, seconds):
    windows = {"burn_in": 4, "length": 12, "bootstrap": 5, "stride": 6}
    replay = SequenceReplayBuffer(50_000, **windows, batch_size=32, alpha=0.6, samples_per_insert=20, min_size=300)
    torch.manual_seed(seed)
    collector = MultiSyncCollector(
        [make_env, make_env, make_slow_env],
        make_policy(),
        frames_per_batch=3 * 4 * 32,
        envs_per_worker=4,
        preemptive_threshold=2 / 3,
    )
    collector.set_seed(seed)
    spawn = multiprocessing.get_context("spawn")
    learner = spawn.Process(target=learn, args=(replay, collector.weight_sender(), seed), daemon=True)
    learner.start()

    returns, curve, start = [], [], time.monotonic()
    bar = tqdm(total=target_return, bar_format="mean return {n:3.0f}/{total} {bar} {elapsed}{postfix}")
    with collector, bar, replay.writing(chunk_steps=collector.frames_per_batch):
        for batch in collector:
            replay.extend(batch)
            while not replay.wait_to_write(timeout=1) and learner.is_alive():
                pass
            assert learner.is_alive(), "the learner has failed"

            returns += collector.episodes()["return"].tolist()
            mean_return = statistics.fmean(returns[-45:] or [0])
            curve.append((time.monotonic() - start, mean_return))
            bar.n = min(mean_return, target_return)
            bar.set_postfix(steps=replay.write_count)
            if collector.policy_version and (mean_return >= target_return or curve[-1][0] > seconds):
                break
        learner.kill()
        learner.join()
    return curve, collector.stats()


# %%
# The result
# ----------
# The return rises from about 20, which is random play. The slow worker gave fewer steps, and held up nobody.


def plot(curve, stats, path):
    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3), width_ratios=(2, 1), layout="constrained")
    left.plot(*zip(*curve))
    left.set(xlabel="seconds", ylabel="mean return of recent episodes", ylim=(0, None), title="CartPole")
    right.bar(["0", "1", "2 (slow)"], [stats[f"worker_{w}/frames"] for w in range(3)])
    right.set(xlabel="worker", title="Real steps")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A recurrent Q-learner on CartPole.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs"), help="the directory for the plot")
    parser.add_argument("--short", action="store_true", help="only check that it runs")
    args = parser.parse_args()
    curve, stats = train(args.seed, target_return=200, seconds=1 if args.short else 160)
    plot(curve, stats, args.out / "quickstart.png")
    print(f"Mean return {curve[-1][1]:.0f} after {curve[-1][0]:.0f} s. Plot: {args.out / 'quickstart.png'}")
