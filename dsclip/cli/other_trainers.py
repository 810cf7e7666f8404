"""What to use in dsclip for the flags of open_clip's trainer, transformers' Trainer and DeepSpeed's examples."""

from collections.abc import Collection

_BATCH_ADVICE = (
    "Use --step.batch for the global batch, in which every pair meets every other. How many images are on the GPU "
    'at a time is "train_micro_batch_size_per_gpu" in the DeepSpeed JSON, and changes only memory and speed.'
)
_ACCUMULATION_ADVICE = "Use --step.batch for the global batch. The accumulation steps follow from it."
_PRECISION_ADVICE = "The DeepSpeed JSON sets the precision: try --ds_config 24gb-bf16 or 24gb-fp16."

# Each dsclip flag, and the names that other trainers give it.
_EQUIVALENT_FLAGS = {
    "ds_config": "deepspeed deepspeed_config",
    "out": "output_dir output logs name save_dir",
    "steps": "max_steps num_steps",
    "epochs": "num_epochs num_train_epochs",
    "model.name": "model model_name model_name_or_path",
    "model.pretrained": "pretrained",
    "model.image_size": "force_image_size",
    "model.context_length": "force_context_length max_seq_length",
    "model.patch_dropout": "force_patch_dropout",
    "model.lock_image": "lock_image freeze_vision_model",
    "model.lock_text": "lock_text freeze_text_model",
    "model.unlocked_image_layers": "lock_image_unlocked_groups",
    "model.unlocked_text_layers": "lock_text_unlocked_layers",
    "data.train": "data train_data train_file data_dir data_path dataset",
    "data.val": "val_data validation_file",
    "data.workers": "workers num_workers dataloader_num_workers",
    "data.image": "csv_img_key image_column data.picture",
    "data.caption": "csv_caption_key caption_column",
    "data.weights": "train_data_upsampling_factors",
    "optim.lr": "lr learning_rate",
    "optim.warmup": "warmup warmup_steps",
    "optim.weight_decay": "wd weight_decay",
    "optim.layer_decay": "layer_decay",
    "lora.rank": "lora lora_r lora_rank",
    "lora.alpha": "lora_alpha",
    "lora.dropout": "lora_dropout",
    "distill.teacher": "distill_model teacher",
    "distill.pretrained": "distill_pretrained",
    "eval.patience": "early_stopping_patience",
    "loss.kind": "siglip loss",
    "step.compile": "torchcompile torch_compile",
    "eval.zero_shot": "imagenet_val",
    "eval.every": "val_frequency eval_steps",
    "save.every": "save_frequency save_steps",
    "save.keep": "save_total_limit",
}
# Each piece of advice, and the other trainers' flags that get it, which have no equivalent flag in dsclip.
_ADVICE_FOR_FLAGS = {
    _BATCH_ADVICE: "batch batch_size train_batch_size global_batch_size micro_batch_size per_device_train_batch_size",
    _ACCUMULATION_ADVICE: "accum_freq gradient_accumulation_steps",
    _PRECISION_ADVICE: "precision fp16 bf16 amp",
    'Add an "activation_checkpointing" block to the DeepSpeed JSON.': "grad_checkpointing gradient_checkpointing",
    'Set "gradient_clipping" in the DeepSpeed JSON.': "grad_clip_norm max_grad_norm",
    'Use the "optimizer" block of the DeepSpeed JSON.': "opt optimizer beta1 beta2 eps",
    'Use the "scheduler" block of the DeepSpeed JSON.': "lr_scheduler lr_scheduler_type",
    'Use the "tensorboard", "wandb" or "csv_monitor" block of the DeepSpeed JSON.': "report_to",
    "The same command with the same --out resumes a run.": "resume resume_from_checkpoint",
    "dsclip finds that from the data.": "dataset_type train_num_samples val_num_samples csv_separator",
    "The loss is always exact, and shared among the ranks.": "local_loss gather_with_grad",
    "Choose GPUs with CUDA_VISIBLE_DEVICES.": "device gpu gpus num_gpus",
}


def advice_for_flag(flag: str, known_flags: Collection[str]) -> str:
    """Returns a sentence that says what to use in place of another trainer's flag, or the empty string.

    `known_flags` are the flags of the command that was run. The sentence begins with a space.
    """
    for dsclip_flag, foreign_flags in _EQUIVALENT_FLAGS.items():
        if flag in foreign_flags.split() and dsclip_flag in known_flags:
            return f" Did you mean --{dsclip_flag}?"
    if flag == "batch_size" and "chunk" in known_flags:
        return " Did you mean --chunk?"
    if "step.batch" in known_flags:  # the command takes training flags
        for advice, foreign_flags in _ADVICE_FOR_FLAGS.items():
            if flag in foreign_flags.split():
                return f" {advice}"
    return ""
