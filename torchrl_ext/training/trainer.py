"""`prepare_trainer`: makes one TorchRL trainer right on batches that hold bubbles and cuts."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from tensordict import TensorDictBase
from torchrl.objectives import A2CLoss, PPOLoss, ReinforceLoss
from torchrl.objectives.value import GAE, ValueEstimatorBase
from torchrl.trainers import BatchSubSampler, ReplayBufferTrainer, Trainer, ValueEstimatorHook
from torchrl.trainers.algorithms import OnPolicyTrainer

from torchrl_ext._private import drop_prefetched, replace_hooks
from torchrl_ext.batch import CUT, MASK, SHIFTED_VALID, flags_of, undo_cuts, with_flags

Hook = Callable[..., Any]


def prepare_trainer(trainer: Trainer) -> Trainer:
    """Mend, in place, the parts of `trainer` that mishandle short rows, and return it.

    Call it after registering your hooks; calling it again is harmless. Only this trainer's objects change:

    - GAE, and PPO's `normalize_advantage` after it, leave bubbles out of their mean and deviation.
    - With an on-policy loss, the replay buffer is emptied before each write, so that an epoch sees each
      real step of the current batch once, and nothing else.
    - `BatchSubSampler` skips rows that are all bubble.
    - TorchRL's logging hooks do not count a cut as the end of an episode.

    Args:
        trainer: a `torchrl.trainers.Trainer`, such as a `PPOTrainer` or a `SACTrainer`, with any collector.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"prepare_trainer needs a torchrl.trainers.Trainer, got {type(trainer).__name__}.")
    loss = trainer.loss_module
    on_policy = isinstance(trainer, OnPolicyTrainer) or isinstance(loss, (PPOLoss, A2CLoss, ReinforceLoss))

    def mend(stage: str, hook: Hook) -> Hook:
        owner: Any = getattr(hook, "__self__", hook)
        _mask_estimator(owner.value_estimator if isinstance(owner, ValueEstimatorHook) else owner)
        if isinstance(owner, BatchSubSampler):
            return partial(_without_empty_rows, hook)
        if isinstance(owner, ReplayBufferTrainer) and on_policy and not trainer.async_collection:
            if hook == owner.extend:
                return partial(_extend_afresh, owner)
            if hook == owner.sample:
                return partial(_sample_if_enough, owner)
        if stage.endswith("_log") and type(owner).__module__.startswith("torchrl."):
            return partial(_without_cuts, hook)
        return hook

    replace_hooks(trainer, mend)
    for module in getattr(loss, "modules", tuple)():
        _mask_estimator(module)
    return trainer


def _mask_estimator(estimator: Any) -> None:
    if isinstance(estimator, GAE) and estimator.tensor_keys.valid is None:
        estimator.register_forward_pre_hook(_choose_valid_key)
    if isinstance(estimator, ValueEstimatorBase):
        estimator.register_forward_pre_hook(_drop_shifted_valid)
        estimator.register_forward_hook(_restore_shifted_valid)


def _choose_valid_key(gae: GAE, args: tuple[Any, ...]) -> None:
    """Name the mask only when it is there: GAE fails without it, and a stock collector may write none."""
    masked = args and isinstance(args[0], TensorDictBase) and args[0].get(MASK, None) is not None
    gae.tensor_keys.valid = MASK if masked else None


def _drop_shifted_valid(estimator: ValueEstimatorBase, args: tuple[Any, ...]) -> None:
    """Cuts are all that an estimator needs, and in the exact mask it would take a termination for a truncation."""
    if args and isinstance(args[0], TensorDictBase) and args[0].get(MASK, None) is not None:
        args[0].pop(SHIFTED_VALID, None)


def _restore_shifted_valid(estimator: ValueEstimatorBase, args: tuple[Any, ...], batch: Any) -> None:
    """This key is how PPO learns of bubbles. With `shifted=True`, the estimator has marks of its own in it."""
    if isinstance(batch, TensorDictBase) and (mask := batch.get(MASK, None)) is not None:
        valid = batch.get(SHIFTED_VALID, mask)
        batch[SHIFTED_VALID] = valid & mask.reshape(*mask.shape, *[1] * (valid.ndim - mask.ndim))


def _without_empty_rows(sub_sample: Hook, batch: TensorDictBase) -> TensorDictBase:
    if batch.ndim > 1 and (mask := batch.get(MASK, None)) is not None and not mask.any(-1).all():
        batch = batch[mask.any(-1)]
    return sub_sample(batch)


def _extend_afresh(hook: ReplayBufferTrainer, batch: TensorDictBase) -> TensorDictBase:
    drop_prefetched(hook.replay_buffer)
    hook.replay_buffer.empty(empty_write_count=False)
    if hook.iterate:
        hook.replay_buffer_iter = iter(hook.replay_buffer)
    return hook.extend(batch)


def _sample_if_enough(hook: ReplayBufferTrainer, batch: TensorDictBase) -> TensorDictBase:
    """End the epoch, rather than the run, when `drop_last` leaves a short batch no minibatch."""
    buffer = hook.replay_buffer
    if getattr(buffer.sampler, "drop_last", False) and len(buffer) < (hook.batch_size or buffer.batch_size):
        raise StopIteration
    return hook.sample(batch)


def _without_cuts(log: Hook, batch: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(batch, TensorDictBase) and (cut := batch.get(CUT, None)) is not None and cut.any():
        batch = with_flags(batch, undo_cuts(flags_of(batch)))
    return log(batch, *args, **kwargs)
