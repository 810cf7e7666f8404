"""What c94e544 recorded of images, by its sampled checksum, is read as the digests of their bytes."""

import zlib

import torch
from support.samples import pairs, write_shard

from dsclip.config import DataConfig, EvalConfig
from dsclip.data.find.train_eval import exclude_trained_images, find_train_eval_data
from dsclip.dist.comm import Comm
from dsclip.migrate.image_ids import with_upgraded_queue
from dsclip.run.overlap_record import OverlapRecord
from dsclip.storage import checkpoint, run_folder
from dsclip.utils.seeds import digest

PAIRS = pairs(40)


def old_id(png):
    return digest(b"%d %d " % (len(png), zlib.crc32(png)) + png[len(png) // 2 :][:4096])


def sides_of(folder, scored):
    train, val = write_shard(folder / "train.tar", PAIRS), write_shard(folder / "val.tar", scored)
    config = DataConfig(str(train), str(val), workers=0)
    return find_train_eval_data(config, EvalConfig(), Comm()), config


def resumed(folder, sides, config, kept, listed):
    run_folder.write_rows(folder / run_folder.OVERLAP, [{"step": 1, "image": old_id(png)} for png, _ in listed])
    record = OverlapRecord.read(folder, kept, sides, config, Comm())
    sides = exclude_trained_images(sides, record.history, config, Comm())
    record.write(folder, sides, 3)
    assert OverlapRecord.read(folder, kept, sides, config, Comm()).history.trained_on >= record.history.trained_on
    return sides


def images(dataset):
    return [dataset.read(number).image for number in range(len(dataset))]


def test_a_run_that_watched_loses_only_the_images_that_it_had_met(tmp_path):
    sides, config = sides_of(tmp_path, PAIRS[:10] + pairs(5, 100))
    kept = {"watched": sides.scored_dataset().fingerprint()}
    assert images(resumed(tmp_path, sides, config, kept, PAIRS[:4]).validation) == images(sides.validation)[4:]
    assert images(resumed(tmp_path, sides, config, {}, PAIRS[:4]).validation) == images(sides.validation)[10:]


def test_a_run_that_was_split_keeps_its_split(tmp_path):
    sides, config = sides_of(tmp_path, PAIRS)
    kept = {"held out": [digest(png) % 2**64 for png, _ in PAIRS[:8]]}
    split = resumed(tmp_path, sides, config, kept, PAIRS[8:])
    assert images(split.validation) + images(split.training) == [png for png, _ in PAIRS]
    assert len(split.validation) == 8


def test_a_queue_gets_the_digests_of_its_samples_and_of_their_substitutes(tmp_path):
    sides, config = sides_of(tmp_path, pairs(2, 100))
    order = sides.training.order(0)
    candidates = [order.candidates(position) for position in range(8, 12)]  # the third step of four
    numbers = [next(each) for each in candidates]
    numbers[3] = next(candidates[3])  # as for a bad sample
    columns = {"sample": [*(old_id(PAIRS[number][0]) for number in numbers), 0], "step": [3, 3, 3, 3, 0]}
    files = checkpoint.write_pieces(
        tmp_path, "queue", 0, {(name, 0): torch.tensor(ids) for name, ids in columns.items()}
    )
    checkpoint.write_manifest(tmp_path, {"files": files, "world": 1}, version=4)
    upgraded = with_upgraded_queue(checkpoint.Checkpoint(tmp_path), sides.training, 0, 4, config, Comm())
    assert upgraded.queue_slice(0)["sample"].tolist() == [*(digest(PAIRS[number][0]) for number in numbers), 0]
