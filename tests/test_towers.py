"""Each shortcut equals open_clip's own forward, and a tower that it does not fit goes without."""

import json
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import BERT, RESNET, TINY, architecture, needs_hub, pairs

from dsclip.config import ModelConfig
from dsclip.errors import UserError
from dsclip.models.load import load_model
from dsclip.step.chunks import PixelChunks, TokenChunks
from dsclip.step.gradcache import TowerPass, replay
from dsclip.utils.comm import Comm

pytestmark = pytest.mark.cuda

CPU = torch.device("cpu")
TIMM = {"timm_model_name": "test_vit", "timm_pool": "token", "timm_model_kwargs": {"img_size": 32}, "image_size": 32}
# Each model's changes, and whether its captions may be trimmed.
KINDS = {
    "clip": ({}, True),
    "quick-gelu and layer scale": ({"quick_gelu": True, "vision_cfg": {"ls_init_value": 0.5}}, True),
    "separate text module": ({"custom_text": True, "text_cfg": {"proj_bias": True}}, True),
    "siglip-style": ({"text_cfg": {"no_causal_mask": True, "pool_type": "last"}}, False),
    "bidirectional at the end token": ({"custom_text": True, "text_cfg": {"no_causal_mask": True}}, False),
    "class token": ({"custom_text": True, "text_cfg": {"embed_cls": True}}, False),
    "normalised attention": ({"vision_cfg": {"qk_norm": True}, "text_cfg": {"qk_norm": True}}, True),
    "mean pooling": ({"vision_cfg": {"pool_type": "avg", "no_ln_pre": True}}, True),
    "norm after pooling": ({"vision_cfg": {"final_ln_after_pool": True, "image_size": 18}}, True),
    "resnet": (RESNET, True),
    "timm": ({"vision_cfg": TIMM}, True),
    "hugging face": (
        {"text_cfg": {"hf_model_name": BERT, "hf_tokenizer_name": BERT, "hf_pooler_type": "mean_pooler"}},
        True,
    ),
}


def build(tmp_path, changes, **flags):
    (tmp_path / "model.json").write_text(json.dumps(architecture(**changes)))
    model = load_model(ModelConfig(name=str(tmp_path / "model.json"), **flags))
    torch.manual_seed(0)
    pixels = torch.randint(256, (12, *model.image_size, 3), dtype=torch.uint8)
    tokens = model.tokenizer([caption for _, caption in pairs(10)] + ["wow ! ! ! !", "word " * 40])
    return model, model.towers(), pixels, tokens


def backward(chunks):
    for embeddings, gradient in chunks:
        embeddings.backward(gradient)


def gradients(clip):
    flat = torch.cat([p.grad.flatten() for p in clip.parameters() if p.grad is not None])
    clip.zero_grad()
    return flat


@pytest.mark.parametrize("kind", KINDS)
def test_shortcuts_equal_open_clips_forward(tmp_path, kind):
    changes, trims = KINDS[kind]
    if kind == "hugging face":
        needs_hub(BERT)
    model, towers, pixels, tokens = build(tmp_path, changes)
    towers.eval()
    mean, std = (torch.tensor(model.preprocess[key]) for key in ("mean", "std"))
    images = model.clip.eval().encode_image(((pixels / 255 - mean) / std).permute(0, 3, 1, 2), normalize=True)
    plain, upstream = [images, model.clip.encode_text(tokens, normalize=True)], torch.randn(2, 12, TINY["embed_dim"])
    backward(zip(plain, upstream, strict=True))
    expected, lengths = gradients(model.clip), towers.text.lengths(tokens)
    assert (int(lengths.min()) < tokens.shape[1]) == trims

    for checkpointed, keep in ((0, 0), (0.5, 2), (1, 99)):
        towers.checkpoint(checkpointed, checkpointed)
        chunks = {"image": PixelChunks(pixels, 5, CPU), "text": TokenChunks.by_length(tokens, lengths, 40, Comm())}
        passes = [TowerPass(partial(towers, side), chunks[side]) for side in chunks]
        torch.testing.assert_close([tower.embed(keep) for tower in passes], plain, atol=1e-5, rtol=0)
        replay(list(zip(passes, upstream, strict=True)), backward)
        assert (gradients(model.clip) - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "hugging face"])
def test_each_kind_runs_with_16_bit_weights_and_fp32_buffers(tmp_path, kind):
    _, towers, pixels, tokens = build(tmp_path, KINDS[kind][0])
    expected = [towers.eval()("image", pixels), towers("text", tokens)]
    for parameter in towers.parameters():  # as DeepSpeed casts a model
        parameter.data = parameter.data.bfloat16()
    towers.lend_norms_fp32_weights()
    torch.testing.assert_close([towers("image", pixels), towers("text", tokens)], expected, atol=3e-2, rtol=0)


@pytest.mark.parametrize("vision", [{}, TIMM | {"timm_drop_path": 0.1}])
@pytest.mark.parametrize("checkpointed", [0, 1])
def test_a_replay_sees_the_masks_of_the_first_pass(tmp_path, vision, checkpointed):
    from harness import ON_CUDA

    device = torch.device("cuda", 0) if ON_CUDA else CPU
    model, towers, pixels, _ = build(tmp_path, {"vision_cfg": vision}, patch_dropout=0.5)
    towers.to(device).checkpoint(checkpointed, checkpointed)
    tower = TowerPass(partial(towers, "image"), PixelChunks(pixels, 3, device), seed=7)
    uncached, upstream = torch.cat([embeddings for _, embeddings in tower.run()]), torch.randn(12, 16, device=device)
    uncached.backward(upstream)
    expected = gradients(model.clip)
    torch.testing.assert_close(tower.embed(keep=1), uncached.detach())
    replay([(tower, upstream)], backward)
    torch.testing.assert_close(gradients(model.clip), expected, atol=1e-4, rtol=1e-3)
    tower.seed = 8
    assert not torch.allclose(tower.embed(), uncached, atol=1e-3)


def test_patch_dropout_equals_open_clips_under_one_seed(tmp_path):
    model, towers, pixels, _ = build(tmp_path, {}, patch_dropout=0.5)
    torch.manual_seed(1)
    ours = towers("image", pixels)
    torch.manual_seed(1)
    torch.testing.assert_close(ours, model.clip.encode_image(towers.image.normalise(pixels).permute(0, 3, 1, 2), True))


def test_compiled_blocks_serve_any_caption_length(tmp_path):
    _, towers, _, tokens = build(tmp_path, {})
    expected, programs = towers("text", tokens), []
    towers.compile_blocks(backend=lambda graph, _: programs.append(graph) or graph.forward)
    torch.testing.assert_close(towers("text", tokens), expected)
    towers("text", tokens[:5, :7].contiguous())  # the first length was the width, and was taken to stay so
    compiled = len(programs)
    for rows, length in ((3, 5), (7, 9), (4, 13), (9, 6), (6, 6), (11, 15)):
        towers("text", tokens[:rows, :length].contiguous())
    assert len(programs) == compiled > 0


@given(st.lists(st.integers(2, 77), min_size=1, max_size=200), st.integers(1, 2000))
def test_text_chunks_hold_every_caption_whole_within_the_budget(lengths, budget):
    lengths = torch.tensor(lengths)
    chunks = TokenChunks.by_length(torch.zeros(len(lengths), 77), lengths, budget, Comm())
    assert sorted(torch.cat(chunks.rows).tolist()) == list(range(len(lengths)))
    for rows, tokens in zip(chunks.rows, chunks.inputs(range(len(chunks.rows))), strict=True):
        assert tokens.shape[1] == lengths[rows].max() and (tokens.numel() <= budget or len(rows) == 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"name": "coca_ViT-B-32"}, "coca_ViT-B-32 has a captioner"),
        ({"name": "ViT-B32"}, "Did you mean ViT-B-32"),
        ({"name": "dsclip-small", "pretrained": "nowhere.pt"}, "nowhere.pt"),
        ({"name": "local-dir:nowhere"}, "nowhere"),
        ({"name": "RN50", "patch_dropout": 0.5}, "no patches"),
    ],
)
def test_models_that_cannot_be_had_are_refused(flags, message):
    with pytest.raises(UserError, match=message):
        load_model(ModelConfig(**flags), weights="pretrained" in flags)
