"""The training flags. Each field's docstring is its help text, and its path is its key in a recipe."""

import codecs
from dataclasses import dataclass, field
from typing import Literal

from dsclip.console import parse_size
from dsclip.errors import UserError, require

DEFAULT_MODEL = "ViT-B-32"
SMALL_MODEL = "dsclip-small"

Values = list[str] | str | None


def listed(values: Values) -> list[str]:
    return [values] if isinstance(values, str) else list(values or [])


def _at_least(lowest: float, prefix: str, config: object, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        require(value is None or value >= lowest, f"--{prefix}{name} must be {lowest} or more, not {value}.")


def _below_one(prefix: str, config: object, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        require(value is None or 0 <= value < 1, f"--{prefix}{name} must be from 0 to below 1, not {value}.")


@dataclass
class ModelConfig:
    """The model."""

    name: str | None = None
    """An open_clip name, local-dir:FOLDER, hf-hub:REPO, an open_clip model config (FILE.json), or
    dsclip-small. Default: ViT-B-32, or dsclip-small in a run without data."""
    pretrained: str | None = None
    """An open_clip tag or a weights file to start from."""
    image_tower: str | None = None
    """A pretrained timm model to use as the image tower, such as timm/resnet18.a1_in1k."""
    text_tower: str | None = None
    """A pretrained Hugging Face encoder to use as the text tower."""
    image_size: int | None = None
    """Side of the model's input in pixels. Default: the model's own."""
    context_length: int | None = None
    """Tokens in a caption. Default: the model's own."""
    patch_dropout: float | None = None
    """Share of image patches to drop in training. Default: the model's own."""
    lock_image: bool = False
    """Freeze the image tower."""
    lock_text: bool = False
    """Freeze the text tower."""
    unlocked_image_layers: int = 0
    """Last layers of a locked image tower that still train. The projection counts as one."""
    unlocked_text_layers: int = 0
    """Last layers of a locked text tower that still train. The projection counts as one."""

    def __post_init__(self) -> None:
        _at_least(1, "model.", self, "image_size", "context_length")
        _at_least(0, "model.", self, "unlocked_image_layers", "unlocked_text_layers")
        _below_one("model.", self, "patch_dropout")
        for side in ("image", "text"):
            require(
                getattr(self, f"lock_{side}") or not getattr(self, f"unlocked_{side}_layers"),
                f"--model.unlocked_{side}_layers needs --model.lock_{side} true.",
            )


@dataclass
class DataConfig:
    """The data."""

    train: Values = None
    """Shards, tables or folders, as paths, globs, brace patterns, URLs or pipe: commands.
    Default: built-in drawn pictures."""
    val: Values = None
    """Sources to measure retrieval on."""
    workers: int | None = None
    """Loader processes per rank; 0 loads in the rank itself. Default: the rank's cores less one."""
    augment: bool = True
    """Crop at random. With false, training uses the model's evaluation transform."""
    caption: str | None = None
    """The column, or the field of a sample's JSON, that holds the caption or a list of captions."""
    picture: str | None = None
    """The column that holds the picture or its path."""
    encoding: str = "utf-8"
    """Encoding of text that has no byte-order mark."""
    quotes: Literal["auto", "quoted", "raw"] = "auto"
    """Whether quotation marks in a table wrap cells (quoted) or belong to the caption (raw)."""
    max_bad_share: float = 0.05
    """Stop when more than this share of recent samples, and at least ten, cannot be read."""
    window: int = 32
    """Shards whose samples are shuffled together."""
    cache_dir: str | None = None
    """Folder for indexes and fetched shards. Default: dsclip in the user's cache folder."""
    cache_size: str = "50GiB"
    """Most that fetched and unpacked shards may take there."""
    timeout: float = 60
    """Seconds that a download or a pipe: command may stay silent before it is tried again."""

    def __post_init__(self) -> None:
        _at_least(0, "data.", self, "workers", "max_bad_share")
        _at_least(1, "data.", self, "window")
        _at_least(0.1, "data.", self, "timeout")
        parse_size(self.cache_size, "--data.cache_size")
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise UserError(f"--data.encoding {self.encoding} is unknown. Try utf-8 or cp1252.") from None


@dataclass
class OptimConfig:
    """The optimizer and its schedule. Values written in the DeepSpeed JSON come first."""

    lr: float | None = None
    """Peak rate. Default: 5e-4 x sqrt(batch / 2048), at most 1e-3; 1e-5 for a pretrained CLIP."""
    image_lr: float | None = None
    """Peak rate of the image tower. Default: lr, or a tenth of it for --model.image_tower."""
    text_lr: float | None = None
    """Peak rate of the text tower. Default: lr, or a tenth of it for --model.text_tower."""
    warmup: int | None = None
    """Steps of linear warm-up. Default: 5,000, or a fifth of a shorter run."""
    weight_decay: float | None = None
    """Decay of the weight matrices. Default: 0.2, or 0.1 from pretrained weights."""

    def __post_init__(self) -> None:
        _at_least(0, "optim.", self, "lr", "image_lr", "text_lr", "warmup", "weight_decay")


@dataclass
class StepConfig:
    """How a step is computed."""

    cache: bool = True
    """Contrast the whole batch through the gradient cache. With false, accumulate plainly."""
    batch: int | None = None
    """The batch, where the DeepSpeed JSON leaves it "auto"."""
    compile: bool = False
    """Compile the transformer blocks with torch.compile."""
    tf32: bool = False
    """Let an fp32 run on CUDA multiply in TF32 in the towers. 16-bit runs always may."""

    def __post_init__(self) -> None:
        _at_least(1, "step.", self, "batch")


@dataclass
class QueueConfig:
    """The queue of negatives."""

    size: int = 0
    """Pairs in the queue over all ranks. With 0, the loss is exactly CLIP's."""
    momentum: float = 0.99
    """Momentum of the moving average of the towers that makes the keys."""
    sample: int | None = None
    """Entries drawn from the queue at each step. Default: all."""
    momentum_on_host: bool = False
    """Keep the moving average in host memory. It is there anyway when the optimizer is offloaded."""

    def __post_init__(self) -> None:
        _at_least(0, "queue.", self, "size")
        _at_least(1, "queue.", self, "sample")
        _below_one("queue.", self, "momentum")
        require(self.size or not self.sample, "--queue.sample needs a --queue.size above 0.")


@dataclass
class LossConfig:
    """The loss."""

    kind: Literal["softmax", "sigmoid"] = "softmax"
    """CLIP's symmetric InfoNCE, or SigLIP's sigmoid loss."""


@dataclass
class TemperatureConfig:
    """The temperature. Its inverse, the logit scale, stays between 1 and 100."""

    mode: Literal["learned", "fixed", "adaptive"] = "learned"
    """Learn it, hold it, or let it follow the spread of the negatives' similarities."""
    start: float | None = None
    """First value. Default: a pretrained model's own, else 0.07 (0.1 for the sigmoid loss)."""

    def __post_init__(self) -> None:
        require(self.start is None or 0.01 <= self.start <= 1, "--temperature.start must be from 0.01 to 1.")


@dataclass
class FilterConfig:
    """The relevance filter, which drops pairs whose picture and caption do not match."""

    threshold: float | None = None
    """Drop pairs whose own cosine similarity is below this."""
    share: float = 0.0
    """Drop this share of each batch, lowest similarity first."""
    after: int = 1000
    """Steps before the filter starts."""

    def __post_init__(self) -> None:
        _below_one("filter.", self, "share")
        _at_least(0, "filter.", self, "after")


@dataclass
class EvalConfig:
    """Evaluation. Retrieval uses --data.val."""

    every: int = 1000
    """Steps between evaluations; 0 evaluates only at the end."""
    zero_shot: Values = None
    """Class folders or labelled shards to classify."""
    class_names: str | None = None
    """A file with one class name a line, or imagenet. Default: the class folders' names."""
    templates: str | None = None
    """A file with one prompt a line, {} standing for the class, or imagenet. Default: a photo of a {}."""

    def __post_init__(self) -> None:
        _at_least(0, "eval.", self, "every")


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
        _at_least(0, "save.", self, "every", "minutes", "keep")


@dataclass
class TrainConfig:
    """Train a CLIP model."""

    ds_config: str | None = None
    """A DeepSpeed JSON file, or a shipped one: 24gb-bf16, 24gb-fp16, 24gb-large or cpu."""
    out: str | None = None
    """The run's folder. The same command again resumes it. Default: a new folder under runs/."""
    steps: int | None = None
    """Length of the run in steps."""
    epochs: float | None = None
    """Length of the run in passes over the data. Default: one, or 10 steps without data."""
    seed: int = 0
    """Decides the first weights, the data order, augmentation and dropout."""
    memory: str | None = None
    """A budget of device memory such as 20GiB, or auto for what is free, to spend on speed."""
    host_memory: str | None = None
    """The host memory of one node, if a run should count on less than the node has."""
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

    def __post_init__(self) -> None:
        _at_least(1, "", self, "steps")
        _at_least(3, "", self, "timeout")
        require(self.epochs is None or self.epochs > 0, "--epochs must be above 0.")
        require(self.steps is None or self.epochs is None, "Give --steps or --epochs, not both.")
        if self.memory not in (None, "auto"):
            parse_size(str(self.memory), "--memory")
        if self.host_memory:
            parse_size(self.host_memory, "--host_memory")
        if self.loss.kind == "sigmoid":
            require(not self.queue.size, "The sigmoid loss takes no queue. Set --queue.size 0.")
            require(
                self.temperature.mode != "adaptive",
                "The adaptive temperature is a rule for the softmax. Set --temperature.mode learned.",
            )
