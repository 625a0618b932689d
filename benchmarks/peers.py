"""The contenders without a collector.

Each `_*_loop` is a generator that steps its envs for a while, and yields the number of frames made.
`network` is from `plain_torch`. Processes are forked, so build these contenders before any collector.
"""

import multiprocessing
from contextlib import closing, contextmanager
from functools import partial

import gymnasium as gym
import numpy as np
import torch

from benchmarks.harness import STEPS, WORKERS, rate


def _random_loop(make, count):
    envs = [make() for _ in range(count)]
    for env in envs:
        env.reset()
    actions = [_as_list(np.array([env.action_space.sample() for env in envs])) for _ in range(STEPS)]
    while True:
        for chosen in actions:
            for env, action in zip(envs, chosen):
                _, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    env.reset()
        yield STEPS * count


def _as_list(actions):
    """Discrete envs check Python's integers faster than numpy's."""
    return actions.tolist() if actions.ndim == 1 else list(actions)


def _session(network, example):
    import onnxruntime

    program = torch.onnx.export(network.eval(), example, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options, ["CPUExecutionProvider"])


def _bind(session, inputs, outputs):
    binding = session.io_binding()
    sides = (binding.bind_input, session.get_inputs(), inputs), (binding.bind_output, session.get_outputs(), outputs)
    for bind, arguments, arrays in sides:
        for argument, array in zip(arguments, arrays, strict=True):
            bind(argument.name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
    return binding


def _traced_loop(make, count, network):
    """Each step has its own binding, so ONNX Runtime reads and writes the stored arrays with no copy."""
    envs, rng = [make() for _ in range(count)], np.random.default_rng()
    observation = np.stack([[env.reset()[0] for env in envs]] * (STEPS + 1))
    final_observation, noise = observation.copy(), network.noise(rng, (STEPS, count))
    states = [np.zeros((STEPS + 1, count, size), np.float32) for size in network.state_sizes]
    reward, (terminated, truncated) = np.zeros((STEPS, count), np.float32), np.zeros((2, STEPS, count), bool)
    inputs = observation, noise, *states
    example = tuple(torch.tensor(array[0]) for array in inputs)
    action, score = (np.stack([output.detach().numpy()] * STEPS) for output in network(*example)[:2])
    outputs = action, score, *(state[1:] for state in states)
    session = _session(network, example)
    bindings = [_bind(session, [array[t] for array in inputs], [array[t] for array in outputs]) for t in range(STEPS)]
    while True:
        for array in (observation, *states):
            array[0] = array[-1]
        noise[:] = network.noise(rng, (STEPS, count))
        terminated[:] = truncated[:] = False
        for t, binding in enumerate(bindings):
            session.run_with_iobinding(binding)
            for i, chosen in enumerate(_as_list(action[t])):
                seen, reward[t, i], ended, timed_out, _ = envs[i].step(chosen)
                if ended or timed_out:
                    final_observation[t, i], terminated[t, i], truncated[t, i] = seen, ended, timed_out
                    seen, _ = envs[i].reset()
                    for state in states:
                        state[t + 1, i] = 0
                observation[t + 1, i] = seen
        yield STEPS * count


def _warmed(loop):
    """`run(seconds)` for a loop, whose first value includes its set-up."""
    next(loop)
    return partial(rate, partial(next, loop))


def _serve(loop, pipe):
    run = _warmed(loop)
    while seconds := pipe.recv():
        pipe.send(run(seconds))


@contextmanager
def _independent(loop):
    """Runs a loop in each of several processes, which never wait for each other."""
    context = multiprocessing.get_context("fork")
    pipes, children = [], []
    for _ in range(WORKERS):
        pipe, theirs = context.Pipe()
        children.append(context.Process(target=_serve, args=(loop, theirs), daemon=True))
        children[-1].start()
        theirs.close()
        pipes.append(pipe)

    def run(seconds):
        for pipe in pipes:
            pipe.send(seconds)
        return sum(pipe.recv() for pipe in pipes)

    try:
        run(0.1)  # Waits for the set-up.
        yield run
    finally:
        for child in children:
            child.kill()
            child.join()


def envs_alone(make, count):
    """Raw envs under random actions that were drawn beforehand, storing nothing."""
    return _independent(_random_loop(make, count))


def traced(make, count, network):
    """Raw envs under the network in ONNX Runtime, stored into numpy."""
    return _independent(_traced_loop(make, count, network))


def _vector_loop(network, count, observation, ids, step):
    """Acts in plain torch, storing nothing. Of `count` envs, `ids` selects those that `observation` is from.

    `step(action, ids)` returns the next observations, which of them end an episode, and their `ids`.
    After an episode's end, an env's next step only resets it, and is not a frame.
    """
    rng, done = np.random.default_rng(), np.zeros(len(observation), bool)
    states = [np.zeros((count, size), np.float32) for size in network.state_sizes]
    while True:
        frames = 0
        with torch.inference_mode():
            for noise in torch.from_numpy(network.noise(rng, (32, len(observation)))):
                before = [torch.from_numpy(state[ids]) for state in states]
                action, _, *after = network(torch.from_numpy(observation), noise, *before)
                for state, value in zip(states, after):
                    state[ids] = value.numpy() * ~done[:, None]
                frames += len(done) - np.count_nonzero(done)
                observation, done, ids = step(action.numpy(), ids)
        yield frames


@contextmanager
def gymnasium(make, count, network, asynchronous):
    """One of gymnasium's vector envs."""
    kind = partial(gym.vector.AsyncVectorEnv, context="fork") if asynchronous else gym.vector.SyncVectorEnv

    def step(action, ids):
        observation, _, terminated, truncated, _ = envs.step(action)
        return observation, terminated | truncated, ids

    with closing(kind([make] * count, copy=False)) as envs:
        yield _warmed(_vector_loop(network, count, envs.reset(seed=0)[0], slice(None), step))


@contextmanager
def envpool(task, count, network, threads, asynchronous):
    """EnvPool's `task`. If asynchronous, half of the envs step while the network acts for the others."""
    import envpool

    def step(action, ids):
        observation, _, terminated, truncated, info = envs.step(action, ids)
        return observation, terminated | truncated, info["env_id"]

    batch = count // 2 if asynchronous else count
    with closing(envpool.make_gymnasium(**task, num_envs=count, batch_size=batch, num_threads=threads)) as envs:
        envs.async_reset()
        observation, *_, info = envs.recv()
        yield _warmed(_vector_loop(network, count, observation, info["env_id"], step))
