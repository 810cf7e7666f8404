"""The programs that speed/commands.py times beside dsclip's commands: `python command_peers.py FUNCTION ARGUMENT...`.

Each function is what a user of that library would write. It imports only what it needs, since start-up is timed too.
"""

import csv
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

QUERIES = [f"{count} dogs run on a beach" for count in range(2, 11)]


def _pairs(table: str) -> tuple[list[str], list[str]]:
    """Returns a CSV file's image paths and its captions."""
    with open(table, newline="") as file:
        rows = list(csv.DictReader(file))
    return [str(Path(table).parent / row["image"]) for row in rows], [row["caption"] for row in rows]


def _photos(folder: str) -> list[Path]:
    return sorted(Path(folder).glob("*.jpg"))


def train_with_sentence_transformers(model: str, table: str, out: str, batch: str, lora_rank: str) -> None:
    """Trains one epoch with CLIP's loss through sentence-transformers' Trainer. A `lora_rank` of 0 means no LoRA."""
    from datasets import Dataset, Image
    from peft import LoraConfig
    from sentence_transformers import (
        SentenceTransformer,
        SentenceTransformerTrainer,
        SentenceTransformerTrainingArguments,
    )
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    encoder = SentenceTransformer(model)
    if int(lora_rank):
        linear_layers = ["q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"]
        encoder.add_adapter(LoraConfig(r=int(lora_rank), target_modules=linear_layers))
    paths, captions = _pairs(table)
    pairs = Dataset.from_dict({"image": paths, "caption": captions}).cast_column("image", Image())
    both_ways = {"directions": ("query_to_doc", "doc_to_query"), "partition_mode": "per_direction"}
    options = {"num_train_epochs": 1, "learning_rate": 1e-5, "report_to": "none", "save_strategy": "epoch"}
    arguments = SentenceTransformerTrainingArguments(out, per_device_train_batch_size=int(batch), **options)
    loss = MultipleNegativesRankingLoss(encoder, **both_ways)
    SentenceTransformerTrainer(encoder, arguments, train_dataset=pairs, loss=loss).train()
    encoder.save(f"{out}/model")


def encode_with_sentence_transformers(model: str, folder: str, out: str) -> None:
    import numpy as np
    from PIL import Image
    from sentence_transformers import SentenceTransformer

    images = [Image.open(path) for path in _photos(folder)]
    np.save(out, SentenceTransformer(model).encode(images, normalize_embeddings=True))


def encode_with_dsclip(model: str, folder: str, out: str) -> None:
    import numpy as np

    import dsclip

    np.save(out, dsclip.load(model).encode_images(_photos(folder)).numpy())


def decode(folder: str) -> None:
    from PIL import Image

    for path in _photos(folder):
        Image.open(path).convert("RGB")


def _time_queries(search: Callable[[str], list[int]]) -> None:
    """Prints the median CPU seconds of a warm search, and the first query's hits."""
    hits, seconds = search(QUERIES[0]), []
    for query in QUERIES:
        started = time.process_time()
        search(query)
        seconds.append(time.process_time() - started)
    print(json.dumps({"seconds": statistics.median(seconds), "hits": hits}))


def search_with_dsclip(index: str) -> None:
    import dsclip

    opened = dsclip.open_index(index)
    _time_queries(lambda query: [hit["row"] for hit in opened.search(query)])


def search_with_faiss(model: str, index: str) -> None:
    """Times FAISS's flat index. sentence-transformers embeds the query, and cuts its padding as dsclip does."""
    import faiss
    import numpy as np
    from sentence_transformers import SentenceTransformer

    encoder, images = SentenceTransformer(model), np.load(f"{index}/images.npy", mmap_mode="r")
    flat = faiss.IndexFlatIP(images.shape[1])
    flat.add(images)
    _time_queries(lambda query: flat.search(encoder.encode([query], normalize_embeddings=True), 10)[1][0].tolist())


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
