"""How captions are split and shortened, and which context fits them."""
# ruff: noqa: RUF001

import json
import random
from collections import Counter

import pytest
import torch
from support import published
from support.families import write_family
from support.loading import TOKENIZER
from support.samples import encoded, image, write_shard, write_tar

from dsclip.cli.parsing import parse
from dsclip.config import DataConfig, ModelConfig
from dsclip.data.find.resolver import open_dataset
from dsclip.data.load.readers import TrainingReader
from dsclip.data.short_captions import shorten, split_sentences
from dsclip.data.transform import Transform
from dsclip.errors import UserError
from dsclip.models.loading.context_length import resolve_context_length
from dsclip.models.loading.load import load_model
from dsclip.models.loading.starting_model import starting_model

SENTENCES = ["A dog runs.", "It is red!", "Is that snow?", "Two cats sleep.", "A boat waits.", "The sky is green."]
CAPTION = " ".join(SENTENCES)


@pytest.mark.parametrize(
    "marked",
    [
        "Dr. Smith is 1.85 m tall. |He wears a hat, e.g. a cap. |The U.S. flag hangs in St. Louis.",
        "a dog runs . |a cat sleeps .",
        'A sign reads "Stop. Go back." |The road is wet... |See www.example.com now',
        "1. A dog runs. |2. A cat sleeps.\n\n|The sky is blue.",
        "一只狗在草地上跑。|它很高兴！|天空是蓝色的吗？|是的，高3.5米。",
        "他说：“你好。”|牌子上写着“停！”的字样。|高３．５米。|Dr. Smith来了。",
        "犬が走っている。|「楽しいね。」と彼は言った。|看板には「止まれ。危険。」の文字がある。|本当！？",
        "猫が寝る．|高さは３．５メートル｡|終わり",
        "एक कुत्ता दौड़ रहा है। |बिल्ली सो रही है।",
        "dog, beach, sunset",
    ],
)
def test_sentences_end_at_the_marks(marked):
    assert split_sentences(marked.replace("|", "")) == marked.split("|")


def test_a_short_caption_leaves_out_some_of_the_sentences_and_prefers_none():
    rng = random.Random(0)
    drawn = [[text.strip() for text in split_sentences(shorten(CAPTION, rng))] for _ in range(3000)]
    assert all(len(set(sentences)) == len(sentences) for sentences in drawn)
    assert Counter(map(len, drawn)) == pytest.approx(dict.fromkeys([1, 2, 3, 4, 5], 600), rel=0.15)
    assert Counter(sentences[0] for sentences in drawn) == pytest.approx(dict.fromkeys(SENTENCES, 500), rel=0.15)


def test_chinese_gains_no_spaces_and_one_sentence_stays_whole():
    shortened = {shorten("狗在跑。猫在睡。天很蓝。草很绿。", random.Random(seed)) for seed in range(50)}
    assert {len(text) for text in shortened} == {4, 8, 12}
    assert shorten("dog,  beach", random.Random(0)) == "dog,  beach"


def test_the_reader_shortens_its_fraction_by_position_and_drops_those_pairs_negatives(tmp_path):
    members = [("a.png", encoded(image(0))), ("a.txt", CAPTION), ("a.json", json.dumps({"wrong": "A cat runs."}))]
    dataset = open_dataset(str(write_tar(tmp_path / "a.tar", members)), DataConfig(workers=0, negatives="wrong"))
    reader = TrainingReader(dataset, Transform(8, 8), TOKENIZER, 0, False, max_negatives=1, short_captions=0.25)
    piece = reader(range(400), None)
    is_whole = [caption == CAPTION for caption in piece.captions]
    assert sum(is_whole) == pytest.approx(300, abs=25) and piece.negative_counts == is_whole
    assert (piece.tokens == TOKENIZER(piece.captions).numpy()).all()
    assert reader(range(390, 400), None).captions == piece.captions[390:]


def test_a_teacher_is_refused_since_it_knows_only_whole_captions():
    with pytest.raises(UserError, match="cannot teach shortened"):
        parse("train", ["--data.short_captions", "0.5", "--distill.teacher", "a"])


def auto_context(folder, model, *sources):
    """The context for sources whose captions have these numbers of words. Each caption also has 2 special tokens."""
    png, paths = encoded(image(0)), [str(folder / f"{number}.tar") for number in range(len(sources))]
    for number, word_counts in enumerate(sources):
        write_shard(folder / f"{number}.tar", [(png, "dog " * count) for count in word_counts])
    return resolve_context_length(
        ModelConfig(str(model), context_length="auto"), open_dataset(paths, DataConfig(workers=0))
    )


@pytest.mark.parametrize(
    ("sources", "expected"),
    [
        ([[3, 14]], None),  # they fit the model's own 16
        ([[3, 15]], 24),
        ([[3, 38]], 40),
        ([[30] * 199 + [300]], 32),  # an outlier is cut
        ([[2000]], 512),
        ([[3] * 20, [60]], 64),
    ],
)
def test_auto_lengthens_the_context_until_nearly_all_captions_fit(tmp_path, model, sources, expected):
    assert auto_context(tmp_path, model, *sources) == expected


def test_auto_stops_at_a_hugging_face_towers_last_position(tmp_path):
    assert auto_context(tmp_path, write_family(tmp_path / "bert", "bert"), [100]) == 40


@pytest.mark.parametrize(
    ("kind", "source_positions"),
    [
        ("clip", [*range(16), *[15] * 8]),
        ("siglip", [*range(8), 8, 8, 9, 9, 10, 10, 11, 11, 11, 12, 12, 13, 13, 14, 14, 15]),
    ],
)
def test_new_positions_start_as_in_earlier_releases_whose_runs_load_them_again(tmp_path, kind, source_positions):
    folder = str(published.write_model(tmp_path, kind))

    def positions(length):
        weights = load_model(ModelConfig(folder, context_length=length)).state_dict()
        return next(weights[name] for name in ("positional_embedding", "text.positional_embedding") if name in weights)

    assert positions(24).equal(positions("auto")[source_positions])  # without data, auto is the model's own length


def test_a_clip_that_trains_on_short_captions_keeps_a_quarter_of_its_positions_and_interpolates_the_rest(model):
    def positions(*flags):
        config = parse("train", ["--model.name", str(model), *flags])[0]
        return starting_model(config).state_dict()["positional_embedding"]

    own, longer = positions(), ["--model.context_length", "27"]
    stretched = positions(*longer, "--data.short_captions", "0.5")  # the last 12 become 23
    assert stretched[:4].equal(own[:4])
    torch.testing.assert_close(stretched[4::2], own[4:])
    torch.testing.assert_close(stretched[5::2], (own[4:-1] + own[5:]) / 2)
    assert positions(*longer)[:16].equal(own)
    assert positions(*longer, "--data.short_captions", "0.5", "--model.lock_text", "true")[:16].equal(own)
