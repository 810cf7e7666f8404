"""Checks that published networks train, resume and load as a user's own towers, and times their step.

The baseline is a bare gradient cache in plain PyTorch on the same modules. It gets ready-made tensors, while dsclip's
time includes loading them. shared/turns.py has the method.
"""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import dsclip
from scripts.benchmarks.shared import turns
from scripts.benchmarks.shared.common import (
    after_each_update,
    ds_config,
    in_own_process,
    measured_on,
    metrics,
    table,
    write_json,
)
from scripts.benchmarks.shared.shards import add_optional_data_flag, write_shards
from scripts.benchmarks.shared.turns import Trainer, TurnTimer

EMBED_DIM, IMAGE_SIZE, CONTEXT_LENGTH = 256, 160, 32
LOGIT_SCALE = 14.29
MODELS = {
    "timm's ResNet-18 and MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
    "torchvision's MobileNetV3 and DistilBERT": "distilbert/distilbert-base-uncased",
}


class MeanPooled(nn.Module):
    """A Hugging Face text encoder, with mean pooling and a projection."""

    def __init__(self, name: str) -> None:
        from transformers import AutoModel

        super().__init__()
        self.encoder = AutoModel.from_pretrained(name, use_kernels=False)
        self.encoder.pooler = None  # which would get no gradient
        self.project = nn.Linear(self.encoder.config.hidden_size, EMBED_DIM)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        mask = (tokens != self.encoder.config.pad_token_id).float()
        states = self.encoder(input_ids=tokens, attention_mask=mask).last_hidden_state
        return self.project((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def towers(model: str) -> dsclip.DualEncoder:
    import timm
    import torchvision
    from transformers import AutoTokenizer

    is_timm, tokenizer = model.startswith("timm"), AutoTokenizer.from_pretrained(MODELS[model])
    if is_timm:
        image = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=EMBED_DIM)
    else:
        image = torchvision.models.mobilenet_v3_large(num_classes=EMBED_DIM)
    padding = {"padding": "max_length", "truncation": True, "max_length": CONTEXT_LENGTH, "return_tensors": "pt"}
    return dsclip.DualEncoder(
        image,
        MeanPooled(MODELS[model]),
        tokenizer=lambda captions: tokenizer(captions, **padding).input_ids,
        image_size=IMAGE_SIZE,
        mean=(0.485, 0.456, 0.406),
        std=(0.229, 0.224, 0.225),
        pretrained=is_timm,
    )


def _config(trainer: Trainer, shards: str, steps: int) -> dsclip.TrainConfig:
    ds_config_path = write_json(trainer.folder / "ds.json", ds_config(trainer.batch, trainer.micro, "fp32"))
    data = dsclip.DataConfig(shards, workers=0, cache_dir=str(trainer.folder / "cache"))
    return dsclip.TrainConfig(str(ds_config_path), str(trainer.folder / "run"), steps=steps, data=data)


def train_dsclip(trainer: Trainer, shards: str, timer: TurnTimer) -> None:
    from dsclip.run.loop import Run

    timer.count_from(Run, "loop")
    after_each_update(timer.end_turn)
    dsclip.fit(_config(trainer, shards, 1000), towers=partial(towers, trainer.model))


def train_bare_cache(trainer: Trainer, shards: str, timer: TurnTimer) -> None:
    """Trains the same towers with a gradient cache in plain PyTorch, on one fixed batch."""
    encoder = towers(trainer.model)
    modules = nn.ModuleList([encoder.image, encoder.text]).train()
    for norm in modules.modules():
        if isinstance(norm, nn.BatchNorm2d) and encoder.pretrained:
            norm.eval()
    optimizer = torch.optim.AdamW(modules.parameters(), 1e-5, fused=True)
    tokens = encoder.tokenizer([f"a photograph of {count} dogs" for count in range(trainer.batch)])
    inputs = [torch.randn(trainer.batch, 3, IMAGE_SIZE, IMAGE_SIZE).split(trainer.micro), tokens.split(trainer.micro)]
    timer.begin_counting()
    while True:
        rng_states, cached = [], []
        for module, chunks in zip(modules, inputs, strict=True):
            rng_states.append(torch.get_rng_state())
            with torch.no_grad():
                cached.append(torch.cat([F.normalize(module(chunk)) for chunk in chunks]).requires_grad_())
        image_embeddings, text_embeddings = cached
        logits = LOGIT_SCALE * image_embeddings @ text_embeddings.T
        targets = torch.arange(trainer.batch)
        ((F.cross_entropy(logits, targets) + F.cross_entropy(logits.T, targets)) / 2).backward()
        for module, chunks, state, embeddings in zip(modules, inputs, rng_states, cached, strict=True):
            torch.set_rng_state(state)
            for chunk, gradient in zip(chunks, embeddings.grad.split(trainer.micro), strict=True):
                F.normalize(module(chunk)).backward(gradient)
        nn.utils.clip_grad_norm_(modules.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        timer.end_turn()


def train_resume_and_load(model: str, shards: str, folder: Path) -> str:
    trainer, build = Trainer("", train_dsclip, model, micro=4, chunks=2, folder=folder), partial(towers, model)
    for steps in (2, 3):
        out = dsclip.fit(_config(trainer, shards, steps), towers=build)
    embeddings = dsclip.load(out / "model", towers=build).encode_texts(["a dog", "a boat"])
    assert [row["step"] for row in metrics(out)] == [1, 2, 3] and embeddings.isfinite().all()
    return "yes"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_optional_data_flag(parser)
    parser.add_argument("--micro", type=int, default=8)
    parser.add_argument("--chunks", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    rows = []
    for model in MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            shards = write_shards(Path(scratch, "shards"), args.data, 2, 4 * args.micro * args.chunks)
            verdict = in_own_process(train_resume_and_load, model, shards, Path(scratch))
            bare_trainer = Trainer("A bare cache", train_bare_cache, model, args.micro, args.chunks)
            dsclip_trainer = Trainer("dsclip", train_dsclip, model, args.micro, args.chunks)
            turns.take_turns([bare_trainer, dsclip_trainer], shards, args.rounds, Path(scratch))
        ratios = bare_trainer.speedups(dsclip_trainer)
        rows.append([model, verdict, f"{statistics.median(ratios):.2f}", ", ".join(f"{ratio:.2f}" for ratio in ratios)])
    header = ["Towers", "Trains, resumes and loads", "Time over a bare cache's", "By round"]
    print(f"{measured_on()}, {args.chunks} chunks of {args.micro}.\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
