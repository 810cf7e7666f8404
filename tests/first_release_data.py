"""Sources that dsclip 0.1 read differently from later releases. Their bytes depend on no library's version."""

import hashlib
import io
import json
import tarfile

import numpy as np


def _image(number):
    return b"P6 8 8 255 " + bytes((number * 7 + place) % 256 for place in range(192))


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def _pairs(stems):
    return [member for n, stem in enumerate(stems) for member in ((f"{stem}.ppm", _image(n)), (f"{stem}.txt", stem))]


def _tar(path, members):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name, content in members:
            data = content if isinstance(content, bytes) else content.encode()
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    _write(path, packed.getvalue())


def write_sources(root):
    """The values of --data.train for each case."""
    for shard in range(5):
        stems = [f"{shard}-{n}" for n in range(6)] + [f"dotted.{shard}"]
        _tar(root / f"shards/{('train', 'test')[shard % 2]}-{shard}.tar", [*_pairs(stems), ("lone.ppm", _image(9))])
    for name, content in _pairs(["beside", "the", "shards"]):
        _write(root / "shards" / name, content)
    for name, content in [*_pairs([f"{split}/{n}" for split in ("train", "val") for n in range(6)]), ("x.ppm", b"")]:
        _write(root / "folder" / name, content)
    _write(root / "folder/train/0.txt", "['a list', 'of two']")
    rows = [f"folder/train/{n % 6}.ppm,caption {n},{('train', 'test')[n % 2]}" for n in range(9)]
    _write(root / "table.csv", "\n".join(["file,caption,split", "folder/train/1.ppm,,train", *rows]))
    coco = {
        "images": [{"id": n, "file_name": f"{n}.ppm"} for n in range(7)],
        "annotations": [{"image_id": n % 6, "caption": f"coco {n}"} for n in range(14)],
    }
    _write(root / "folder/annotations/captions_val.json", json.dumps(coco))
    cases = {name: [name] for name in ("shards", "folder", "table.csv", "folder/annotations/captions_val.json")}
    cases["all at once"] = ["table.csv", "shards/*.tar", "folder"]
    return {name: [str(root / value) for value in values] for name, values in cases.items()}


def digest_of_order(reader):
    """Of the samples and captions at the first 150 positions."""
    piece = reader(range(150), np.zeros((150, reader.transform.height, reader.transform.width, 3), np.uint8))
    return hashlib.sha256(repr((piece.sample_ids, piece.captions)).encode()).hexdigest()[:12]
