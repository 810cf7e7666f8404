"""Published networks as a user's own towers: each trains, resumes and loads, and its step is timed.

The time stands beside that of a bare gradient cache in plain PyTorch on the same modules, which gets its tensors ready
made, while dsclip's includes loading them. turns.py has the method.
"""

import argparse
import os
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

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
from scripts.benchmarks.shared.shards import write_shards
from scripts.benchmarks.shared.turns import Trainer, Turns

WIDTH, SIDE, LENGTH = 256, 160, 32
MODELS = {
    "timm's ResNet-18 and MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
    "torchvision's MobileNetV3 and DistilBERT": "distilbert/distilbert-base-uncased",
}


class MeanPooled(nn.Module):
    def __init__(self, name: str) -> None:
        from transformers import AutoModel

        super().__init__()
        self.encoder = AutoModel.from_pretrained(name, use_kernels=False)
        self.encoder.pooler = None  # which would get no gradient
        self.project = nn.Linear(self.encoder.config.hidden_size, WIDTH)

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
        image = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=WIDTH)
    else:
        image = torchvision.models.mobilenet_v3_large(num_classes=WIDTH)
    padding = {"padding": "max_length", "truncation": True, "max_length": LENGTH, "return_tensors": "pt"}
    return dsclip.DualEncoder(
        image,
        MeanPooled(MODELS[model]),
        tokenizer=lambda captions: tokenizer(captions, **padding).input_ids,
        image_size=SIDE,
        mean=(0.485, 0.456, 0.406),
        std=(0.229, 0.224, 0.225),
        pretrained=is_timm,
    )


def _config(trainer: Trainer, shards: str, steps: int) -> dsclip.TrainConfig:
    settings = write_json(trainer.folder / "ds.json", ds_config(trainer.batch, trainer.micro, "fp32"))
    data = dsclip.DataConfig(shards, workers=0, cache_dir=str(trainer.folder / "cache"))
    return dsclip.TrainConfig(str(settings), str(trainer.folder / "run"), steps=steps, data=data)


def with_dsclip(trainer: Trainer, shards: str, pauses: Turns) -> None:
    from dsclip.run.loop import Run

    pauses.count_from(Run, "loop")
    after_each_update(pauses.end_turn)
    dsclip.fit(_config(trainer, shards, 1000), towers=partial(towers, trainer.model))


def bare(trainer: Trainer, shards: str, pauses: Turns) -> None:
    described = towers(trainer.model)
    modules = nn.ModuleList([described.image, described.text]).train()
    for norm in modules.modules():
        if isinstance(norm, nn.BatchNorm2d) and described.pretrained:
            norm.eval()
    optimizer = torch.optim.AdamW(modules.parameters(), 1e-5, fused=True)
    tokens = described.tokenizer([f"a photograph of {count} dogs" for count in range(trainer.batch)])
    inputs = [torch.randn(trainer.batch, 3, SIDE, SIDE).split(trainer.micro), tokens.split(trainer.micro)]
    pauses.begin_counting()
    while True:
        states, cached = [], []
        for module, chunks in zip(modules, inputs, strict=True):
            states.append(torch.get_rng_state())
            with torch.no_grad():
                cached.append(torch.cat([F.normalize(module(chunk)) for chunk in chunks]).requires_grad_())
        logits, targets = 14.29 * cached[0] @ cached[1].T, torch.arange(trainer.batch)
        ((F.cross_entropy(logits, targets) + F.cross_entropy(logits.T, targets)) / 2).backward()
        for module, chunks, state, embeddings in zip(modules, inputs, states, cached, strict=True):
            torch.set_rng_state(state)
            for chunk, gradient in zip(chunks, embeddings.grad.split(trainer.micro), strict=True):
                F.normalize(module(chunk)).backward(gradient)
        nn.utils.clip_grad_norm_(modules.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        pauses.end_turn()


def train_resume_and_load(model: str, shards: str, folder: Path) -> str:
    trainer, build = Trainer("", with_dsclip, model, micro=4, chunks=2, folder=folder), partial(towers, model)
    for steps in (2, 3):
        out = dsclip.fit(_config(trainer, shards, steps), towers=build)
    embeddings = dsclip.load(out / "model", towers=build).encode_texts(["a dog", "a boat"])
    assert [row["step"] for row in metrics(out)] == [1, 2, 3] and embeddings.isfinite().all()
    return "yes"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("DSCLIP_DATA"), help="Has flickr8k/ and captions/.")
    parser.add_argument("--micro", type=int, default=8)
    parser.add_argument("--chunks", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=5)
    given, rows = parser.parse_args(), []
    for model in MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            shards = write_shards(Path(scratch, "shards"), given.data, 2, 4 * given.micro * given.chunks)
            works = in_own_process(train_resume_and_load, model, shards, Path(scratch))
            sizes: Any = (model, given.micro, given.chunks)
            plain, own = trainers = [Trainer("A bare cache", bare, *sizes), Trainer("dsclip", with_dsclip, *sizes)]
            turns.take_turns(trainers, shards, given.rounds, Path(scratch))
        ratios = plain.speedups(own)
        rows.append([model, works, f"{statistics.median(ratios):.2f}", ", ".join(f"{each:.2f}" for each in ratios)])
    header = ["Towers", "Trains, resumes and loads", "Time over a bare cache's", "By round"]
    print(f"{measured_on()}, {given.chunks} chunks of {given.micro}.\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
