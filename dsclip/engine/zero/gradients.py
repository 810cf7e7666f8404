"""Abandons a step, or rehearses one, inside DeepSpeed. It has no API for either, so this uses private attributes.

To *rehearse* is to run an update that makes all its allocations and changes no weight.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dsclip.engine.zero.runtime import Engine


class AccumulatedGradients:
    """The gradient that the engine has added up since its last update."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.update_has_begun = False
        """Whether the optimizer has started to change weights since `undoable` was entered."""
        engine.masters.optimizer.register_step_pre_hook(self._note_update)

    def _note_update(self, *_: object) -> None:
        self.update_has_begun = True

    @property
    def can_be_dropped(self) -> bool:
        """Whether `drop` is safe. It is not at ZeRO 3, where an abandoned pass leaves parameters half gathered."""
        return self._engine.settings.stage < 3

    @contextmanager
    def undoable(self) -> Iterator[None]:
        """Wraps an update, and restores the loss scale if it fails.

        After a failure, `update_has_begun` tells whether any weight may have changed.
        """
        self.update_has_begun = False
        scaler_state = self._engine.scaler_state()
        try:
            yield
        except Exception:
            self._engine.load_scaler_state(scaler_state)
            raise

    def drop(self) -> None:
        """Discards the gradient so far, wherever a forward pass, a backward pass or a reduction broke off."""
        deepspeed = self._engine.deepspeed
        self._engine.masters.recover()  # the towers may still hold the EMA's weights
        deepspeed._running_engine_step = False
        deepspeed.zero_grad()
        self._engine.scalar_optimizer.zero_grad()
        if autocast_scaler := deepspeed.torch_autocast_z0_gradscaler:
            autocast_scaler._per_optimizer_states.clear()
        if self._engine.settings.stage:
            deepspeed.optimizer.zero_grad()
            deepspeed.optimizer._backward_hook_state.backward_active_depth = 0
        if not self._engine.settings.reduces_whole_gradients:
            _empty_buckets(deepspeed.optimizer)

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Sets the learning rate and weight decay to 0 for the block, and resets the optimizer's state after it.

        Within the block, `rehearse_update` may be called on gradients of zero.
        """
        engine, optimizer = self._engine, self._engine.masters.optimizer
        scaler_state, vectors_with_state = engine.scaler_state(), set(optimizer.state)
        saved_options = [{key: group[key] for key in ("lr", "weight_decay")} for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group.update(lr=0.0, weight_decay=0.0)
        # DeepSpeed would keep views of the first state that it sees, and so never free the rehearsal's.
        engine.deepspeed.optimizer._hp_optimizer_states_linked = True
        try:
            yield
        finally:
            for group, options in zip(optimizer.param_groups, saved_options, strict=False):
                group.update(options)
            for vector in set(optimizer.state) - vectors_with_state:
                del optimizer.state[vector]
            for state in optimizer.state.values():  # Adagrad has a state from the start
                if "step" in state:
                    state["step"].zero_()
            engine.load_scaler_state(scaler_state)

    def rehearse_update(self) -> None:
        """Runs DeepSpeed's update within `rehearsing`, which makes all its allocations and changes no weight."""
        self._engine.deepspeed.step()


def _empty_buckets(zero_optimizer: Any) -> None:
    """Clears what the optimizer of ZeRO 1 or 2 keeps between a backward pass and the update."""
    for bucket in zero_optimizer.ipg_buckets.values():  # "ipg" buckets hold the gradients that await reduction
        bucket.clear()
    zero_optimizer._release_ipg_buffers()
    zero_optimizer._clear_previous_reduced_grads()
    zero_optimizer.extra_large_param_to_reduce.clear()
    zero_optimizer.params_already_reduced = [False] * len(zero_optimizer.params_already_reduced)
    zero_optimizer._release_preflattened_grad_buffers()
    for group_index in range(len(zero_optimizer.bit16_groups)):
        zero_optimizer.averaged_gradients[group_index] = zero_optimizer.all_grad_tensors[group_index] = None
    if zero_optimizer.cpu_offload:
        zero_optimizer.reset_cpu_buffers()
        zero_optimizer._offload_accumulated_param_ids.clear()
        zero_optimizer._offload_partition_only_param_ids.clear()
        zero_optimizer._offload_unpublished_param_ids.clear()
    else:
        for partition in zero_optimizer.single_partition_of_fp32_groups:
            partition.grad = None
