"""A model is built as it was made, or refused in one line, and its folder loads in stock open_clip."""

import functools
import json
import shutil
import sys

import open_clip
import pytest
import torch
from open_clip.transformer import QuickGELU
from PIL import Image
from safetensors.torch import save_file
from support.families import FAMILIES, text_encoder, write_family
from support.harness import shell
from support.samples import BERT, WEIGHTS, architecture, weights, write_model

from dsclip.cli import export
from dsclip.cli.options import ExportConfig
from dsclip.config import LossConfig, ModelConfig, TrainConfig
from dsclip.data.transform import Transform
from dsclip.errors import UserError
from dsclip.models.formats import open_clip_folder, probe
from dsclip.models.formats.fingerprint import fingerprints
from dsclip.models.loading import load
from dsclip.models.loading.load import load_model
from dsclip.models.loading.starting_model import starting_model
from dsclip.models.names import CONFIG_FILE, check_model_flags, shipped_names

_cached_tokenizer = functools.cache(open_clip.SimpleTokenizer)


@pytest.fixture(autouse=True)
def _vocabulary_is_read_once(monkeypatch):
    """It takes longer than all else in most of these tests."""
    monkeypatch.setattr(open_clip.factory, "SimpleTokenizer", _cached_tokenizer)


def embeddings(model):
    return probe.embeddings(model, model.towers().eval())


def refusal(**flags):
    with pytest.raises(UserError) as raised:
        load_model(
            ModelConfig(
                **{name: str(value) if name in ("name", "pretrained") else value for name, value in flags.items()}
            )
        )
    return str(raised.value)


def test_every_registered_tag_gets_its_activation_and_preprocessing(monkeypatch):
    import transformers

    # Tokenizers and Hugging Face towers' configs would be downloaded, and no tag decides them.
    tokenizer, small = open_clip.SimpleTokenizer(), {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    monkeypatch.setattr(open_clip, "get_tokenizer", lambda *_, **__: tokenizer)
    monkeypatch.setattr(load.vocabulary, "require_tokens_in_table", lambda _: None)
    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", lambda _: transformers.BertConfig(**small))
    for fill in ("normal_", "uniform_", "erfinv_", "clamp_", "mul_", "add_", "div_"):  # slow on the meta device
        monkeypatch.setattr(torch.Tensor, fill, lambda tensor, *_, **__: tensor)
    monkeypatch.setattr(torch.nn.init, "_no_grad_trunc_normal_", lambda tensor, *_, **__: tensor)
    built, create = {}, open_clip.create_model  # a name stands for one config, which is built once
    monkeypatch.setattr(
        open_clip, "create_model", lambda name, **how: built.get(name) or built.setdefault(name, create(name, **how))
    )
    corrected, refused = 0, 0
    for name, tag in open_clip.list_pretrained():
        made, registered = open_clip.get_pretrained_cfg(name, tag), open_clip.get_model_config(name)
        if "audio_cfg" in registered or "multimodal_cfg" in registered:
            with pytest.raises(UserError, match=r"captioner|audio"):
                load_model(ModelConfig(name, tag), with_weights=False)
            refused += 1
            continue
        assert made.keys() <= {"url", "hf_hub", "quick_gelu", *vars(open_clip.transform.PreprocessCfg())}, (name, tag)
        model, quick = load_model(ModelConfig(name, tag), with_weights=False), made.get("quick_gelu", False)
        assert any(isinstance(module, QuickGELU) for module in model.clip.modules()) == quick, (name, tag)
        assert model.architecture | {"quick_gelu": quick} == registered | {"quick_gelu": quick}
        assert model.architecture.get("quick_gelu", False) == quick
        assert all(model.preprocess[key] == made[key] for key in ("mean", "std", "interpolation", "resize_mode"))
        assert model.image_size == open_clip.utils.to_2tuple(registered["vision_cfg"]["image_size"])
        assert model.loss == ("sigmoid" if "init_logit_bias" in registered else "softmax")
        assert len(model.changes) == ("naflex" in name), (name, tag)
        corrected += quick != registered.get("quick_gelu", False)
    print(f"{len(open_clip.list_pretrained())} pairs, {corrected} with another activation, {refused} refused")
    assert corrected >= 28 and refused < 20


OVERRIDES = [{}, {"image_size": 64}, {"context_length": 8}, {"context_length": 24}, {"patch_dropout": 0.5}]
WITHOUT_PATCH_DROPOUT = ("resnet", "convnext", "swin", "mobileclip", "relative positions")


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_with_each_override_loads_in_stock_open_clip(tmp_path, family):
    source = write_family(tmp_path / "source", family)
    for number, flags in enumerate(OVERRIDES):
        if "patch_dropout" in flags and family in WITHOUT_PATCH_DROPOUT:
            assert "--model.patch_dropout" in refusal(name=source, **flags)
            continue
        model, folder = load_model(ModelConfig(str(source), **flags)), tmp_path / str(number)
        open_clip_folder.write(folder, model, model.state_dict())
        assert probe.distance(open_clip_folder.StockModel(folder).embeddings(), embeddings(model)) < 1e-5, flags
        assert bool(model.changes) == (bool(flags) or family in ("naflex", "nllb")), flags
        assert model.image_size[0] == flags.get("image_size", model.image_size[0])
        assert model.context_length == flags.get("context_length", 16)
        assert all(path.is_file() for path in folder.iterdir())  # as a checkpoint needs


@pytest.mark.parametrize("family", ["siglip", "any size", "swin"])
def test_a_timm_tower_that_was_resized_in_place_opens(tmp_path, family):
    source = write_model(tmp_path / "source", **FAMILIES[family])
    clip = open_clip.create_model(f"local-dir:{source}", force_image_size=64).eval()
    save_file({name: tensor.contiguous() for name, tensor in clip.state_dict().items()}, source / WEIGHTS)
    named_by_flag = load_model(ModelConfig(str(source), image_size=64))  # as open_clip's trainer leaves it
    torch.testing.assert_close(named_by_flag.state_dict(), clip.state_dict(), rtol=0, atol=0)

    config = architecture(**FAMILIES[family])
    config["vision_cfg"]["image_size"] = 64  # and no word of it to timm
    (source / CONFIG_FILE).write_text(json.dumps({"dsclip_format": 1, "model_cfg": config}))
    with pytest.raises(UserError, match="open_clip cannot load"):
        open_clip_folder.StockModel(source)
    model, pixels = load_model(ModelConfig(str(source))), torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(model.clip.eval().encode_image(pixels), clip.encode_image(pixels))
    open_clip_folder.write(tmp_path / "mended", model, model.state_dict())
    assert probe.distance(open_clip_folder.StockModel(tmp_path / "mended").embeddings(), embeddings(model)) < 1e-5


@pytest.mark.parametrize("length", [8, 24])
def test_short_captions_embed_as_before_at_another_context_length(model, length):
    def embed(**flags):
        loaded = load_model(ModelConfig(str(model), **flags))
        return loaded.towers()("text", loaded.tokenizer(["a dog", "two cats sleep in the snow"]))

    torch.testing.assert_close(embed(context_length=length), embed(), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("length", "sources"),
    [(8, [0, 1, 2, 3, 4, 9, 14, 15]), (22, [*range(8), 8, 8, 9, 10, 10, 10, 11, 12, 12, 12, 13, 14, 14, 15])],
)
def test_a_tower_that_attends_to_padding_keeps_its_first_positions_and_its_last(tmp_path, length, sources):
    folder, name = write_family(tmp_path, "siglip"), "text.positional_embedding"
    model = load_model(ModelConfig(str(folder), context_length=length))
    assert torch.equal(model.state_dict()[name], weights(folder)[name][sources])
    assert "changes every caption's embedding" in model.changes[-1]


@pytest.mark.parametrize(("kind", "positions"), [("bert", 40), ("roberta", 38)])
def test_a_context_beyond_the_towers_positions_is_refused_at_the_start(kind, positions):
    flags = {"name": "dsclip-small", "text_tower": text_encoder(kind)}
    assert f"has positions for {positions} tokens" in refusal(**flags, context_length=positions + 1)
    model = load_model(ModelConfig(**flags))  # open_clip's default is 77
    assert model.context_length == positions and embeddings(model).isfinite().all()


@pytest.mark.parametrize("kind", ["bert", "roberta", "mt5", "m2m_100", "modernbert"])
def test_a_saved_model_outlasts_the_folder_of_its_text_encoder(tmp_path, kind):
    encoder = shutil.copytree(text_encoder(kind), tmp_path / "encoder")
    model = load_model(ModelConfig(name="dsclip-small", text_tower=str(encoder)))
    open_clip_folder.write(tmp_path / "saved", model, model.state_dict())
    expected_fingerprints = fingerprints(load_model(ModelConfig(name=str(tmp_path / "saved"))))
    shutil.rmtree(encoder)
    moved = (tmp_path / "saved").rename(tmp_path / "moved")

    loaded = load_model(ModelConfig(name=str(moved)))
    assert torch.equal(embeddings(loaded), embeddings(model))
    assert fingerprints(loaded) == expected_fingerprints
    export.run(ExportConfig(run=str(moved), out=str(tmp_path / "exported")))
    torch.testing.assert_close(open_clip_folder.StockModel(tmp_path / "exported").embeddings(), embeddings(model))

    (moved / "encoder.config.json").unlink()  # as in a model of an earlier release
    assert f"copy its config.json to {moved / 'encoder.config.json'}" in refusal(name=moved)
    assert torch.equal(embeddings(load_model(ModelConfig(name=str(tmp_path / "exported")))), embeddings(model))


SAVED_AS = {
    "compiled": lambda state: {f"_orig_mod.{name}": tensor for name, tensor in state.items()},
    "compiled tower": lambda state: {name.replace("visual.", "visual._orig_mod."): t for name, t in state.items()},
    "open_clip's trainer": lambda state: {
        "epoch": 3,
        "state_dict": {f"module._orig_mod.{n}": t for n, t in state.items()},
    },
    "deepspeed": lambda state: {"module": state, "global_steps": 5},
    "lightning": lambda state: {"state_dict": {f"model.clip.{name}": tensor for name, tensor in state.items()}},
    "a scale of one element": lambda state: state | {"logit_scale": state["logit_scale"].view(1)},
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_weights_load_as_trainers_save_them(model, tmp_path, way):
    torch.save(SAVED_AS[way](weights(model)), tmp_path / "epoch_3.pt")
    loaded = load_model(ModelConfig(str(model / CONFIG_FILE), str(tmp_path / "epoch_3.pt")))
    torch.testing.assert_close(loaded.state_dict(), weights(model), rtol=0, atol=0)


def test_weights_with_a_bias_bring_the_sigmoid_loss(model, tmp_path):
    torch.save(weights(model) | {"logit_bias": torch.tensor(-7.0)}, tmp_path / "siglip.pt")
    loaded = starting_model(
        TrainConfig(
            model=ModelConfig(str(model / CONFIG_FILE), str(tmp_path / "siglip.pt")), loss=LossConfig("sigmoid")
        )
    )
    assert (loaded.loss, loaded.logit_bias.item()) == ("sigmoid", -7)


def test_weights_that_cannot_be_used_get_one_line_with_the_cause(model, tmp_path):
    state, whole = weights(model), (model / WEIGHTS).read_bytes()
    torch.save(state, tmp_path / "whole.pt")
    torch.save(state | {"visual.proj": torch.zeros(3, 3), "extra": torch.zeros(1)}, tmp_path / "other.pt")
    torch.save({"vision_model.x": torch.zeros(1)}, tmp_path / "transformers.bin")
    torch.save(torch.nn.Linear(1, 1), tmp_path / "pickled.pt")
    torch.jit.save(torch.jit.trace(torch.nn.Linear(1, 1), torch.zeros(1)), tmp_path / "script.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "whole.pt").read_bytes()[:-5000])
    (tmp_path / "cut.safetensors").write_bytes(whole[:-5000])
    (tmp_path / "empty.pt").touch()
    (tmp_path / "pointer.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    causes = {
        "other.pt": "1 of another shape (visual.proj is [3, 3], not [32, 16]); 1 unexpected (extra)",
        "transformers.bin": "another architecture",
        "pickled.pt": "more than tensors",
        "script.pt": "TorchScript",
        "cut.pt": "cut off",
        "cut.safetensors": "cut off",
        "empty.pt": "is empty",
        "pointer.safetensors": "git lfs pull",
        "absent.pt": "no such file",
    }
    for file, cause in causes.items():
        message = refusal(name=model / CONFIG_FILE, pretrained=tmp_path / file)
        assert cause in message and file in message and "\n" not in message and not message.endswith(":")


def test_a_weights_file_takes_its_ways_from_the_config_beside_it_or_names_the_doubt(tmp_path):
    (tmp_path / WEIGHTS).touch()
    flags = ModelConfig("ViT-B-32", str(tmp_path / WEIGHTS))
    assert "ViT-B-32-quickgelu" in load.describe_model(flags).changes[0]
    assert "preprocessing" in load.describe_model(ModelConfig("ViT-B-16-SigLIP", flags.pretrained)).changes[0]
    # No published SigLIP takes the default, so that is no more than a guess.
    with pytest.raises(UserError, match=r"(?s)hf-hub:timm/ViT-B-16-SigLIP .*ViT-B-16-SigLIP\.json") as refused:
        load.load_trained_model(ModelConfig("ViT-B-16-SigLIP", flags.pretrained))
    offered = str(refused.value).splitlines()[-1].split()[0]
    stated = load.describe_model(ModelConfig(offered, flags.pretrained))
    assert not stated.ambiguity_error and stated.architecture == open_clip.get_model_config("ViT-B-16-SigLIP")
    made = {"model_cfg": open_clip.get_model_config("ViT-B-32-quickgelu"), "preprocess_cfg": {"mean": [0.5] * 3}}
    (tmp_path / CONFIG_FILE).write_text(json.dumps(made), encoding="utf-8-sig")
    found = load.describe_model(flags)
    assert (found.architecture, found.preprocess, found.changes) == (*made.values(), [])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"name": "coca_ViT-B-32"}, "coca_ViT-B-32 has a captioner"),
        ({"name": "ViT-B32"}, "Did you mean ViT-B-32"),
        ({"name": "ViT-B-32", "pretrained": "opanai"}, "Did you mean openai?"),
        ({"name": "dsclip-small", "pretrained": "nowhere.pt"}, "nowhere.pt"),
        ({"name": "local-dir:nowhere"}, "nowhere"),
        ({"name": "dsclip-small", "image_size": 4}, "cannot embed an image of 4 x 4 px"),
        ({"name": "dsclip-small", "image_tower": "resnet-18"}, "Did you mean resnet18."),
    ],
)
def test_models_that_cannot_be_had_are_refused(flags, message):
    assert message in refusal(**flags)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"text_cfg": {"vocab_size": 1000}}, "vocab_size is only 1,000"),
        ({"vision_cfg": {"widht": 32}}, "widht"),
        ({"vision_cfg": None}, "it lacks vision_cfg"),
    ],
)
def test_a_wrong_model_config_is_named(tmp_path, changes, message):
    (tmp_path / "model.json").write_text(json.dumps(architecture(**changes)))
    assert message in refusal(name=tmp_path / "model.json")


def test_towers_that_open_clip_cannot_hold_are_told_what_to_name(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "distilbert"}')
    assert BERT in refusal(text_tower=str(tmp_path))
    assert "vit_small_patch14_dinov2.lvd142m" in refusal(image_tower="vit_small_patch14_dinov2.lvd142")


def test_a_timm_tower_keeps_its_preprocessing():
    preprocess = load.describe_model(ModelConfig(image_tower="resnet18.tv_in1k")).preprocess
    assert (preprocess["interpolation"], preprocess["mean"]) == ("bilinear", (0.485, 0.456, 0.406))


def test_a_bug_of_dsclips_own_is_not_blamed_on_the_user(monkeypatch):
    monkeypatch.setattr(load, "_with_overrides", lambda *_: {}["typo"])
    with pytest.raises(KeyError, match="typo"):
        load_model(ModelConfig("dsclip-small"), with_weights=False)


def test_the_folders_readme_prepares_images_as_training_does(model, tmp_path):
    loaded, folder, path = load_model(ModelConfig(str(model))), tmp_path / "written", tmp_path / "logo.png"
    open_clip_folder.write(folder, loaded, loaded.state_dict())
    image, sideways = probe.images()[0], Image.Exif()
    image.putalpha(Image.linear_gradient("L").resize(image.size))
    sideways[0x0112] = 6
    image.save(path, exif=sideways)
    pixels = torch.tensor(Transform.of(loaded.preprocess)(path.read_bytes()))
    names = {"folder": folder, "path": path}
    for block in (folder / "README.md").read_text().split("```python\n")[1:]:
        exec(block.partition("```")[0], names)
    torch.testing.assert_close(names["image_embedding"], loaded.towers()("image", pixels[None]), atol=1e-5, rtol=0)

    (folder / "README.md").write_text("My model")
    open_clip_folder.write(folder, loaded, loaded.state_dict())
    assert (folder / "README.md").read_text() == "My model"


def test_flags_are_checked_by_name_alone(model, tmp_path):
    assert set(shipped_names()) == {name for name in open_clip.list_models() if not name.startswith("dsclip-")}
    for name in (None, "ViT-B/32", "dsclip-small", str(model), f"local-dir:{model}", "hf-hub:a/b"):
        check_model_flags(ModelConfig(name))
    check_model_flags(ModelConfig("ViT-B-32", "openai"))
    shutil.copytree(model, tmp_path / "run/best")
    (tmp_path / "config.json").touch()
    for flags, cause in [
        (("ViT-B32",), "Did you mean ViT-B-32"),
        (("laion/CLIP-ViT-B-32",), "hf-hub:laion/CLIP-ViT-B-32"),
        ((str(tmp_path / "run"),), "run/best"),
        ((str(tmp_path),), "transformers or timm"),
        (("weights.pt",), "--model.pretrained"),
        (("absent.json",), "no such file"),
        (("ViT-B-32", "absent.pt"), "no such file"),
        (("ViT-B-32", str(model)), "is a folder"),
        (("dsclip-small", "openai"), "Tags belong to"),
    ]:
        with pytest.raises(UserError, match=cause):
            check_model_flags(ModelConfig(*flags))


def test_checking_flags_imports_no_torch():
    program = (
        "import sys, dsclip, dsclip.models.names as n; n.check_model_flags(dsclip.ModelConfig()); print(*sys.modules)"
    )
    assert not {"torch", "open_clip"} & set(shell(sys.executable, "-c", program).split())
