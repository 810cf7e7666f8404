"""A model's tokenizer as one tokenizer.json, with its cleaning, its cut and its padding, for any language."""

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

START, END = "<|startoftext|>", "<|endoftext|>"
_WORD_START = "\u2581"
_PUNCTUATION = "[" + "".join(f"\\x{ord(mark):02x}" for mark in string.punctuation) + "]"


def convert(tokenizer: Any, pads_to_context: bool) -> Any:
    """The `tokenizers.Tokenizer` that gives the same tokens, once ftfy has had the text if `repairs_text`."""
    library = import_extra("tokenizers", "onnx")
    theirs = getattr(tokenizer, "tokenizer", None)
    if isinstance(tokenizer, open_clip.SimpleTokenizer):
        converted = _of_clip(library, tokenizer)
    elif isinstance(tokenizer, HFTokenizer) and hasattr(theirs, "backend_tokenizer"):
        converted = _of_transformers(library, tokenizer)
    elif type(theirs).__name__ == "SiglipTokenizer":
        converted = _of_siglip(library, theirs)
    else:
        raise UserError(f"A {type(theirs or tokenizer).__name__} cannot be written as a tokenizer.json.")
    own = [converted.normalizer] if converted.normalizer else []
    if steps := [*_cleaning(library, tokenizer.clean_fn), *own]:
        converted.normalizer = library.normalizers.Sequence(steps)
    length, padding = tokenizer.context_length, tokenizer.pad_token_id or 0
    converted.enable_truncation(length)
    converted.enable_padding(
        pad_id=padding, pad_token=converted.id_to_token(padding), length=length if pads_to_context else None
    )
    return converted


def for_transformers(tokenizer: Any) -> Any:
    """CLIP's tokenizer under transformers' names for its special tokens, with the repairs that ftfy would make."""
    library = import_extra("tokenizers", "transformers")
    written = _of_clip(library, tokenizer).to_str()
    for ours, theirs in zip(("<start_of_text>", "<end_of_text>"), (START, END), strict=True):
        written = written.replace(json.dumps(ours), json.dumps(theirs))
    converted = library.Tokenizer.from_str(written)
    converted.normalizer = library.normalizers.Sequence([*_repairs(library), *_cleaning(library, tokenizer.clean_fn)])
    decoders = library.decoders
    converted.decoder = decoders.Sequence(
        [decoders.ByteLevel(), decoders.Replace("</w>", " "), decoders.Strip(" ", 0, 1)]
    )
    return converted


def _repairs(library: Any) -> list[Any]:
    """ftfy's repairs as far as replacements can make them: not those of mojibake, nor of the rarer HTML entities."""
    plain: dict[int, Any] = {**chardata.LIGATURES, **chardata.WIDTH_MAP, **dict.fromkeys(chardata.CONTROL_CHARS, "")}
    sources = defaultdict(list)
    for code, replacement in plain.items():
        sources[replacement].append(rf"\x{{{code:x}}}")
    steps = [_replace(library, rf"&(?:{_entity(ord('&'))};)+", "&")]  # first, since text is often escaped twice
    for code in sorted({*html.entities.codepoint2name, *map(ord, string.punctuation)} - {ord("&")}):
        steps.append(_replace(library, f"&{_entity(code)};", chr(code)))
    steps += [_replace(library, f"[{''.join(codes)}]", replacement) for replacement, codes in sources.items()]
    quotes = {chardata.SINGLE_QUOTE_RE: "'", chardata.DOUBLE_QUOTE_RE: '"'}
    steps += [_replace(library, curly.pattern, straight) for curly, straight in quotes.items()]
    return [*steps, library.normalizers.NFC()]


def _entity(code: int) -> str:
    """A pattern for what stands between & and ; in a character's HTML entities."""
    name = {**html.entities.codepoint2name, ord("'"): "apos"}.get(code)
    return f"(?:{f'{name}|' if name else ''}#0*{code}|#(?i:x0*{code:x}))"


def require_same_tokens(tokenizer: Any, written: Callable[[str], Iterable[int]]) -> None:
    """Refuse a `written` tokenizer that gives other tokens for one of the probe's captions. Padding may differ."""
    captions = [*probe.CAPTIONS, *probe.ODD_CAPTIONS]
    for caption, expected in zip(captions, tokenizer(captions).tolist(), strict=True):
        found = list(written(caption))
        require(
            found == expected[: len(found)],
            f"A tokenizer.json cannot do what this model's tokenizer does with {caption[:40]!r}.",
        )


def repairs_text(tokenizer: Any) -> bool:
    """open_clip first mends broken Unicode and HTML entities, for which a tokenizer.json has no step."""
    return tokenizer.clean_fn is not str


def _replace(library: Any, pattern: str, content: str) -> Any:
    return library.normalizers.Replace(library.Regex(pattern), content)


def _lowering(library: Any) -> list[Any]:
    final_sigma = _replace(library, r"(?<=\p{L})\x{3a3}(?!\p{L})", "\u03c2")  # as Python lowers it
    return [final_sigma, library.normalizers.Lowercase()]


def _cleaning(library: Any, clean: Any) -> list[Any]:
    spaces, underscores = [_replace(library, r"\s+", " "), library.normalizers.Strip()], _replace(library, "_", " ")
    kinds = {
        "whitespace": spaces,
        "whitespace_underscore": [underscores, *spaces],
        "lower": [*spaces, *_lowering(library)],
        "canonicalize": [underscores, _replace(library, _PUNCTUATION, ""), *_lowering(library), *spaces],
    }
    return next((steps for kind, steps in kinds.items() if get_clean_fn(kind) is clean), [])


def _of_clip(library: Any, tokenizer: Any) -> Any:
    converted = library.Tokenizer(
        library.models.BPE(tokenizer.encoder, list(tokenizer.bpe_ranks), end_of_word_suffix="</w>")
    )
    words = library.pre_tokenizers.Split(library.Regex(tokenizer.pat.pattern), "removed", invert=True)
    as_bytes = library.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    converted.pre_tokenizer = library.pre_tokenizers.Sequence([words, as_bytes])
    special = [(tokenizer.decoder[number], number) for number in tokenizer.all_special_ids]
    converted.add_special_tokens([token for token, _ in special])
    converted.post_processor = library.processors.TemplateProcessing(
        single=f"{special[0][0]} $A {special[1][0]}", special_tokens=special[:2]
    )
    return converted


def _of_transformers(library: Any, tokenizer: Any) -> Any:
    written = json.loads(tokenizer.tokenizer.backend_tokenizer.to_str())
    if tokenizer.strip_sep_token:
        end = written["post_processor"].get("special_tokens", {}).get(tokenizer.tokenizer.sep_token, {})
        end["ids"] = [tokenizer.pad_token_id or 0]
    return library.Tokenizer.from_str(json.dumps(written))


def _of_siglip(library: Any, theirs: Any) -> Any:
    """transformers has it only in Python, around a SentencePiece model."""
    proto = import_extra("sentencepiece.sentencepiece_model_pb2", "transformers").ModelProto()
    proto.ParseFromString(theirs.sp_model.serialized_model_proto())
    pieces = [(piece.piece, piece.score) for piece in proto.pieces]
    converted = library.Tokenizer(library.models.Unigram(pieces, theirs.unk_token_id, proto.trainer_spec.byte_fallback))
    steps = [*(_lowering(library) if theirs.do_lower_case else []), _replace(library, _PUNCTUATION, "")]
    if table := proto.normalizer_spec.precompiled_charsmap:
        steps.append(library.normalizers.Precompiled(table))
    steps += [_replace(library, rf"[\s{_WORD_START}]+", " "), library.normalizers.Strip()]
    converted.normalizer = library.normalizers.Sequence(steps)
    converted.pre_tokenizer = library.pre_tokenizers.Metaspace(_WORD_START)
    converted.post_processor = library.processors.TemplateProcessing(
        single=f"$A {theirs.eos_token}", special_tokens=[(theirs.eos_token, theirs.eos_token_id)]
    )
    return converted
