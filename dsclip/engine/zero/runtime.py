"""The DeepSpeed engine, driven so that any number of backward calls make one exact step."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from dsclip.dist.comm import Comm
from dsclip.engine.json.settings import Settings
from dsclip.engine.optim.json_schedulers import step_order_warning_ignored
from dsclip.engine.optim.muon import MatrixShape, Muon
from dsclip.engine.optim.optimizers import UpdateRule
from dsclip.engine.startup import deepspeed, make_process_group, use_deterministic_kernels
from dsclip.engine.zero.accumulation import accumulate_without_copies
from dsclip.engine.zero.masters import MasterWeights
from dsclip.errors import UserError
from dsclip.utils.console import stdout_silenced

_LOSS_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
_NORM_EPSILON = 1e-6
"""Added to the norm when clipping, as torch's `clip_grad_norm_` does."""


@dataclass(frozen=True)
class ParameterGroup:
    """Parameters that share a learning rate and a weight decay."""

    parameters: dict[str, nn.Parameter]
    lr_factor: float
    """The ratio of their learning rate to the schedule's, from `UpdateRule.lr_factor`."""
    decays: bool
    """Whether weight decay applies to them."""
    matrices: dict[str, MatrixShape] = field(default_factory=dict)
    """Each parameter's shape if Muon updates this group. Otherwise it is empty."""

    def for_optimizer(self) -> dict[str, Any]:
        """Returns the group as a torch optimizer takes it."""
        options = {} if self.decays else {"weight_decay": 0.0}
        return {"params": list(self.parameters.values()), "lr_factor": self.lr_factor, **options}


@dataclass(frozen=True)
class Update:
    """What one step of the optimizer did."""

    applied: bool
    """False if the step was skipped because a gradient was not finite."""
    learning_rate: float
    """The schedule's learning rate."""
    gradient_norm: float
    """Before clipping; infinite if the step was skipped."""


class Engine:
    """Trains `towers` through DeepSpeed, and `scalars` (the temperature) beside it.

    In a 16-bit engine a scalar's small updates are rounded away, so the scalars stay in fp32 with an optimizer of
    their own. The scheduler drives that optimizer, and the towers' groups copy their learning rate from it.
    """

    def __init__(
        self,
        towers: nn.Module,
        groups: list[ParameterGroup],
        scalars: list[nn.Parameter],
        settings: Settings,
        micro_batch: int,
        rule: UpdateRule,
        comm: Comm,
    ) -> None:
        self.settings, self._comm, self._scalars = settings, comm, scalars
        self.updates = 0
        """The number of updates applied so far, without skipped steps."""
        self._gradient_norm = math.inf
        """The global norm in the current step. It is infinite until it has been measured."""
        self._trains_scalars = not rule.only_tower_lrs
        self.scalar_optimizer = rule.optimizer([{"params": scalars, "weight_decay": 0.0}])
        self._scheduler = rule.scheduler(self.scalar_optimizer)

        parameters = {name: p for group in groups for name, p in group.parameters.items()}
        self.trained_parameters = parameters
        fp32_weights = {name: p.detach() for name, p in parameters.items()}
        optimizer = rule.optimizer([group.for_optimizer() for group in groups])
        self.deepspeed = self._initialize(towers, optimizer, micro_batch)
        if comm.world == 1 and settings.reduces_whole_gradients:
            self.deepspeed.enable_backward_allreduce = False  # it would copy and round every gradient in vain
        if settings.stage == 1 and settings.offload_optimizer:
            # DeepSpeed would add up 16-bit reductions in an fp32 copy of each group, on the GPU. Stage 1 reduces
            # once a step, so there is nothing to add up, and each bucket can go straight to the host.
            self.deepspeed.optimizer._use_compact_grad_partition_buffer = lambda group: False
        accumulate_without_copies(self.deepspeed.optimizer, settings)
        self.masters = MasterWeights(self.deepspeed.optimizer, settings.stage, parameters, comm)
        if settings.weights_dtype != torch.float32:
            # DeepSpeed makes its fp32 master weights from the rounded 16-bit ones, so restore the originals.
            def read_original(name: str, start: int, size: int) -> Tensor:
                return fp32_weights[name].view(-1)[start : start + size]

            self.masters.fill(self.masters.weights, read_original)
        if isinstance(optimizer, Muon):
            shapes = {name: shape for group in groups for name, shape in group.matrices.items()}
            optimizer.bind(self.masters.matrices(shapes), comm)
        self.masters.optimizer.register_step_pre_hook(self._clip_before_update)
        self._loss_scaler = getattr(self.deepspeed.optimizer, "loss_scaler", None)
        if self._loss_scaler is not None:
            # dsclip's health check stops the run instead, with advice.
            self._loss_scaler.raise_error_at_min_scale = False

    def _initialize(self, towers: nn.Module, optimizer: torch.optim.Optimizer, micro_batch: int) -> Any:
        """Returns DeepSpeed's engine. Raises a `UserError` if DeepSpeed rejects the config."""
        if self.settings.weights_dtype == torch.float16 and not deepspeed().get_accelerator().is_fp16_supported():
            raise UserError('This device has no fp16. Use --ds_config cpu, or set "fp16.enabled" to false.')
        parameter_count = sum(p.numel() for p in towers.parameters())
        config = self.settings.for_engine(micro_batch, parameter_count)
        if self.settings.deterministic:
            use_deterministic_kernels()
        try:
            with stdout_silenced():
                make_process_group()
                engine, *_ = deepspeed().initialize(model=towers, optimizer=optimizer, config=config)
                return engine
        except (AssertionError, ValueError) as error:
            without_link = str(error).split("For further information")[0]  # pydantic appends a link to its docs
            reason = " ".join(without_link.split())
            raise UserError(f"DeepSpeed refuses its JSON: {reason}") from error

    def encode(self, side: str, inputs: Any) -> Tensor:
        """Runs one tower, "image" or "text", on a chunk, and returns its embeddings."""
        self.masters.recover()
        # The call must go through DeepSpeed's engine, or autocast is skipped and ZeRO 3 leaves the parameters empty.
        return self.deepspeed(side, inputs)

    def backward(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Backpropagates through the towers. Each pair holds embeddings and the loss's gradient for them.

        DeepSpeed takes only a scalar loss, so it gets a surrogate whose gradient is the given one.
        """
        surrogate = sum((embeddings * gradient).sum() for embeddings, gradient in pairs)
        # DeepSpeed averages gradients over ranks. The factor turns that mean into the sum that the loss needs.
        self.deepspeed.backward(self._comm.world * surrogate, scale_wrt_gas=False)

    def step(self) -> Update:
        """Updates the towers and the scalars, or neither if a gradient is not finite."""
        scheduled_group = self.scalar_optimizer.param_groups[0]
        learning_rate = float(scheduled_group["lr"])
        for group in self.masters.optimizer.param_groups:
            group["lr"] = learning_rate * group["lr_factor"]
            # Some schedulers, such as OneCycle, also vary the momentum.
            group.update({key: scheduled_group[key] for key in ("betas", "momentum") if key in scheduled_group})
        self._gradient_norm = math.inf  # stays so if DeepSpeed finds an overflow, and never calls the optimizer
        self.deepspeed.step()
        applied = math.isfinite(self._gradient_norm)
        if applied:
            self._clip(self._scalars)
            if not self._trains_scalars:
                self.scalar_optimizer.zero_grad()
            self.scalar_optimizer.step()
            self._scheduler.step()
            self.updates += 1
        self.scalar_optimizer.zero_grad()
        return Update(applied, learning_rate, self._gradient_norm)

    def _clip_before_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        """Measures the global gradient norm, and clips the towers' gradients.

        This is the optimizer's pre-step hook, so DeepSpeed has reduced and unscaled the gradients, and found no
        overflow.
        """
        parameters = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        if self.settings.stage:
            towers_norm = float(self.deepspeed.optimizer._global_grad_norm)
        else:
            towers_norm = float(torch.nn.utils.get_total_norm([p.grad for p in parameters]))
        scalar_gradients = [float(p.grad) for p in self._scalars if p.grad is not None]
        self._gradient_norm = math.hypot(towers_norm, *scalar_gradients)
        if math.isfinite(self._gradient_norm):
            self._clip(parameters)
        else:  # ZeRO 0 has no check of its own
            optimizer.zero_grad()

    def _clip(self, parameters: list[nn.Parameter]) -> None:
        """Scales these parameters' gradients by the factor that brings the global norm within the limit."""
        max_norm = self.settings.clipping
        gradients = [p.grad for p in parameters if p.grad is not None]
        norm = self._gradient_norm + _NORM_EPSILON
        is_clipping_on = max_norm > 0
        if gradients and is_clipping_on and norm > max_norm:
            torch._foreach_mul_(gradients, max_norm / norm)

    def advance_schedule(self, updates: int) -> None:
        """Steps the scheduler past the updates that a resumed run has already taken."""
        with step_order_warning_ignored():
            for _ in range(updates):
                self._scheduler.step()
        self.updates += updates

    @property
    def loss_scale(self) -> float:
        """The factor by which fp16 multiplies the loss. It is 1 in other precisions."""
        if autocast_scaler := self.deepspeed.torch_autocast_z0_gradscaler:
            return autocast_scaler.get_scale()
        return float(getattr(self._loss_scaler, "cur_scale", 1.0))

    def scaler_state(self) -> dict[str, Any]:
        """Returns the state of a dynamic loss scale, or an empty dict if the scale is fixed."""
        if autocast_scaler := self.deepspeed.torch_autocast_z0_gradscaler:
            return autocast_scaler.state_dict()
        is_dynamic = getattr(self._loss_scaler, "dynamic", False)
        return {key: getattr(self._loss_scaler, key) for key in _LOSS_SCALER_FIELDS} if is_dynamic else {}

    def load_scaler_state(self, state: dict[str, Any]) -> None:
        """Restores what `scaler_state` returned."""
        if state.keys() != self.scaler_state().keys():
            return  # saved in another precision
        if autocast_scaler := self.deepspeed.torch_autocast_z0_gradscaler:
            autocast_scaler.load_state_dict(state)
        elif state:
            vars(self._loss_scaler).update(state)
