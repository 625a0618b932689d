"""
R2D2 with free-running actors
=============================

With its velocities hidden, CartPole cannot be solved from one observation: the policy has to remember.
Two actors write into a prioritized sequence replay on disk at their own pace, and a learner in another
process trains on it with burn-in and n-step targets. Stop the script at any moment and run it again: it
resumes from the stored replay and the learner's last checkpoint.

    python tutorials/04_r2d2.py
    python tutorials/04_r2d2.py --memoryless           # the same without the LSTM, which fails
    python tutorials/04_r2d2.py --learners 2           # DistributedDataParallel ranks
    python tutorials/04_r2d2.py --atari ALE/Pong-v5    # needs gymnasium[atari], OpenCV, and in practice a GPU
"""

import argparse
import math
import os
import statistics
import time
from dataclasses import dataclass, replace
from pathlib import Path

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import torch
import torch.distributed as dist
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.data import Categorical
from torchrl.modules import MLP, ConvNet, EGreedyModule, LSTMModule, QValueModule
from torchrl.objectives import SoftUpdate
from tqdm import tqdm

from torchrl_ext import MultiSyncCollector, R2D2Loss, SequenceReplayBuffer

# %%
# Settings
# --------
# A window is `burn_in` steps that only warm up the LSTM, `length` steps to learn from, and `n_step` more
# for the last targets. `samples_per_insert` is how often, on average, a step is learned from.


@dataclass(frozen=True)
class Settings:
    run: Path
    atari: str | None = None
    memoryless: bool = False
    seed: int = 0
    learners: int = 1
    seconds: float = 600
    target_return: float = 150
    size: int = 50_000
    min_size: int = 1000
    burn_in: int = 4
    length: int = 12
    n_step: int = 5
    batch_size: int = 32
    samples_per_insert: float = 24
    hidden: int = 64
    gamma: float = 0.98
    lr: float = 2e-3
    tau: float = 0.05
    explore_steps: int = 8000


ATARI = {
    **{"seconds": math.inf, "target_return": math.inf, "size": 1_000_000, "min_size": 50_000},
    **{"burn_in": 40, "length": 80, "batch_size": 64, "samples_per_insert": 4, "hidden": 512},
    **{"gamma": 0.997, "lr": 1e-4, "tau": 0.002, "explore_steps": 1_000_000},
}
STATE = ["recurrent_state_h", "recurrent_state_c"]

# %%
# The env and the network
# -----------------------


def env_factory(atari):
    def cartpole():
        # Keep the cart's position and the pole's angle, brought to the same scale.
        space, scale = gym.spaces.Box(-5, 5, (2,)), np.float32([1, 10])
        return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda x: x[::2] * scale, space)

    def game():
        import ale_py

        gym.register_envs(ale_py)
        env = gym.wrappers.AtariPreprocessing(gym.make(atari, frameskip=1))
        return gym.wrappers.FrameStackObservation(env, 4)

    return game if atari else cartpole


def make_network(settings):
    with env_factory(settings.atari)() as env:
        actions = int(env.action_space.n)
    torch.manual_seed(settings.seed)
    hidden, relu = settings.hidden, {"activation_class": nn.ReLU}
    if settings.atari:
        convolutions = ConvNet(4, num_cells=[32, 64, 64], kernel_sizes=[8, 4, 3], strides=[4, 2, 1], **relu)
        scale = [TensorDictModule(lambda pixels: pixels / 255, ["observation"], ["hidden"])]
        encoder = nn.Sequential(convolutions, nn.Linear(64 * 7 * 7, hidden), nn.ReLU())
    else:
        scale, encoder = [], nn.Sequential(nn.Linear(2, hidden), nn.ReLU())
    memory = [] if settings.memoryless else [LSTMModule(hidden, hidden, in_key="hidden", out_key="hidden")]
    return TensorDictSequential(
        *scale,
        TensorDictModule(encoder, ["hidden" if scale else "observation"], ["hidden"]),
        *memory,
        TensorDictModule(MLP(hidden, actions, num_cells=[hidden], **relu), ["hidden"], ["action_value"]),
        QValueModule(spec=Categorical(actions)),
    )


# %%
# The replay
# ----------
# It is a directory, which any process can open at any time, also after a crash. `state_keys` keeps the
# LSTM's state only where a window can start. `frame_stack` stores each Atari frame once, where a plain
# buffer would hold it eight times. With `samples_per_insert`, actors and learners wait for each other,
# so the result does not depend on which of them has the faster hardware.


def make_replay(settings):
    path = settings.run / "replay"
    if path.exists():
        return SequenceReplayBuffer.open(path)
    return SequenceReplayBuffer(
        settings.size,
        path=path,
        batch_size=settings.batch_size,
        burn_in=settings.burn_in,
        length=settings.length,
        bootstrap=settings.n_step,
        stride=settings.length // 2,
        alpha=0.6,
        beta=0.6,
        state_keys=None if settings.memoryless else STATE,
        frame_stack={"observation": 4} if settings.atari else None,
        samples_per_insert=settings.samples_per_insert,
        min_size=settings.min_size,
    )


# %%
# The learner
# -----------
# It knows nothing of the actors: it opens the replay, and leaves a checkpoint next to it. With several
# ranks, each draws its own windows and sets their priorities, and the gradients are averaged.


def learn(rank, settings, stop):
    torch.set_num_threads(1)
    device = torch.device("cuda", rank) if torch.cuda.device_count() >= settings.learners else torch.device("cpu")
    replay = SequenceReplayBuffer.open(settings.run / "replay", device=device, share_frames=True)
    network = make_network(settings).to(device)
    loss = R2D2Loss(network, gamma=settings.gamma, value_rescaling=True)
    target = SoftUpdate(loss, tau=settings.tau)
    optimizer = torch.optim.Adam(network.parameters(), lr=settings.lr, fused=True)
    parts, updates = {"network": network, "loss": loss, "optimizer": optimizer}, 0
    checkpoint = settings.run / "learner.pt"
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location=device)
        updates = saved["updates"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    if parallel := settings.learners > 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        store = dist.FileStore(str(settings.run / "rendezvous"), settings.learners)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=settings.learners)
        loss = nn.parallel.DistributedDataParallel(loss)

    stopping = torch.zeros(1, device=device)
    while not stopping:
        for _ in range(16):
            sample = replay.sample(wait=True)
            loss(sample)["loss"].backward()
            nn.utils.clip_grad_norm_(network.parameters(), 10)
            optimizer.step()
            optimizer.zero_grad()
            target.step()
            replay.update_tensordict_priority(sample)
            updates += 1
        if rank == 0:
            state = {name: part.state_dict() for name, part in parts.items()}
            torch.save({**state, "updates": updates}, checkpoint.with_suffix(".tmp"))
            checkpoint.with_suffix(".tmp").replace(checkpoint)
        stopping.fill_(stop.is_set())
        if parallel:
            dist.all_reduce(stopping)  # The ranks must leave together.
    if parallel:
        del loss  # Gloo can deadlock if the wrapper outlives its process group.
        dist.destroy_process_group()


# %%
# The actors
# ----------
# After `start()` the workers write straight into the replay. This process only passes on the learner's
# weights, which workers take up between two steps, and watches the returns.


def make_collector(settings, policy, replay, **options):
    envs, frames = [env_factory(settings.atari)] * 2, 2 * 8 * 2 * settings.length
    collector = MultiSyncCollector(
        envs, policy, frames_per_batch=frames, envs_per_worker=8, replay_buffer=replay, **options
    )
    collector.set_seed(settings.seed + replay.write_count)
    return collector


def train(settings, make_collector, tasks):
    """Run until every task is at the target return, or the time is up. `tasks` maps names to lists of workers.

    Returns (seconds, steps, mean return) points for each task.
    """
    settings.run.mkdir(parents=True, exist_ok=True)
    (settings.run / "rendezvous").unlink(missing_ok=True)
    replay, checkpoint = make_replay(settings), settings.run / "learner.pt"
    if replay.write_count:
        print(f"Resuming from {len(replay):,} stored steps. To start afresh, delete {settings.run}")
    stop = torch.multiprocessing.get_context("spawn").Event()
    learners = torch.multiprocessing.spawn(learn, (settings, stop), settings.learners, join=False, daemon=True)

    network = make_network(settings)
    explore = EGreedyModule(network[-1].spec, eps_init=1.0, eps_end=0.02)
    kept = ["action", *[("next", key) for key in STATE if not settings.memoryless]]
    policy = TensorDictSequential(network, explore, selected_out_keys=kept)

    def refresh_policy():
        if checkpoint.exists():
            network.load_state_dict(torch.load(checkpoint, map_location="cpu", mmap=True)["network"])
        explore.eps.fill_(max(0.02, 1 - replay.write_count / settings.explore_steps))

    refresh_policy()
    curves = {name: [] for name in tasks}
    with make_collector(settings, policy, replay) as collector, tqdm(initial=replay.write_count, unit=" steps") as bar:
        start = time.monotonic()
        collector.start()
        while not learners.join(timeout=0.1):  # This raises if a learner has failed.
            refresh_policy()
            collector.update_policy_weights_()
            stats, seconds, means = collector.stats(), time.monotonic() - start, {}
            for name, workers in tasks.items():
                recent = [stats[f"worker_{w}/episode_returns"][-100 // len(workers) :] for w in workers]
                means[name] = statistics.fmean([value for own in recent for value in own] or [0])
                curves[name].append((seconds, replay.write_count, means[name]))
            bar.set_postfix(means, refresh=False)
            bar.update(replay.write_count - bar.n)
            solved = stats["episodes"] >= 100 and min(means.values()) >= settings.target_return
            if checkpoint.exists() and (solved or seconds > settings.seconds):
                break
    stop.set()
    while not learners.join():
        pass
    return curves


# %%
# The result
# ----------
# The recurrent policy passes a mean return of 150. The memoryless one stays far below it.


def report(curves, path):
    """Draw and print the results of `train`."""
    figure, axes = plt.subplots(figsize=(6, 3.2), layout="constrained")
    for name, curve in curves.items():
        axes.plot([point[1] for point in curve], [point[2] for point in curve], label=name)
        print("{}: after {:.0f} s and {:,} steps, the mean return is {:.0f}.".format(name, *curve[-1]))
    axes.set(xlabel="env steps", ylabel="mean return, last 100 episodes")
    axes.legend()
    figure.savefig(path)
    print(f"Plot: {path}")


def parse_settings(parser):
    """Add the learner's options to `parser`, and return the settings with all parsed arguments."""
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs"), help="for the replay, checkpoint and plot")
    parser.add_argument("--short", action="store_true", help="only check that it runs")
    parser.add_argument("--seconds", type=float, help="the time limit")
    parser.add_argument("--memoryless", action="store_true", help="leave out the LSTM")
    parser.add_argument("--learners", type=int, default=1, help="DistributedDataParallel ranks")
    parser.add_argument("--atari", metavar="ID", help="such as ALE/Pong-v5; the replay takes 8 GB of disk")
    args = parser.parse_args()
    words = [Path(parser.prog).stem, (args.atari or "cartpole").split("/")[-1], f"seed{args.seed}"]
    run = args.out / "-".join(words + ["memoryless"] * args.memoryless + ["short"] * args.short)
    settings = Settings(run, args.atari, args.memoryless, args.seed, args.learners, **(ATARI if args.atari else {}))
    if args.short:
        settings = replace(settings, seconds=1, size=2000, min_size=200, burn_in=2, length=4, batch_size=2)
    return replace(settings, seconds=args.seconds or settings.seconds), args


if __name__ == "__main__":
    settings, args = parse_settings(argparse.ArgumentParser(description="R2D2 with free-running actors."))
    curves = train(settings, make_collector, tasks={"memoryless" if settings.memoryless else "recurrent": [0, 1]})
    report(curves, args.out / "r2d2.png")
