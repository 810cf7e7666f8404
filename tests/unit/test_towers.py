"""Each shortcut equals open_clip's own forward, and a tower that it does not fit goes without."""

import json
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.families import SWIN, hugging_face, resolved
from support.samples import RESNET, TINY, architecture, pairs
from support.towers import backward, gradients
from torch.utils.flop_counter import FlopCounterMode

from dsclip.config import ModelConfig, TrainConfig
from dsclip.data.load.batch import TensorPixels
from dsclip.dist.comm import Comm
from dsclip.models.loading.starting_model import starting_model
from dsclip.models.towers.packing import ChunkToPack
from dsclip.step.passes.chunks import PixelChunks, TokenChunks, captions_per_chunk
from dsclip.step.passes.gradcache import TowerPass, replay

pytestmark = pytest.mark.cuda


CPU = torch.device("cpu")
TIMM = {"timm_model_name": "test_vit", "timm_pool": "token", "timm_model_kwargs": {"img_size": 32}, "image_size": 32}
MODERN = {"text_arch": "modern", "pool_type": "eos", "eos_id": 49407, "pad_id": 0}
# Each model's changes, and whether its captions may be trimmed.
KINDS = {
    "clip": ({}, True),
    "quick-gelu and layer scale": ({"quick_gelu": True, "vision_cfg": {"ls_init_value": 0.5}}, True),
    "separate text module": ({"custom_text": True, "text_cfg": {"proj_bias": True}}, True),
    "siglip-style": ({"text_cfg": {"no_causal_mask": True, "pool_type": "last"}}, False),
    "siglip": (
        {"custom_text": True, "text_cfg": {"no_causal_mask": True, "pool_type": "last", "proj_bias": True}},
        False,
    ),
    "bidirectional at the end token": ({"custom_text": True, "text_cfg": {"no_causal_mask": True}}, False),
    "class token": ({"custom_text": True, "text_cfg": {"embed_cls": True}}, False),
    "normalised attention": ({"vision_cfg": {"qk_norm": True}, "text_cfg": {"qk_norm": True}}, True),
    "mean pooling": ({"vision_cfg": {"pool_type": "avg", "no_ln_pre": True}}, True),
    "norm after pooling": ({"vision_cfg": {"final_ln_after_pool": True, "image_size": 18}}, True),
    "resnet": (RESNET, True),
    "timm": ({"vision_cfg": TIMM}, True),
    "swin, with a mask": ({"vision_cfg": SWIN}, True),
    "swin 2, with a table": ({"vision_cfg": SWIN | {"timm_model_name": "swinv2_tiny_window8_256"}}, True),
    "modern text, causal": ({"custom_text": True, "text_cfg": MODERN}, True),
    "modern text, bidirectional": (
        {
            "custom_text": True,
            "text_cfg": MODERN | {"attention_mode": "bidirectional", "pool_type": "map", "reg_tokens": 2},
        },
        True,
    ),
    "hugging face": (hugging_face("bert"), True),
}


def build(tmp_path, changes, **flags):
    (tmp_path / "model.json").write_text(json.dumps(architecture(**resolved(changes))))
    model = starting_model(TrainConfig(model=ModelConfig(name=str(tmp_path / "model.json"), **flags)))
    torch.manual_seed(0)
    pixels = torch.randint(256, (12, *model.image_size, 3), dtype=torch.uint8)
    tokens = model.tokenizer([caption for _, caption in pairs(10)] + ["wow ! ! ! !", "word " * 40])
    return model, model.towers(), pixels, tokens


@pytest.mark.parametrize("kind", KINDS)
def test_shortcuts_equal_open_clips_forward(tmp_path, kind):
    changes, trims = KINDS[kind]
    model, towers, pixels, tokens = build(tmp_path, changes)
    towers.eval()
    mean, std = (torch.tensor(model.preprocess[key]) for key in ("mean", "std"))
    images = model.clip.eval().encode_image(((pixels / 255 - mean) / std).permute(0, 3, 1, 2), normalize=True)
    plain, upstream = [images, model.clip.encode_text(tokens, normalize=True)], torch.randn(2, 12, TINY["embed_dim"])
    backward(zip(plain, upstream, strict=True))
    expected, lengths = gradients(model.clip), towers.text.lengths(tokens)
    assert (int(lengths.min()) < tokens.shape[1]) == trims

    for checkpointed, keep in ((0, 0), (0.5, 2), (1, 99)):
        towers.set_checkpointing(checkpointed, checkpointed)
        chunks = {
            "image": PixelChunks(TensorPixels(pixels), 5, CPU),
            "text": TokenChunks.by_length(tokens, lengths, 40, Comm()),
        }
        if towers.text.can_pack and keep:
            chunks["text"] = replace(TokenChunks.in_order(tokens, lengths, 6, Comm()), can_pack=True)
            assert any(isinstance(chunk, ChunkToPack) for chunk in chunks["text"].inputs(range(2)))
        passes = [TowerPass(partial(towers, side), chunks[side]) for side in chunks]
        torch.testing.assert_close([tower.embed(keep) for tower in passes], plain, atol=1e-5, rtol=0)
        replay(list(zip(passes, upstream, strict=True)), backward)
        assert (gradients(model.clip) - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_runs_with_16_bit_weights_and_fp32_buffers(tmp_path, kind):
    _, towers, pixels, tokens = build(tmp_path, KINDS[kind][0])
    expected = [towers.eval()("image", pixels), towers("text", tokens)]
    for parameter in towers.parameters():  # as DeepSpeed casts a model
        parameter.data = parameter.data.bfloat16()
    towers.run_batch_norms_in_fp32()
    torch.testing.assert_close([towers("image", pixels), towers("text", tokens)], expected, atol=3e-2, rtol=0)


def test_rotary_frequencies_stay_in_fp32_beside_16_bit_weights(tmp_path):
    rotary = TIMM | {"timm_model_name": "eva02_tiny_patch14_224", "timm_model_kwargs": {"img_size": 28, "depth": 1}}
    model, towers, pixels, _ = build(tmp_path, {"vision_cfg": rotary | {"image_size": 28}})
    for parameter in towers.parameters():
        parameter.data = parameter.data.bfloat16()
    assert towers("image", pixels).isfinite().all()
    assert model.buffers()["visual.trunk.rope.pos_embed"].dtype == torch.float32


@pytest.mark.parametrize(
    "kind", ["clip", "siglip-style", "class token", "normalised attention", "timm", "hugging face"]
)
def test_checkpointing_can_be_switched_off_again(tmp_path, kind):
    _, towers, pixels, tokens = build(tmp_path, KINDS[kind][0], lock_text=True, unlocked_text_layers=3)

    def tensors_kept(side, inputs):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.shape), lambda _: None):
            towers(side, inputs)
        return len(kept)

    counts = []
    for fraction in (0, 1, 1, 0):
        towers.set_checkpointing(fraction, fraction)
        counts.append((tensors_kept("image", pixels), tensors_kept("text", tokens)))
    never, on, on_again, off_again = counts
    assert off_again == never and on_again == on
    assert on[0] < never[0] and on[1] < never[1]


def test_evaluation_mode_is_undone_when_an_error_passes_through(tmp_path):
    _, towers, _, _ = build(tmp_path, {}, lock_text=True)
    with pytest.raises(ZeroDivisionError), towers.evaluating():
        assert not towers.image.training
        raise ZeroDivisionError
    assert (towers.image.training, towers.text.training) == (True, False)


@pytest.mark.parametrize(
    ("side", "changes"),
    [
        ("image", {}),
        ("image", {"vision_cfg": TIMM | {"timm_drop_path": 0.1}}),
        ("text", KINDS["hugging face"][0]),  # its dropout is 0.1
    ],
    ids=["patch dropout", "timm", "text dropout"],
)
@pytest.mark.parametrize("checkpointed", [0, 1])
def test_a_replay_sees_the_masks_of_the_first_pass(tmp_path, side, changes, checkpointed):
    from support.harness import ON_CUDA

    device = torch.device("cuda", 0) if ON_CUDA else CPU
    model, towers, pixels, tokens = build(tmp_path, changes, patch_dropout=0.5)
    towers.to(device).set_checkpointing(checkpointed, checkpointed)
    chunks = PixelChunks(TensorPixels(pixels), 3, device)
    if side == "text":
        chunks = TokenChunks.by_length(tokens, towers.text.lengths(tokens), 40, Comm(device=device))
    tower = TowerPass(partial(towers, side), chunks, seed=7)
    uncached, upstream = torch.zeros(12, 16, device=device), torch.randn(12, 16, device=device)
    for rows, (_, embeddings) in zip(chunks.rows_by_chunk, tower.run(), strict=True):
        uncached[rows] = embeddings
    uncached.backward(upstream)
    expected = gradients(model.clip)
    torch.testing.assert_close(tower.embed(kept_graph_count=1), uncached.detach())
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


def test_packed_captions_cost_only_their_own_tokens_and_compile_once(tmp_path):
    _, towers, _, tokens = build(tmp_path, {})

    def packed(rows):
        lengths = towers.text.lengths(tokens[rows])
        return ChunkToPack(tokens[rows, : lengths.max()].contiguous(), int(lengths.sum()))

    def operations(chunks):
        with FlopCounterMode(display=False) as counter:
            embeddings = torch.cat([towers("text", chunk) for chunk in chunks])
        return embeddings, counter.get_total_flops()

    expected, each_alone = operations(packed([row]).tokens for row in range(12))
    found, together = operations([packed(range(12))])
    torch.testing.assert_close(found, expected)
    assert together == each_alone < 0.7 * operations([tokens])[1]

    programs = []
    towers.compile_blocks(backend=lambda graph, _: programs.append(graph) or graph.forward)
    for rows in (range(12), range(5)):
        torch.testing.assert_close(towers("text", packed(rows)), expected[rows])
    compiled = len(programs)
    for rows in (range(3), range(2, 9), range(4, 10), range(1, 12)):
        torch.testing.assert_close(towers("text", packed(rows)), expected[rows])
    assert len(programs) == compiled > 0


@pytest.mark.parametrize(
    ("kind", "side", "blocks"),
    [
        ("timm", "image", 6),
        ("resnet", "image", 4),
        ("hugging face", "text", 2),
        ("class token", "text", 2),
    ],
)
def test_stock_towers_are_compiled_too(tmp_path, capsys, kind, side, blocks):
    _, towers, pixels, tokens = build(tmp_path, KINDS[kind][0])
    inputs, calls = pixels if side == "image" else tokens, []
    torch._dynamo.reset()
    with towers.evaluating(), torch.no_grad():
        expected = towers(side, inputs)
        towers.compile_blocks(backend=lambda graph, _: lambda *arguments: calls.append(graph) or graph(*arguments))
        torch.testing.assert_close(towers(side, inputs), expected)
    assert len(calls) >= blocks == len(getattr(towers, side).blocks())
    assert "uncompiled" not in capsys.readouterr().err


def test_the_blocks_of_a_tower_with_stages_are_found(tmp_path):
    blocks = build(tmp_path, {"vision_cfg": SWIN})[1].image.blocks()
    assert [type(block).__name__ for block in blocks] == ["SwinTransformerBlock"] * 4


@pytest.mark.parametrize("kind", ["clip", "separate text module", "resnet", "timm", "hugging face"])
def test_a_models_layers_hold_each_parameter_once(tmp_path, kind):
    model = build(tmp_path, KINDS[kind][0])[0]
    for side in ("image", "text"):
        layers = list(model.names_by_layer(side).values())
        assert sorted(name for layer in layers for name in layer) == sorted(model.parameters(side))
        assert len(layers) > 3 and any("proj" in name for name in layers[-1])


def test_a_tower_that_cannot_be_compiled_is_named(tmp_path, capsys):
    regnet = {"timm_model_name": "regnetx_002", "timm_pool": "", "image_size": 32}
    build(tmp_path, {"vision_cfg": regnet})[1].compile_blocks()
    assert "no repeated blocks in the image tower" in capsys.readouterr().err


@given(st.lists(st.integers(2, 77), min_size=1, max_size=200), st.integers(1, 2000))
def test_text_chunks_hold_every_caption_whole_within_the_budget(lengths, budget):
    lengths = torch.tensor(lengths)
    chunks = TokenChunks.by_length(torch.zeros(len(lengths), 77), lengths, budget, Comm())
    assert sorted(torch.cat(chunks.rows_by_chunk).tolist()) == list(range(len(lengths)))
    for rows, tokens in zip(chunks.rows_by_chunk, chunks.inputs(range(len(chunks.rows_by_chunk))), strict=True):
        assert tokens.shape[1] == lengths[rows].max() and (tokens.numel() <= budget or len(rows) == 1)


@pytest.mark.parametrize("width", [512, 1280, 2048])
def test_a_chunk_of_short_captions_stays_within_what_flash_attention_can_index(width):
    rows = captions_per_chunk(budget=10**7, length=3, context_length=77, device=torch.device("cuda"))
    assert rows > 1000 and rows * 128 * width < 2**31


def test_compiled_and_checkpointed_blocks_go_backward_after_another_chunk_has_been_compiled(tmp_path):
    """Two kept graphs: the second chunk brings a more general program before the first is recomputed."""
    _, towers, _, tokens = build(tmp_path, {})
    chunks = [tokens[:16, :16].contiguous(), tokens[:5, :7].contiguous()]
    towers.set_checkpointing(1, 1)

    def gradient():
        outputs = [towers("text", chunk) for chunk in chunks]
        return torch.autograd.grad(sum(each[:, 0].sum() for each in outputs), towers.text.positional_embedding)

    expected = gradient()
    torch.compiler.reset()
    towers.compile_blocks(backend="aot_eager")
    torch.testing.assert_close(gradient(), expected)
