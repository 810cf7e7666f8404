"""Converts a model's tokenizer to one tokenizer.json, which any programming language can load.

The file includes the cleaning of the text, the truncation and the padding. The `tokenizers` library is optional, so the
functions take the imported module as an argument.
"""

import html.entities
import json
import string
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import open_clip
from ftfy import chardata
from open_clip.tokenizer import HFTokenizer, get_clean_fn

from dsclip.errors import UserError, import_extra, require
from dsclip.models.formats import probe

START_TOKEN, END_TOKEN = "<|startoftext|>", "<|endoftext|>"
_WORD_START = "\u2581"
"""SentencePiece's mark for the space before a word."""
_PUNCTUATION_PATTERN = "[" + "".join(f"\\x{ord(mark):02x}" for mark in string.punctuation) + "]"


def convert(tokenizer: Any, pads_to_context: bool) -> Any:
    """Returns a `tokenizers.Tokenizer` that gives the same tokens as open_clip's `tokenizer`.

    If `repairs_text` is true of the tokenizer, the caller must pass the text through ftfy first. With
    `pads_to_context`, captions are padded to the context length, and otherwise to a batch's longest.
    """
    tokenizers = import_extra("tokenizers", "onnx")
    hf_tokenizer = getattr(tokenizer, "tokenizer", None)
    if isinstance(tokenizer, open_clip.SimpleTokenizer):
        converted = _from_clip(tokenizers, tokenizer)
    elif isinstance(tokenizer, HFTokenizer) and hasattr(hf_tokenizer, "backend_tokenizer"):
        converted = _from_transformers(tokenizers, tokenizer)
    elif type(hf_tokenizer).__name__ == "SiglipTokenizer":
        converted = _from_siglip(tokenizers, hf_tokenizer)
    else:
        raise UserError(f"A {type(hf_tokenizer or tokenizer).__name__} cannot be written as a tokenizer.json.")
    existing_steps = [converted.normalizer] if converted.normalizer else []
    if steps := [*_cleaning_steps(tokenizers, tokenizer.clean_fn), *existing_steps]:
        converted.normalizer = tokenizers.normalizers.Sequence(steps)
    length, pad_id = tokenizer.context_length, tokenizer.pad_token_id or 0
    converted.enable_truncation(length)
    padded_length = length if pads_to_context else None
    converted.enable_padding(pad_id=pad_id, pad_token=converted.id_to_token(pad_id), length=padded_length)
    return converted


def for_transformers(tokenizer: Any) -> Any:
    """Returns CLIP's tokenizer as a `tokenizers.Tokenizer` for transformers.

    It has transformers' names for the special tokens, and makes most of ftfy's repairs itself.
    """
    tokenizers = import_extra("tokenizers", "transformers")
    as_json = _from_clip(tokenizers, tokenizer).to_str()
    for open_clip_token, transformers_token in (("<start_of_text>", START_TOKEN), ("<end_of_text>", END_TOKEN)):
        as_json = as_json.replace(json.dumps(open_clip_token), json.dumps(transformers_token))
    converted = tokenizers.Tokenizer.from_str(as_json)
    steps = [*_ftfy_steps(tokenizers), *_cleaning_steps(tokenizers, tokenizer.clean_fn)]
    converted.normalizer = tokenizers.normalizers.Sequence(steps)
    decoders = tokenizers.decoders
    word_ends_to_spaces, strip_last_space = decoders.Replace("</w>", " "), decoders.Strip(" ", 0, 1)
    converted.decoder = decoders.Sequence([decoders.ByteLevel(), word_ends_to_spaces, strip_last_space])
    return converted


def _ftfy_steps(tokenizers: Any) -> list[Any]:
    """Returns normalizer steps that imitate ftfy, as far as replacements can.

    They do not repair mojibake, nor the rarer HTML entities.
    """
    replacements: dict[int, Any] = {
        **chardata.LIGATURES,
        **chardata.WIDTH_MAP,
        **dict.fromkeys(chardata.CONTROL_CHARS, ""),
    }
    codes_by_replacement = defaultdict(list)
    for code, replacement in replacements.items():
        codes_by_replacement[replacement].append(rf"\x{{{code:x}}}")
    # &amp; comes first, since text is often escaped twice.
    steps = [_replace_step(tokenizers, rf"&(?:{_entity_pattern(ord('&'))};)+", "&")]
    other_entity_codes = {*html.entities.codepoint2name, *map(ord, string.punctuation)} - {ord("&")}
    for code in sorted(other_entity_codes):
        steps.append(_replace_step(tokenizers, f"&{_entity_pattern(code)};", chr(code)))
    steps += [
        _replace_step(tokenizers, f"[{''.join(codes)}]", replacement)
        for replacement, codes in codes_by_replacement.items()
    ]
    quotes = {chardata.SINGLE_QUOTE_RE: "'", chardata.DOUBLE_QUOTE_RE: '"'}
    steps += [_replace_step(tokenizers, curly.pattern, straight) for curly, straight in quotes.items()]
    return [*steps, tokenizers.normalizers.NFC()]


def _entity_pattern(code: int) -> str:
    """Returns a pattern for what stands between & and ; in the HTML entities of this code point."""
    numeric = f"#0*{code}|#(?i:x0*{code:x})"
    name = {**html.entities.codepoint2name, ord("'"): "apos"}.get(code)
    return f"(?:{name}|{numeric})" if name else f"(?:{numeric})"


def require_same_tokens(tokenizer: Any, exported_tokenizer: Callable[[str], Iterable[int]]) -> None:
    """Raises UserError if the exported tokenizer gives other tokens for a test caption. Its padding may be shorter."""
    captions = [*probe.CAPTIONS, *probe.ODD_CAPTIONS]
    for caption, expected in zip(captions, tokenizer(captions).tolist(), strict=True):
        actual = list(exported_tokenizer(caption))
        require(
            actual == expected[: len(actual)],
            f"A tokenizer.json cannot do what this model's tokenizer does with {caption[:40]!r}.",
        )


def repairs_text(tokenizer: Any) -> bool:
    """Whether open_clip first repairs broken Unicode and HTML entities, which a tokenizer.json cannot do."""
    return tokenizer.clean_fn is not str  # `str` is the cleaning function that leaves a caption as it is


def _replace_step(tokenizers: Any, pattern: str, content: str) -> Any:
    return tokenizers.normalizers.Replace(tokenizers.Regex(pattern), content)


def _lowercase_steps(tokenizers: Any) -> list[Any]:
    """Returns normalizer steps that equal Python's `str.lower`."""
    # Python lowers a Greek sigma differently at the end of a word.
    final_sigma = _replace_step(tokenizers, r"(?<=\p{L})\x{3a3}(?!\p{L})", "\u03c2")
    return [final_sigma, tokenizers.normalizers.Lowercase()]


def _cleaning_steps(tokenizers: Any, clean_fn: Any) -> list[Any]:
    """Returns the normalizer steps that equal one of open_clip's cleaning functions, or [] for another function."""
    collapse_spaces = [_replace_step(tokenizers, r"\s+", " "), tokenizers.normalizers.Strip()]
    underscores_to_spaces = _replace_step(tokenizers, "_", " ")
    steps_by_kind = {
        "whitespace": collapse_spaces,
        "whitespace_underscore": [underscores_to_spaces, *collapse_spaces],
        "lower": [*collapse_spaces, *_lowercase_steps(tokenizers)],
        "canonicalize": [
            underscores_to_spaces,
            _replace_step(tokenizers, _PUNCTUATION_PATTERN, ""),
            *_lowercase_steps(tokenizers),
            *collapse_spaces,
        ],
    }
    return next((steps for kind, steps in steps_by_kind.items() if get_clean_fn(kind) is clean_fn), [])


def _from_clip(tokenizers: Any, tokenizer: Any) -> Any:
    """Converts open_clip's `SimpleTokenizer`, which is CLIP's byte-pair encoding."""
    bpe = tokenizers.models.BPE(tokenizer.encoder, list(tokenizer.bpe_ranks), end_of_word_suffix="</w>")
    converted = tokenizers.Tokenizer(bpe)
    # Inverted, the pattern's matches are the words, and what lies between them is removed.
    split_words = tokenizers.pre_tokenizers.Split(tokenizers.Regex(tokenizer.pat.pattern), "removed", invert=True)
    as_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    converted.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([split_words, as_bytes])
    special_tokens = [(tokenizer.decoder[token_id], token_id) for token_id in tokenizer.all_special_ids]
    converted.add_special_tokens([token for token, _ in special_tokens])
    (start_token, _), (end_token, _) = special_tokens[:2]
    converted.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{start_token} $A {end_token}", special_tokens=special_tokens[:2]
    )
    return converted


def _from_transformers(tokenizers: Any, tokenizer: Any) -> Any:
    """Converts open_clip's `HFTokenizer`, where that wraps a tokenizer that has a tokenizer.json already."""
    config = json.loads(tokenizer.tokenizer.backend_tokenizer.to_str())
    if tokenizer.strip_sep_token:  # open_clip then replaces the separator by padding
        separator = config["post_processor"].get("special_tokens", {}).get(tokenizer.tokenizer.sep_token, {})
        separator["ids"] = [tokenizer.pad_token_id or 0]
    return tokenizers.Tokenizer.from_str(json.dumps(config))


def _from_siglip(tokenizers: Any, hf_tokenizer: Any) -> Any:
    """Converts transformers' `SiglipTokenizer`, which exists only in Python, around a SentencePiece model."""
    proto = import_extra("sentencepiece.sentencepiece_model_pb2", "transformers").ModelProto()
    proto.ParseFromString(hf_tokenizer.sp_model.serialized_model_proto())
    pieces = [(piece.piece, piece.score) for piece in proto.pieces]
    unigram = tokenizers.models.Unigram(pieces, hf_tokenizer.unk_token_id, proto.trainer_spec.byte_fallback)
    converted = tokenizers.Tokenizer(unigram)
    steps = [
        *(_lowercase_steps(tokenizers) if hf_tokenizer.do_lower_case else []),
        _replace_step(tokenizers, _PUNCTUATION_PATTERN, ""),
    ]
    if character_map := proto.normalizer_spec.precompiled_charsmap:
        steps.append(tokenizers.normalizers.Precompiled(character_map))
    steps += [_replace_step(tokenizers, rf"[\s{_WORD_START}]+", " "), tokenizers.normalizers.Strip()]
    converted.normalizer = tokenizers.normalizers.Sequence(steps)
    converted.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(_WORD_START)
    converted.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"$A {hf_tokenizer.eos_token}", special_tokens=[(hf_tokenizer.eos_token, hf_tokenizer.eos_token_id)]
    )
    return converted
