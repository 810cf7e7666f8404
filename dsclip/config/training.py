"""The flags of a training run."""

from dataclasses import dataclass, field
from typing import Literal

from dsclip.config.data import DataConfig, EvalConfig
from dsclip.config.model import SMALL_MODEL, LoraConfig, LossConfig, ModelConfig, TemperatureConfig
from dsclip.config.sizing import default_steps
from dsclip.config.teaching import DistillConfig, SmallImagesConfig
from dsclip.config.values import fixed, require_at_least, require_fraction, with_flags
from dsclip.errors import require
from dsclip.utils.units import parse_size

STEPS_WITHOUT_DATA = 10
"""The default length of a trial run on the built-in synthetic images."""


@dataclass
class OptimConfig:
    """The optimizer and its schedule. A flag that the DeepSpeed JSON contradicts is refused."""

    lr: float | None = None
    """Peak learning rate. Default: 5e-4 x sqrt(batch / 2048), at most 1e-3; 1e-5 for a pretrained CLIP, and 3e-4
    with LoRA. Muon from scratch: 0.02 x 64 / the model's width. On sentences: 1e-3 x steps / 400, at most 1e-3."""
    image_lr: float | None = None
    """Peak learning rate of the image tower. Default: --optim.lr; a tenth of it for --model.image_tower; or a hundredth
    where a pretrained CLIP gets a --model.text_tower."""
    text_lr: float | None = None
    """Peak learning rate of the text tower. Default: --optim.lr, or a tenth of it for --model.text_tower.
    On sentences, an encoder up to 384 wide takes 0.4 of it."""
    warmup: int | None = None
    """Steps of linear warm-up. Default: 5,000, or a fifth of a shorter run."""
    weight_decay: float | None = None
    """Weight decay, which spares gains, biases and position embeddings.
    Default: 0.2, or 0.1 from pretrained weights."""
    layer_decay: float = 1.0
    """Layer-wise learning-rate decay: each layer of a tower learns at this fraction of the rate of the one above."""
    kind: Literal["adamw", "muon"] = "adamw"
    """Muon orthogonalises the update of each matrix, and leaves the rest to AdamW. It learns more in few steps."""
    schedule: Literal["cosine", "wsd"] = "cosine"
    """What follows the warm-up. wsd holds the learning rate, and decays in the last fifth, so a run can be made
    longer."""

    def __post_init__(self) -> None:
        require(0 < self.layer_decay <= 1, "--optim.layer_decay must be above 0 and at most 1.")
        require_at_least(0, "optim.", self, "lr", "image_lr", "text_lr", "warmup", "weight_decay")


@dataclass
class StepConfig:
    """How a step is computed."""

    cache: bool = True
    """Contrast each pair with the whole batch, through the gradient cache. With false, a pair meets its own micro
    batch and any queue of captions, or with a queue of both sides only keys."""
    batch: int | None = None
    """The global batch: pairs in a step over all GPUs. Default: the DeepSpeed JSON's, which this overrules. If that is
    open, a run from pretrained weights takes one that suits the data."""
    compile: bool = False
    """Compile the transformer blocks with torch.compile."""
    tf32: bool = False
    """Let an fp32 run on CUDA multiply in TF32 in the towers. 16-bit runs always may."""
    shortcuts: bool = True
    """Leave out work that cannot change the gradient: run a locked tower once a run, encode equal captions once,
    pack captions of mixed lengths, and under the sigmoid loss run each image once."""

    def __post_init__(self) -> None:
        require_at_least(1, "step.", self, "batch")


@dataclass
class QueueConfig:
    """The queue, which keeps the embeddings of past pairs as further negatives."""

    size: int = fixed(0)
    """Pairs in the queue over all ranks. With 0, the loss is exactly CLIP's."""
    momentum: float = 0.99
    """Momentum of the EMA encoders, the moving average of the towers that embeds the queue's entries."""
    sample: int | None = None
    """Entries drawn from the queue at each step. Default: all."""
    momentum_on_host: bool = False
    """Keep the EMA encoders in host memory. They are there anyway when the optimizer is offloaded."""
    sides: Literal["both", "text"] = fixed("both")
    """Which embeddings are queued. With text, only the captions are, which saves a pass over the images."""
    balance: bool = fixed(True, earlier=False)
    """With a queue of captions, weigh the batch's own negatives up, so that both terms of the loss suit one
    temperature."""

    def __post_init__(self) -> None:
        require_at_least(0, "queue.", self, "size")
        require_at_least(1, "queue.", self, "sample")
        require_fraction("queue.", self, "momentum")
        require(self.size or not self.sample, "--queue.sample needs a --queue.size above 0.")


@dataclass
class FilterConfig:
    """The relevance filter, which drops pairs whose image and caption do not match."""

    threshold: float | None = None
    """Drop pairs whose own cosine similarity is below this."""
    share: float = 0.0
    """Drop this fraction of each batch, lowest similarity first."""
    after: int = 1000
    """Steps before the filter starts."""
    teacher: bool = False
    """Go by the similarities of --distill.teacher, from the first step on, and not by the model's own."""

    @property
    def is_on(self) -> bool:
        """Whether the run drops pairs at some point, by a threshold or as a fraction of each batch."""
        return self.threshold is not None or self.share > 0

    def __post_init__(self) -> None:
        require_fraction("filter.", self, "share")
        require_at_least(0, "filter.", self, "after")
        require(self.is_on or not self.teacher, "--filter.teacher needs --filter.share or --filter.threshold.")


@dataclass
class SaveConfig:
    """Checkpoints."""

    every: int = 0
    """Steps between checkpoints; 0 saves by time alone."""
    minutes: float = 30
    """Minutes between checkpoints; 0 saves by steps alone."""
    keep: int = 2
    """Checkpoints to keep; 0 writes none."""

    def __post_init__(self) -> None:
        require_at_least(0, "save.", self, "every", "minutes", "keep")


@dataclass
class TrainConfig:
    """Train a CLIP model.

    Example:
      dsclip train --ds_config 24gb-bf16 --model.name ViT-B-32 --data.train shards/ --out runs/first

    `deepspeed dsclip/train.py` takes the same flags, and runs on every GPU.
    """

    ds_config: str | None = None
    """A DeepSpeed JSON file, or a shipped one: 24gb-bf16, 24gb-fp16, 24gb-large, auto or cpu."""
    out: str | None = None
    """The run's folder. The same command again resumes it. Default: a new folder under runs/."""
    steps: int | None = None
    """Length of the run in steps."""
    epochs: float | None = None
    """Length of the run in passes over the data. Default: one; from pretrained weights, what suits the data; or 10
    steps without data."""
    seed: int = fixed(0)
    """Decides the first weights, the data order, augmentation and dropout."""
    memory: str | None = None
    """GPU memory to spend on speed, such as 20GiB, or auto for all that is free. Default: what the micro batch
    needs, or all that is free if the JSON leaves the micro batch "auto"."""
    host_memory: str | None = None
    """The host memory (RAM) of one node that the run may count on, such as 32GiB. Images that do not fit are decoded
    again. Default: what is free."""
    profile: bool = False
    """Print the time of each phase, and write a trace of one step for Perfetto."""
    timeout: float = 60
    """Seconds without a sign of life from another rank before the run ends."""
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    step: StepConfig = field(default_factory=StepConfig)
    queue: QueueConfig = field(default_factory=QueueConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    temperature: TemperatureConfig = field(default_factory=TemperatureConfig)
    filter: FilterConfig = field(default_factory=FilterConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    save: SaveConfig = field(default_factory=SaveConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    distill: DistillConfig = field(default_factory=DistillConfig)
    small_images: SmallImagesConfig = field(default_factory=SmallImagesConfig)

    def models(self) -> list[ModelConfig]:
        """Returns the config of each model that the run loads: the one that trains, and any teacher."""
        return [self.model, self.distill.model] if self.distill.teacher else [self.model]

    def with_default_model(self) -> "TrainConfig":
        """Returns the config with the small built-in model if it names neither data nor a model, else unchanged."""
        model = self.model
        if self.data.train or model.name or model.pretrained or model.image_tower or model.text_tower:
            return self
        return with_flags(self, {"model.name": SMALL_MODEL})

    def length(self, samples: int, global_batch: int, is_pretrained: bool = False) -> int:
        """Returns the run's number of steps: from --steps, from --epochs, or else the default for this kind of run."""
        if self.steps:
            return self.steps
        if not self.epochs and not self.data.train:
            return STEPS_WITHOUT_DATA
        if not self.epochs and is_pretrained:
            return default_steps(samples, global_batch)
        return max(1, int((self.epochs or 1) * samples) // global_batch)

    def _require_language_flags(self) -> None:
        """Refuses the flags that have no meaning in a run on sentences, or that would change the image tower."""
        model = self.model
        require(
            model.text_tower,
            "--data.source_text teaches a new text tower. Name a multilingual encoder with --model.text_tower.",
        )
        unusable_flags = {
            "--model.image_tower": model.image_tower,
            "--model.image_size": model.image_size,
            "--model.fit": model.fit,
            "--model.patch_dropout": model.patch_dropout,
            "--model.unlocked_image_layers": model.unlocked_image_layers,
            "--optim.image_lr": self.optim.image_lr,
            "--small_images.size": self.small_images.size,
            "--data.negatives": self.data.negatives_per_pair,
            "--data.short_captions": self.data.short_captions,
            "--data.flip": self.data.flip,
            "--queue.size": self.queue.size,
            "--temperature.start": self.temperature.start,
            "--filter.share or --filter.threshold": self.filter.is_on,
            "--distill.teacher": self.distill.teacher,
        }
        for flag, is_set in unusable_flags.items():
            require(not is_set, f"A run on sentences has no images and no contrastive loss. Remove {flag}.")

    def __post_init__(self) -> None:
        require_at_least(1, "", self, "steps")
        require_at_least(3, "", self, "timeout")
        require(self.epochs is None or self.epochs > 0, "--epochs must be above 0.")
        require(self.steps is None or self.epochs is None, "Give --steps or --epochs, not both.")
        if self.memory not in (None, "auto"):
            parse_size(str(self.memory), "--memory")
        if self.host_memory:
            parse_size(self.host_memory, "--host_memory")
        has_evaluation = self.data.val or self.data.val_fraction or self.eval.zero_shot or not self.data.train
        has_evaluation = has_evaluation or self.data.has_sentences  # such a run holds some out by itself
        require(
            not self.eval.patience or (has_evaluation and self.eval.every != 0),
            "--eval.patience needs evaluations: give --data.val or --eval.zero_shot, and an --eval.every above 0.",
        )
        if self.data.has_sentences:
            self._require_language_flags()
        require(self.distill.teacher or not self.filter.teacher, "--filter.teacher needs a --distill.teacher.")
        require(
            not (self.data.short_captions and self.distill.teacher and self.distill.weight),
            "A teacher embeds only the whole captions, so it cannot teach shortened ones.\n"
            "Set --data.short_captions 0, or remove --distill.teacher.",
        )
        require(
            self.step.cache or not self.data.negatives_per_pair,
            "Hard negatives join the candidates of the whole batch, which needs --step.cache true.",
        )
        if self.loss.kind == "sigmoid":
            require(not self.queue.size, "The sigmoid loss takes no queue. Set --queue.size 0.")
            require(
                self.temperature.mode != "adaptive",
                "The adaptive temperature is a rule for the softmax. Set --temperature.mode learned.",
            )
