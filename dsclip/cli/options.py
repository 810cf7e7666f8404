"""The flags of each command but `train`. They lie apart from the commands, so that they load without torch.

A class's docstring opens the command's --help.
"""

from dataclasses import dataclass, field
from typing import Literal

from dsclip.config import DataConfig, EvalConfig, ModelConfig, TrainConfig
from dsclip.config.values import OneOrMany, Precision, as_list
from dsclip.errors import require


def column_names(values: OneOrMany) -> list[str]:
    """Returns the names given to --columns, which may be separate values or be separated by commas."""
    return [name.strip() for names in as_list(values) for name in names.split(",") if name.strip()]


@dataclass
class VerifyConfig(TrainConfig):
    """Check two small training steps against plain PyTorch.

    Example:
      dsclip verify --ds_config 24gb-bf16 --model.name ViT-B-32 --queue.size 64

    It takes the training flags, so that it checks the run that you mean to start.
    """

    pairs: int = 16
    """Pairs on each rank."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.pairs >= 4 and self.pairs % 4 == 0, "--pairs must be a multiple of 4.")
        self.data.require_images("verify")


@dataclass
class PlanConfig(TrainConfig):
    """Find the fastest settings that fit a GPU, and how long the run will take.

    Example:
      dsclip plan --model.name ViT-B-32 --batch 32768 --data.train shards/ --epochs 32 --measure

    It takes the training flags. Without --measure, it needs no GPU.
    """

    out: str | None = None
    """Where to write the DeepSpeed JSON. Default: a file under runs/plans/."""
    memory: str | None = None
    """The GPU's memory. Default: what this machine's GPU has free, or else the 23.5GiB of a 24 GB GPU."""
    host_memory: str | None = None
    """The host memory of one node. Default: no limit."""
    batch: int | None = None
    """The global batch: pairs in a step over all GPUs. Default: that of --ds_config, or else 32,768."""
    ranks: int = 1
    """GPUs in all. Each runs one process, which is called a rank."""
    nodes: int = 1
    """Machines that the GPUs are in."""
    precision: Literal["bf16", "fp16", "fp32"] | None = None
    """Without --ds_config, the precision to plan for. Default: bf16, or the best that this machine has."""
    measure: bool = False
    """Time the best plans and the loader on this machine, and say how long the run will take."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.batch is None or self.batch > 0, "--batch must be 1 or more.")
        require(0 < self.nodes <= self.ranks and self.ranks % self.nodes == 0, "--ranks must be a multiple of --nodes.")


@dataclass
class CheckConfig:
    """Read every sample of a data set, and report what training would meet.

    Example:
      dsclip check shards/ --data.val val/
    """

    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    out: str = "runs/check"
    """Folder for the contact sheet, and the lists of bad samples and of near-duplicates."""
    worst: int = 24
    """With a trained model, score every pair and show this many that fit worst. 0 scores none."""
    chunk: int = 128
    """Images on the GPU at a time."""
    precision: Precision = "auto"
    """What the towers multiply in. auto is fp16 on a GPU, and fp32 on a CPU."""

    def __post_init__(self) -> None:
        require(self.worst >= 0 and self.chunk > 0, "--worst must be 0 or more, and --chunk 1 or more.")


@dataclass
class PackConfig:
    """Turn any data set into shuffled, resized WebDataset shards.

    Example:
      dsclip pack photos.csv --out shards/
    """

    data: DataConfig = field(default_factory=DataConfig)
    out: str | None = None
    """Folder for the shards. The same command again goes on after an interruption."""
    size: int = 256
    """Larger images are reduced until their shorter side is this."""
    quality: int = 90
    """JPEG quality."""
    shard_samples: int = 10_000
    """Samples in a shard."""
    seed: int = 0
    """Decides the shuffle."""

    def __post_init__(self) -> None:
        require(self.out, "--out is missing. Name a folder for the shards.")
        self.data.require_images("pack")
        self.data.require_no_mixing_flags("pack")
        require(self.size > 0 and self.shard_samples > 0, "--size and --shard_samples must be 1 or more.")
        require(1 <= self.quality <= 100, "--quality must be from 1 to 100.")


@dataclass
class FilterDataConfig:
    """Score each pair with a trained CLIP, and write shards of the best.

    Example:
      dsclip filter shards/ --model.name runs/first/model --top 0.3 --out filtered/
    """

    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    out: str | None = None
    """Folder for the shards, the scores and their histogram."""
    threshold: float | None = None
    """Keep pairs whose cosine similarity is at least this."""
    top: float | None = None
    """Keep this fraction of the pairs, best first."""
    chunk: int = 128
    """Images on the GPU at a time."""
    shard_samples: int = 10_000
    """Samples in a shard."""
    precision: Precision = "auto"
    """What the towers multiply in. auto is fp16 on a GPU, and fp32 on a CPU."""

    def __post_init__(self) -> None:
        require(self.out, "--out is missing. Name a folder for the shards.")
        self.data.require_images("filter")
        self.data.require_no_mixing_flags("filter")
        require((self.threshold is None) != (self.top is None), "Give one of --threshold and --top.")
        require(self.top is None or 0 < self.top <= 1, "--top must be above 0 and at most 1.")
        require(self.chunk > 0 and self.shard_samples > 0, "--chunk and --shard_samples must be 1 or more.")


@dataclass
class EvaluateConfig:
    """Measure retrieval and zero-shot classification of any model that dsclip loads.

    Example:
      dsclip evaluate runs/first/model --data.val val/
    """

    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    chunk: int = 128
    """Images on the GPU at a time."""
    precision: Precision = "auto"
    """What the towers multiply in. auto is fp16 on a GPU, and fp32 on a CPU."""

    def __post_init__(self) -> None:
        has_data = self.data.val or self.data.val_fraction or self.eval.zero_shot
        require(has_data, "Give --data.val, --eval.zero_shot, or both.")
        self.data.require_images("evaluate")
        require(self.chunk > 0, "--chunk must be 1 or more.")


@dataclass
class EmbedConfig:
    """Store the embeddings of a collection of images, with or without captions.

    Example:
      dsclip embed photos/ --model.name runs/first/best --out index/
    """

    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    out: str | None = None
    """Folder for the index. The same command again brings it up to date, or goes on after an interruption."""
    chunk: int = 128
    """Images on the GPU at a time."""
    columns: OneOrMany = None
    """The columns or JSON fields to store with each image, or all, or none. Default: those that the index was
    made with, and all for a new one."""
    precision: Precision = "auto"
    """What the towers multiply in. auto is fp16 on a GPU, and fp32 on a CPU."""

    def __post_init__(self) -> None:
        require(self.data.train and self.out, "Give the images and a folder: dsclip embed SOURCE --out FOLDER")
        self.data.require_images("embed")
        self.data.require_no_mixing_flags("embed")
        require(self.chunk > 0, "--chunk must be 1 or more.")


@dataclass
class SearchConfig:
    """Find the images in a stored collection that best match a text or an image.

    Example:
      dsclip search index/ "a dog on a beach" --sheet hits.html
    """

    query: OneOrMany = None
    """The folder that `dsclip embed` wrote, and then a text or the path of an image."""
    image: str | None = None
    """An image to search by, whatever its file's name."""
    top: int = 10
    """How many hits to give."""
    sheet: str | None = None
    """An HTML file in which to draw the hits."""
    model: str | None = None
    """The model to search with: the index's own, if it has moved, or one with the same image tower."""
    queries: str | None = None
    """A file with a text or an image's path on each line. All share one load of the model."""
    columns: OneOrMany = None
    """The columns to show with each hit, such as a price. A page shows no others."""
    source: OneOrMany = None
    """For --sheet: the collection, if it has moved, or is a command or a URL with a secret that the index lacks."""
    precision: Precision = "auto"
    """What the towers multiply in. auto is fp16 on a GPU, and fp32 on a CPU."""

    def __post_init__(self) -> None:
        words_after_folder = as_list(self.query)[1:]
        has_text = any(word.strip() for word in words_after_folder)
        query_count = sum(map(bool, (has_text, self.image, self.queries)))
        require(
            self.query and query_count == 1,
            "Give the folder and one query, or --queries with a file of them: dsclip search FOLDER TEXT",
        )
        require(self.top > 0, "--top must be 1 or more.")
        require(self.sheet or not self.source, "--source is read only to draw the hits. Add --sheet.")
        require(not self.sheet or self.sheet.lower().endswith((".html", ".htm")), "--sheet must name an .html file.")


@dataclass
class ExportConfig:
    """Write a checkpoint as a model for open_clip, transformers or ONNX, or as an adapter for PEFT.

    Example:
      dsclip export runs/first --format transformers --out exported/
    """

    run: str | None = None
    """A run's folder, for its newest healthy weights; its best/, or one checkpoint's folder; or hf-hub:REPO, or the
    folder of a model that transformers loads."""
    out: str | None = None
    """Folder for the model."""
    format: Literal["open_clip", "transformers", "peft", "onnx"] | None = None
    """The library that will load it. PEFT takes only LoRA's adapters. Default: the one that the model came from."""
    momentum: bool = False
    """Export the EMA (momentum) encoders of a run with a queue, in place of the trained weights. With a queue of
    captions, only the text tower has them."""
    blend: float = 1.0
    """Fraction of the trained weights. The rest is the weights that the run started from (WiSE-FT)."""

    def __post_init__(self) -> None:
        require(self.run and self.out, "Give the run and a folder: dsclip export RUN --out FOLDER")
        require(0 <= self.blend <= 1, "--blend must be from 0 to 1.")


@dataclass
class ReportConfig:
    """Write one self-contained HTML page for a run, or for several.

    Example:
      dsclip report runs/first runs/second
    """

    runs: OneOrMany = None
    """The runs' folders."""
    out: str | None = None
    """The page. Default: report.html in the first run's folder."""

    def __post_init__(self) -> None:
        require(self.runs, "Name a run's folder: dsclip report RUN")
