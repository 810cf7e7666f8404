"""Says what dsclip does with each key of DeepSpeed's JSON: apply it, pass it on, ignore it or refuse it.

That decision is the key's *verdict*. Only a key whose verdict is `PassedOn` can reach DeepSpeed.

A test walks DeepSpeed's config classes and fails on a key that this table lacks. Another trains with every key that
is passed on, and compares the result with plain PyTorch's.
"""

from dataclasses import dataclass
from typing import Any

from dsclip.engine.json.batch_sizes import ACCUMULATION_KEY, BATCH_KEY, MICRO_BATCH_KEY

MONITORS = ("tensorboard", "csv_monitor", "wandb", "comet")


@dataclass(frozen=True)
class Block:
    """The key holds a JSON object, whose keys have verdicts of their own."""


@dataclass(frozen=True)
class Applied:
    """dsclip reads the key and applies it."""


@dataclass(frozen=True)
class PassedOn:
    """DeepSpeed gets the key, and the step stays exact."""

    kind: type
    """The type that the value is converted to."""
    minimum: int = 0


@dataclass(frozen=True)
class Ignored:
    """The run is correct without the key, so it is dropped. A notice gives the reason, unless its value is harmless."""

    reason: str
    harmless: Any = False
    """The value that asks for what dsclip does anyway."""


@dataclass(frozen=True)
class Refused:
    """dsclip cannot do what the key asks for, so the run does not start, unless the key's value is harmless."""

    reason: str
    harmless: Any = False
    """The value that asks for what dsclip does anyway, or None if every value is refused."""


Verdict = Block | Applied | PassedOn | Ignored | Refused

# Reasons that several keys share.
_OWN_LOGGING = "dsclip does its own logging, and --profile times the step"
_OWN_CHECKPOINTS = "dsclip writes its own checkpoints"
_OWN_LOADER = "dsclip has its own data loader"
_ALWAYS_MEAN = "dsclip always takes the mean over ranks"
_UNREAD = "DeepSpeed does not read it"
_NVME = "it serves NVMe offload"
_OTHER_MODELS = "it serves a kind of model or optimizer that dsclip does not train"
_ONE_CHUNK = "only one chunk of activations is ever on the GPU"
_INEXACT = "it changes the gradient"
_REMOVED = "DeepSpeed no longer has this feature"
_NO_MODEL_PARALLELISM = "dsclip does not split a model's layers or sequences over ranks"
_MISPLACED = 'it would be ignored there, and belongs inside "params"'


def _for_keys(verdict: Verdict, keys: str) -> dict[str, Verdict]:
    """Gives the same verdict to each of these space-separated keys."""
    return dict.fromkeys(keys.split(), verdict)


_TOP_LEVEL: dict[str, Verdict] = {
    **dict.fromkeys((BATCH_KEY, MICRO_BATCH_KEY, ACCUMULATION_KEY, *MONITORS), Applied()),
    **_for_keys(Applied(), "gradient_clipping communication_data_type deterministic_mode"),
    "managed_gradient_accumulation": Ignored("dsclip decides when a step ends"),
    "zero_allow_untested_optimizer": Ignored("dsclip uses torch's optimizers", harmless=True),
    "zero_force_ds_cpu_optimizer": Ignored("dsclip uses torch's optimizers"),
    "gradient_accumulation_dtype": Ignored("gradients always add up in fp32", harmless="fp32"),
    "gradient_allreduce_op": Ignored(_ALWAYS_MEAN, harmless="mean"),
    "gradient_predivide_factor": Ignored(_ALWAYS_MEAN, harmless=1),
    "prescale_gradients": Ignored(_ALWAYS_MEAN),
    "sparse_gradients": Ignored("the towers' gradients are dense"),
    "disable_python_gc": Ignored("dsclip leaves Python's garbage collector on"),
    "data_parallel_size": Ignored("the launcher sets the number of ranks"),
    "compile": Ignored("--step.compile true compiles the towers"),
    "autotuning": Ignored("`dsclip plan` chooses the sizes"),
    "aio": Ignored(_NVME),
    "seq_parallel_communication_data_type": Ignored(_NO_MODEL_PARALLELISM, harmless="fp32"),
    **_for_keys(Ignored(_OWN_LOGGING), "steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level"),
    **_for_keys(Ignored(_OWN_LOGGING), "timers flops_profiler comms_logger"),
    **_for_keys(Ignored(_OWN_CHECKPOINTS), "checkpoint datastates_ckpt nebula"),
    **_for_keys(Ignored(_OWN_LOADER), "dataloader_drop_last data_efficiency"),
    **_for_keys(Ignored(_OTHER_MODELS), "pipeline hybrid_engine weight_quantization"),
    "use_data_before_expert_parallelism": Ignored(_OTHER_MODELS),
    **_for_keys(Ignored(_UNREAD), "disable_allgather vocabulary_size fp32_allreduce graph_harvesting"),
    **_for_keys(Ignored(_UNREAD), "comms_config monitor_config"),
    "amp": Refused('it needs Apex; use the "fp16" or "bf16" block'),
    "elasticity": Refused("it changes the batch; dsclip resumes on any number of ranks without it"),
    **_for_keys(Refused(_INEXACT), "quantization hifloat8 low_precision"),
    "compile.deepcompile": Refused("it cannot take a gradient cache; use --step.compile true"),
    "tensor_parallel": Ignored(_NO_MODEL_PARALLELISM),
    "tensor_parallel.autotp_size": Refused(_NO_MODEL_PARALLELISM, harmless=1),
    "sequence_parallel_size": Refused(_NO_MODEL_PARALLELISM, harmless=1),
    "expert_parallel": Refused(_NO_MODEL_PARALLELISM),
    **_for_keys(Refused(_REMOVED), "compression_training quantize_training eigenvalue sparse_attention"),
    **_for_keys(Refused(_REMOVED), "curriculum_learning progressive_layer_drop"),
}

_ZERO: dict[str, Verdict] = {
    **_for_keys(Applied(), "stage cpu_offload cpu_offload_param"),
    **_for_keys(PassedOn(bool), "overlap_comm contiguous_gradients reduce_scatter use_multi_rank_bucket_allreduce"),
    **_for_keys(PassedOn(bool), "memory_efficient_linear stage3_use_all_reduce_for_fetch_params"),
    "stage3_allgather_sequential": PassedOn(bool),
    **_for_keys(PassedOn(int, minimum=1), "reduce_bucket_size allgather_bucket_size"),
    **_for_keys(PassedOn(int), "sub_group_size stage3_prefetch_bucket_size"),
    **_for_keys(PassedOn(int), "stage3_param_persistence_threshold stage3_model_persistence_threshold"),
    **_for_keys(PassedOn(int), "stage3_max_live_parameters stage3_max_reuse_distance"),
    "round_robin_gradients": Ignored("with it, DeepSpeed's map of its partitions is wrong"),
    "zero_hpz_partition_size": Ignored("its second copy of the weights would miss the EMA", harmless=1),
    "allgather_partitions": Ignored(_UNREAD, harmless=True),
    "parameter_alignment": Ignored("it only pads ZeRO's buffers"),
    "compute_grad_norm": Ignored("dsclip always measures the gradient", harmless=True),
    "ignore_unused_parameters": Ignored("each chunk uses only one tower", harmless=True),
    "retain_gpu_grad_partition_until_step": Ignored("the gradients stay on the GPU until the update anyway"),
    "override_module_apply": Ignored("dsclip builds the model before DeepSpeed starts", harmless=True),
    **_for_keys(Ignored("leaf modules break the backward pass"), "leaf_module stage3_module_granularity_threshold"),
    "save_muon_momentum_buffer_in_memory": Ignored(_OTHER_MODELS),
    "load_from_fp32_weights": Ignored(_OWN_CHECKPOINTS, harmless=True),
    "stage3_gather_16bit_weights_on_model_save": Ignored(_OWN_CHECKPOINTS),
    "stage3_gather_fp16_weights_on_model_save": Ignored(_OWN_CHECKPOINTS),
    **_for_keys(Ignored(_OWN_CHECKPOINTS), "elastic_checkpoint pipeline_loading_checkpoint"),
    **_for_keys(Ignored(_OWN_LOGGING), "log_trace_cache_warnings enable_sanity_checks"),
    **_for_keys(Ignored(_UNREAD), "legacy_stage1 cpu_offload_use_pin_memory"),
    **_for_keys(Ignored(_REMOVED), "mics_shard_size mics_hierarchical_params_gather"),
    **_for_keys(Refused(_INEXACT), "zero_quantized_weights zero_quantized_nontrainable_weights"),
    "zero_quantized_gradients": Refused(_INEXACT),
    **_for_keys(Refused(_INEXACT), "zenflow zeropp_loco_param"),
    "reflow": Refused("it cannot take a gradient cache"),
}

_OFFLOAD: dict[str, Verdict] = {
    "device": Applied(),
    "pin_memory": PassedOn(bool),
    **_for_keys(Ignored(_NVME), "nvme_path buffer_count"),
}

_BLOCKS: dict[str, dict[str, Verdict]] = {
    "fp16": {
        "enabled": Applied(),
        "loss_scale": PassedOn(float),
        **_for_keys(PassedOn(int), "initial_scale_power loss_scale_window hysteresis min_loss_scale"),
        "consecutive_hysteresis": PassedOn(bool),
        "auto_cast": Ignored("the towers cast their own inputs"),
        "fp16_master_weights_and_grads": Refused(_INEXACT),
    },
    "bf16": {
        "enabled": Applied(),
        "immediate_grad_update": Ignored("the gradient cache needs it on", harmless=True),
        "check_grad_overflow": Ignored("dsclip always skips a step that overflows", harmless=True),
        "bf16_master_weights_and_grads": Refused(_INEXACT),
        "bf16_optimizer_states": Refused("it rounds the optimizer's state"),
    },
    "torch_autocast": {**_for_keys(Applied(), "enabled dtype"), "lower_precision_safe_modules": PassedOn(list)},
    "data_types": {
        "grad_accum_dtype": Refused("gradients summed in 16 bits drift over many chunks", harmless="fp32"),
        "param_dtype": Ignored('the "fp16" and "bf16" blocks set the precision'),
        "buffer_dtype": Ignored("statistics and masks keep the precision that the model gives them"),
        "keep_in_fp32_modules": Ignored("all of the towers' weights have one precision"),
    },
    "activation_checkpointing": {
        "enabled": Applied(),
        **_for_keys(Ignored(_ONE_CHUNK), "cpu_checkpointing partition_activations contiguous_memory_optimization"),
        **_for_keys(Ignored(_ONE_CHUNK), "number_checkpoints synchronize_checkpoint_boundary"),
        "profile": Ignored(_OWN_LOGGING),
    },
    "optimizer": {
        **_for_keys(Applied(), "type params"),
        "legacy_fusion": Ignored("dsclip uses torch's optimizers"),
        "adam_w_mode": Refused(_MISPLACED, harmless=True),
        **_for_keys(Refused(_MISPLACED, harmless=None), "lr betas eps weight_decay momentum"),
    },
    "scheduler": {
        **_for_keys(Applied(), "type params"),
        **_for_keys(Refused(_MISPLACED, harmless=None), "warmup_num_steps total_num_steps warmup_min_lr warmup_max_lr"),
    },
    "zero_optimization": _ZERO,
    "zero_optimization.offload_param": _OFFLOAD | _for_keys(Ignored(_NVME), "buffer_size max_in_cpu"),
    "zero_optimization.offload_optimizer": {
        **_OFFLOAD,
        **_for_keys(Ignored(_NVME), "pipeline_read pipeline_write fast_init"),
        **_for_keys(Ignored("it needs DeepSpeed's compiled optimizer"), "super_offload cpuadam_cores_perc"),
        "ratio": Applied(),
    },
}

VERDICTS: dict[str, Verdict] = {
    **_TOP_LEVEL,
    **dict.fromkeys(_BLOCKS, Block()),
    **{f"{block}.{key}": verdict for block, keys in _BLOCKS.items() for key, verdict in keys.items()},
}
"""Each key's verdict, by dotted path. Any verdict other than `Block` also covers the keys nested under its key."""

_WITHOUT_STAGE_3_PREFIX = {path.replace(".stage3_", "."): path for path in VERDICTS if ".stage3_" in path}
ALIASES = {"bfloat16": "bf16"} | _WITHOUT_STAGE_3_PREFIX
"""Maps each other name that DeepSpeed accepts for a key to the key's path in `VERDICTS`."""
