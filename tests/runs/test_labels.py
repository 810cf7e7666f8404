"""Class labels as training data, and pairs that are positives for each other."""

import math
import shutil

import pytest
import torch
import torch.nn.functional as F
from support import reference
from support.harness import dsclip, on_ranks
from support.losses import WIDTH, assert_equals_dense, sigmoid_loss, unit
from support.reference import assert_same_update
from support.samples import ds_config, pairs, write_model, write_tar

from dsclip.config import DataConfig
from dsclip.data.find.resolver import open_dataset
from dsclip.dist.comm import join_ranks
from dsclip.errors import UserError
from dsclip.objective.infonce import infonce

NAMES = ["big_boat", "cats", "red dog"]


def _grouped_losses_on_this_rank():
    comm = join_ranks()
    torch.manual_seed(0)
    for tile, drop in ((5, 0), (64, 0), (3, 0.4)):
        leaves = [unit(24, WIDTH), unit(24, WIDTH), torch.tensor(math.log(20)), torch.tensor(-3.0)]
        images, texts, log_scale, bias = (leaf.requires_grad_() for leaf in leaves)
        groups, kept = torch.randint(4, (24,)) * 2**40, torch.rand(24) >= drop
        own = [comm.local_rows(images.detach()), comm.local_rows(texts.detach()), log_scale.detach().exp()]
        options = {
            "comm": comm,
            "relevant": comm.local_rows(kept) if drop else None,
            "tile": tile,
            "groups": comm.local_rows(groups),
        }
        for weight in (1, 7):
            logits = log_scale.exp() * images[kept] @ texts[kept].T
            dense = reference.grouped_loss(logits, groups[kept], negative_weight=weight)
            assert_equals_dense(infonce(*own, negative_weight=weight, **options), dense, leaves[:3], comm)
        logits = log_scale.exp() * images[kept] @ texts[kept].T
        dense = reference.grouped_loss(logits, groups[kept], bias)
        assert_equals_dense(sigmoid_loss(*own, bias.detach(), **options), dense, leaves, comm)


@pytest.mark.parametrize("world", [1, 3])
def test_tiled_losses_with_several_positives_equal_dense_ones(world):
    on_ranks(world, _grouped_losses_on_this_rank)


def write_labelled(folder, count=12):
    """The same samples as class folders, a shard with numbers, and a table."""
    samples = sorted((NAMES[number % 3], f"{number:02d}", png) for number, (png, _) in enumerate(pairs(count)))
    for name, key, png in samples:
        (folder / "classes" / name).mkdir(parents=True, exist_ok=True)
        (folder / "classes" / name / f"{key}.png").write_bytes(png)
    members = [m for name, key, png in samples for m in ((f"{key}.png", png), (f"{key}.cls", str(NAMES.index(name))))]
    write_tar(folder / "numbered/a.tar", members)
    (folder / "names.txt").write_text("\n".join(name.replace("_", " ") for name in NAMES))
    (folder / "labels.csv").write_text(
        "File;Label\n" + "".join(f"classes/{n}/{key}.png;{n}\n" for n, key, _ in samples)
    )
    return [(png, f"a photo of a {name.replace('_', ' ')}.") for name, _, png in samples]


def read(source, **flags):
    dataset = open_dataset(str(source), DataConfig(workers=0, **flags))
    return [(sample.image, *sample.captions) for sample in map(dataset.read, range(len(dataset)))]


def test_folders_shards_and_tables_give_the_same_prompts(tmp_path):
    expected, names = write_labelled(tmp_path), str(tmp_path / "names.txt")
    assert read(tmp_path / "classes") == read(tmp_path / "labels.csv") == expected
    assert (
        read(tmp_path / "numbered/a.tar", class_names=names)
        == read(f"{tmp_path}/numbered::class_names={names}")
        == expected
    )
    (tmp_path / "prompts.txt").write_text("a {}\nmy {c}!\n")
    assert read(tmp_path / "classes", templates=str(tmp_path / "prompts.txt"))[0][1:] == ("a big boat", "my big boat!")
    with pytest.raises(UserError, match=r"--data\.class_names"):
        read(tmp_path / "numbered")


def test_folders_names_never_stand_in_for_captions_that_were_meant(tmp_path):
    write_labelled(tmp_path)
    for source in (f"{tmp_path}/classes::labels=false", tmp_path / "classes/cats"):
        with pytest.raises(UserError, match="no samples"):
            read(source)
    (tmp_path / "classes/captions.csv").write_text("image,caption\nelsewhere.png,a dog\n")
    with pytest.raises(UserError, match="no samples"):
        read(tmp_path / "classes")
    assert len(read(f"{tmp_path}/classes::labels=true")) == 12


def test_steps_on_labels_or_equal_captions_equal_the_dense_reference(job):
    job.model = write_model(job.folder / "biased", init_logit_bias=-5.0)
    job.use(write_labelled(job.folder))
    labelled, equal = {"data__train": job.folder / "classes"}, {"loss__equal_captions": True}
    cases = [("sigmoid", labelled, {}), ("sigmoid", equal | {"step__cache": False}, {"cache": False, "micro": 3})]
    cases += [("softmax", labelled | {"queue__size": 12, "steps": 2}, {"queue": 12, "steps": 2})]
    runs = [job.flags(ds_config(12, 3, 2, lr=0.05), loss__kind=kind, **flags) for kind, flags, _ in cases]
    job.train_many(runs, world=2)
    for flags, (kind, _, options) in zip(runs, cases, strict=True):
        expected, _ = reference.train(job, 12, lr=0.05, sigmoid=kind == "sigmoid", **options)
        assert_same_update(job, flags["out"], expected)


def test_training_on_class_folders_learns_them_and_evaluation_shows_each_class(job):
    write_labelled(job.folder)
    classes = job.folder / "classes"
    before = dsclip("evaluate --json", {"model.name": job.model, "eval.zero_shot": classes, "data.workers": 0}).json
    clip, transform, tokenizer = reference.load(job.model)
    names = [name.replace("_", " ") for name in NAMES]
    pixels = torch.stack([transform(reference.Image.open(path)) for path in sorted(classes.glob("*/*.png"))])
    images, texts = reference.embed(clip, pixels, tokenizer([f"a photo of a {name}." for name in names]))
    table = F.one_hot((images @ texts.T).argmax(1), 3).view(3, 4, 3).sum(1)
    assert before["zero_shot_per_class"] == dict(zip(names, (table.diag() / 4).tolist(), strict=True))
    assert before["zero_shot_mean_per_class"] == pytest.approx(before["zero_shot_top1"])
    confusions = {(each["true"], each["predicted"]): each["count"] for each in before["zero_shot_confusions"]}
    assert confusions == {(names[a], names[b]): table[a, b] for a, b in table.nonzero().tolist() if a != b} != {}

    config = ds_config(12, 12, optimizer=None)
    out = job.train(config, data__train=classes, steps=60, optim__lr=2e-3)
    assert "prompts such as" in job.last.text
    unaware = shutil.copytree(out / "model", job.folder / "unaware")  # in its run, it refuses its own training data
    assert dsclip(f"evaluate {unaware} --json", {"eval.zero_shot": classes}).json["zero_shot_top1"] == 1
