"""The DeepSpeed engine, driven so that any number of backward calls make one exact step."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from dsclip.dist.comm import Comm
from dsclip.engine.json.settings import Settings
from dsclip.engine.optim.json_schedulers import without_an_update
from dsclip.engine.optim.muon import MatrixShape, Muon
from dsclip.engine.optim.optimizers import UpdateRule
from dsclip.engine.startup import deepspeed, make_process_group, use_deterministic_kernels
from dsclip.engine.zero.accumulation import accumulate_without_copies
from dsclip.engine.zero.masters import MasterWeights
from dsclip.errors import UserError
from dsclip.utils.console import silenced

_SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


@dataclass(frozen=True)
class Group:
    """Parameters that share a learning rate and a weight decay."""

    parameters: dict[str, nn.Parameter]
    lr_factor: float
    """Their learning rate over the schedule's, from `UpdateRule.lr_factor`."""
    decays: bool
    matrices: dict[str, MatrixShape] = field(default_factory=dict)
    """For Muon: the shapes of all its parameters, or of none."""

    def for_optimizer(self) -> dict[str, Any]:
        """The group as a torch optimizer takes it."""
        options = {} if self.decays else {"weight_decay": 0.0}
        return {"params": list(self.parameters.values()), "lr_factor": self.lr_factor, **options}


@dataclass(frozen=True)
class Update:
    """What one step of the optimizer did."""

    applied: bool
    rate: float
    """The schedule's learning rate."""
    gradient_norm: float
    """Before clipping; infinite if the step was skipped."""


class Engine:
    """Trains `towers` through DeepSpeed, and `scalars` (the temperature) beside it.

    Inside a 16-bit engine a scalar stalls, so the scalars stay in fp32 with an optimizer of their own.
    The scheduler drives that optimizer, and the towers' groups follow it.
    """

    def __init__(
        self,
        towers: nn.Module,
        groups: list[Group],
        scalars: list[nn.Parameter],
        settings: Settings,
        micro: int,
        rule: UpdateRule,
        comm: Comm,
    ) -> None:
        self.settings, self._comm, self._scalars = settings, comm, scalars
        self.updates = 0
        self._norm = math.inf
        self._trains_scalars = not rule.only_own_rates
        self.scalar_optimizer = rule.optimizer([{"params": scalars, "weight_decay": 0.0}])
        self._scheduler = rule.scheduler(self.scalar_optimizer)

        self.trained = parameters = {name: p for group in groups for name, p in group.parameters.items()}
        unrounded = {name: p.detach() for name, p in parameters.items()}
        optimizer = rule.optimizer([group.for_optimizer() for group in groups])
        self.deepspeed = self._initialize(towers, optimizer, micro)
        if comm.world == 1 and settings.reduces_whole_gradients:
            self.deepspeed.enable_backward_allreduce = False  # it would copy and round every gradient, for nobody
        if settings.stage == 1 and settings.offload_optimizer:
            # DeepSpeed would add up 16-bit reductions in an fp32 copy of each group, on the GPU. Stage 1 reduces
            # once a step, so there is nothing to add up, and each bucket can go straight to the host.
            self.deepspeed.optimizer._use_compact_grad_partition_buffer = lambda group: False
        accumulate_without_copies(self.deepspeed.optimizer, settings)
        self.masters = MasterWeights(self.deepspeed.optimizer, settings.stage, parameters, comm)
        if settings.weights_dtype != torch.float32:
            # DeepSpeed makes its fp32 weights from the rounded ones.
            self.masters.fill(self.masters.weights, lambda name, at, size: unrounded[name].view(-1)[at : at + size])
        if isinstance(optimizer, Muon):
            shapes = {name: shape for group in groups for name, shape in group.matrices.items()}
            optimizer.bind(self.masters.matrices(shapes), comm)
        self.masters.optimizer.register_step_pre_hook(self._clip_before_update)
        self._scaler = getattr(self.deepspeed.optimizer, "loss_scaler", None)
        if self._scaler is not None:
            self._scaler.raise_error_at_min_scale = False  # the trainer stops, with advice

    def _initialize(self, towers: nn.Module, optimizer: torch.optim.Optimizer, micro: int) -> Any:
        if self.settings.weights_dtype == torch.float16 and not deepspeed().get_accelerator().is_fp16_supported():
            raise UserError('This device has no fp16. Use --ds_config cpu, or set "fp16.enabled" to false.')
        config = self.settings.for_engine(micro, sum(p.numel() for p in towers.parameters()))
        if self.settings.deterministic:
            use_deterministic_kernels()
        try:
            with silenced():
                make_process_group()
                return deepspeed().initialize(model=towers, optimizer=optimizer, config=config)[0]
        except (AssertionError, ValueError) as error:
            reason = " ".join(str(error).split("For further information")[0].split())
            raise UserError(f"DeepSpeed refuses its JSON: {reason}") from error

    def encode(self, side: str, inputs: Any) -> Tensor:
        """Run one tower, "image" or "text", on a chunk."""
        self.masters.recover()
        # Around the engine, autocast is skipped and ZeRO 3 leaves the parameters empty.
        return self.deepspeed(side, inputs)

    def backward(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Take the whole batch's gradient for some embeddings back through the towers."""
        surrogate = sum((embeddings * gradient).sum() for embeddings, gradient in pairs)
        # DeepSpeed averages over ranks, and the ranks' parts must add up.
        self.deepspeed.backward(self._comm.world * surrogate, scale_wrt_gas=False)

    def step(self) -> Update:
        """One update of towers and scalars, or of neither if a gradient is not finite."""
        leader = self.scalar_optimizer.param_groups[0]
        rate = float(leader["lr"])
        for group in self.masters.optimizer.param_groups:
            group["lr"] = rate * group["lr_factor"]
            group.update({key: leader[key] for key in ("betas", "momentum") if key in leader})
        self._norm = math.inf
        self.deepspeed.step()
        applied = math.isfinite(self._norm)
        if applied:
            self._clip(self._scalars)
            if not self._trains_scalars:
                self.scalar_optimizer.zero_grad()
            self.scalar_optimizer.step()
            self._scheduler.step()
            self.updates += 1
        self.scalar_optimizer.zero_grad()
        return Update(applied, rate, self._norm)

    def _clip_before_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        """Runs when DeepSpeed has reduced and unscaled the gradients and found no overflow."""
        parameters = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        if self.settings.stage:
            towers = float(self.deepspeed.optimizer._global_grad_norm)
        else:
            towers = float(torch.nn.utils.get_total_norm([p.grad for p in parameters]))
        self._norm = math.hypot(towers, *(float(p.grad) for p in self._scalars if p.grad is not None))
        if math.isfinite(self._norm):
            self._clip(parameters)
        else:  # ZeRO 0 has no check of its own
            optimizer.zero_grad()

    def _clip(self, parameters: list[nn.Parameter]) -> None:
        limit = self.settings.clipping
        gradients = [p.grad for p in parameters if p.grad is not None]
        if gradients and 0 < limit < self._norm + 1e-6:
            torch._foreach_mul_(gradients, limit / (self._norm + 1e-6))

    def advance_schedule(self, updates: int) -> None:
        """On resuming, move the learning rate on by the updates that are done."""
        with without_an_update():
            for _ in range(updates):
                self._scheduler.step()
        self.updates += updates

    @property
    def loss_scale(self) -> float:
        """What fp16 multiplies the loss by. It is 1 in other precisions."""
        if autocast_scaler := self.deepspeed.torch_autocast_z0_gradscaler:
            return autocast_scaler.get_scale()
        return float(getattr(self._scaler, "cur_scale", 1.0))

    def scaler_state(self) -> dict[str, Any]:
        """What a checkpoint keeps of a dynamic loss scale."""
        if autocast_scaler := self.deepspeed.torch_autocast_z0_gradscaler:
            return autocast_scaler.state_dict()
        dynamic = getattr(self._scaler, "dynamic", False)
        return {key: getattr(self._scaler, key) for key in _SCALER_STATE} if dynamic else {}

    def load_scaler_state(self, state: dict[str, Any]) -> None:
        """Go on from what `scaler_state` returned."""
        if state.keys() != self.scaler_state().keys():
            return  # saved in another precision
        if autocast_scaler := self.deepspeed.torch_autocast_z0_gradscaler:
            autocast_scaler.load_state_dict(state)
        elif state:
            vars(self._scaler).update(state)
