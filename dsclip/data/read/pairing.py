"""Pairs images with their caption files by name. Folders and tar archives follow the same rules."""

import json
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from dsclip.data.captions import as_captions, as_negatives
from dsclip.data.part import Leftovers
from dsclip.data.read.cells import plain_cells
from dsclip.data.read.reading import Reading
from dsclip.data.sample import IMAGE_EXTENSIONS, BadSample, Sample, decode_text

ROLES = ("image", "txt", "json", "cls")
"""What a sample's files are to it. The role txt is any plain caption file."""
TEXT_EXTENSIONS = ("txt", "caption")
CAPTION_FIELDS = ("caption", "captions", "text", "txt")
Read = Callable[[str], bytes]
"""Gives the bytes of a sample's file in some role."""
LIST_FIELD = "captions"
NO_CAPTION, NO_LABEL = "the image has no caption", "the image has no label"
OTHER_FORMATS = {
    **dict.fromkeys(("zip", "rar", "7z"), "is an archive that dsclip does not read; unpack it, and name the folder"),
    **dict.fromkeys(("xlsx", "xls", "ods"), "is a spreadsheet; save it as CSV"),
    "arrow": "belongs to the datasets library; give load_from_disk(FOLDER) to dsclip.fit, or write it with to_parquet",
}
# Recycle bins, snapshots and thumbnails: of Windows, of macOS, and of Synology's, QNAP's and NetApp's file servers.
_SYSTEM_FOLDERS = {
    *("$RECYCLE.BIN", "$Recycle.Bin", "RECYCLER", "System Volume Information", "__MACOSX", "Network Trash Folder"),
    *("#recycle", "#snapshot", "@eaDir", "@Recycle", "@Recently-Snapshot", "~snapshot", "lost+found"),
}
UNDECODABLE = ("heic", "heif", "jxl", "jp2", "dng", "cr2", "cr3", "nef", "arw", "dcm", "exr", "psd")
CANNOT_BE_DECODED = "images cannot be decoded"
"""Ends the reason for leaving out a file that would otherwise be a sample."""
_COMPANION = re.compile(
    r"(readme|licen[cs]e|copying|citation)([._-].*)?|.*\.(md|md5|sha256)|(md5|sha\d+)sums?(\.txt)?|.*_stats\.json|thumbs\.db|desktop\.ini"
    r"|(sizes|_info|dataset_infos?|dataset_dict|state)\.json|__len__|(bad_samples|scores|near_duplicates)\.jsonl|histogram\.svg"
    r"|(nshards|dataset_type|classnames|zeroshot_classification_templates)\.txt",
    re.IGNORECASE,
)


def is_hidden(name: str) -> bool:
    """Whether a file or folder is a system's own, such as the ._NAME that macOS adds beside each file."""
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def lies_hidden(path: str) -> bool:
    """Whether any step of a relative path is a system's own, as a recycle bin is."""
    return any(is_hidden(step) for step in path.split("/") if step not in (".", ".."))


def is_companion(path: str) -> bool:
    """Whether a file is of a kind that comes with data sets and holds no samples."""
    return extension(path) not in IMAGE_EXTENSIONS and bool(_COMPANION.fullmatch(posixpath.basename(path)))


def extension(path: str) -> str:
    """The last extension, in lower case and without its dot."""
    return posixpath.splitext(path)[1][1:].lower()


@dataclass
class Pairing:
    """Files, by their positions in a list of paths. Each is in a sample, belongs with one, or is a stray."""

    samples: list[dict[str, int]] = field(default_factory=list)
    """The file in each of a sample's roles."""
    strays: dict[int, str] = field(default_factory=dict)
    """Why each is in no sample."""
    companions: int = 0

    def leftovers(self, paths: Sequence[str], where: Callable[[str], str]) -> Leftovers:
        """The strays, by their reasons. `where` makes a path into an example for the user."""
        leftovers = Leftovers(self.companions)
        for position, reason in self.strays.items():
            leftovers.leave_out(1, "file", reason, where(paths[position]))
        return leftovers


def _grouped(paths: Sequence[str]) -> dict[tuple[str, int], dict[str, int]]:
    """The files of each name, by extension. A name that comes again, as in joined archives, is another group."""
    groups: dict[tuple[str, int], dict[str, int]] = defaultdict(dict)
    repeats: Counter[tuple[str, str]] = Counter()
    for position, path in enumerate(paths):
        stem, dotted = posixpath.splitext(path)
        ending = dotted[1:].lower()
        groups[stem, repeats[stem, ending]][ending] = position
        repeats[stem, ending] += 1
    return groups


def _caption_files(group: dict[str, int], reading: Reading) -> dict[str, int]:
    if reading.labelled:
        role = "json" if reading.label_field else "cls"
        return {role: group[role]} if role in group and not reading.folder_level else {}
    texts = [ending for ending in TEXT_EXTENSIONS if ending in group]
    if reading.config.caption in texts:
        texts = [str(reading.config.caption)]
    roles = {"txt": group[texts[0]]} if texts else {}
    if "json" in group:
        roles["json"] = group["json"]
    return roles


def pair(paths: Sequence[str], reading: Reading) -> Pairing:
    """Give each image a.jpg the caption a.txt, a.caption or a.json; failing that A.TXT; failing that a.jpg.txt."""
    groups, pairing = _grouped(paths), Pairing()
    imageless = {
        (stem.lower(), turn): group
        for (stem, turn), group in groups.items()
        if group.keys().isdisjoint(IMAGE_EXTENSIONS)
    }
    reasons: dict[int, str] = {}
    in_samples: set[int] = set()
    for (stem, turn), group in groups.items():
        offers = [group, imageless.get((stem.lower(), turn), {})]
        for rank, ending in enumerate(ending for ending in IMAGE_EXTENSIONS if ending in group):
            own = imageless.get((f"{stem}.{ending}".lower(), turn), {})
            unused = (_caption_files(offer, reading) for offer in (*offers, own))
            roles = next((roles for roles in unused if roles and in_samples.isdisjoint(roles.values())), None)
            if roles or reading.captions_optional:
                pairing.samples.append({"image": group[ending]} | (roles or {}))
                in_samples.update(pairing.samples[-1].values())
            elif rank and not in_samples.isdisjoint(group.values()):
                reasons[group[ending]] = "another image has the same name, and takes the caption"
    for group in groups.values():
        has_sample = not in_samples.isdisjoint(group.values())
        for ending, position in group.items():
            if position in in_samples:
                continue
            reason = reasons.get(position) or _why_stray(ending, group, has_sample, reading)
            if reason and not is_companion(paths[position]):
                pairing.strays[position] = reason
            else:
                pairing.companions += 1
    return pairing


def _why_stray(ending: str, group: dict[str, int], has_sample: bool, reading: Reading) -> str | None:
    """The reason for a file that has no role in a sample, or None for one that goes with a sample, as a mask may."""
    if ending in IMAGE_EXTENSIONS:
        return NO_LABEL if reading.labelled else NO_CAPTION
    if has_sample:
        second_caption = ending in TEXT_EXTENSIONS and not reading.labelled
        return f"the image has another caption file; --data.caption {ending} reads this one" if second_caption else None
    caption_endings = (*TEXT_EXTENSIONS, "json", "cls")
    if ending in caption_endings:
        return "it is no table, and no image that dsclip can decode has its name"
    if _caption_files(group, reading):
        return f"it has a caption, but .{ending} {CANNOT_BE_DECODED}"
    needs_no_caption = reading.captions_optional or reading.labelled
    if ending in UNDECODABLE and needs_no_caption and group.keys().isdisjoint(IMAGE_EXTENSIONS):
        return f".{ending} {CANNOT_BE_DECODED}"
    if ending in OTHER_FORMATS:
        return f"it {OTHER_FORMATS[ending]}"
    return f".{ending} is not a kind of file that dsclip reads" if ending else "it has no extension"


def read_sample(image: bytes, roles: Collection[str], read: Read, lines: str, reading: Reading) -> Sample:
    """An image with what its files in these roles say about it."""
    captions, negatives = _read_captions(roles, read, lines, reading), _read_negatives(roles, read, reading)
    others = _other_fields(read, reading) if reading.keeps_columns and "json" in roles else {}
    return Sample(image, captions, negatives=negatives, columns=[others] if others else ())


def _other_fields(read: Read, reading: Reading) -> dict[str, object]:
    captions = [reading.config.caption.lower()] if reading.config.caption else CAPTION_FIELDS
    with suppress(BadSample):
        fields = json_fields(decode_text(read("json"), reading.config.encoding))
        return plain_cells({name: value for name, value in fields.items() if name not in captions})
    return {}


def _read_captions(roles: Collection[str], read: Read, lines: str, reading: Reading) -> list[str]:
    if reading.captions_optional:
        try:
            return _read_captions(roles, read, lines, replace(reading, captions_optional=False))
        except BadSample:
            return []

    def text(role: str) -> str:
        return decode_text(read(role), reading.config.encoding)

    if reading.labelled and not reading.label_field:
        return as_captions(text("cls"), literal=True)
    named = reading.label_field or reading.config.caption
    if "json" in roles and (named not in (None, "", *TEXT_EXTENSIONS) or "txt" not in roles or reading.labelled):
        return _json_captions(json_fields(text("json")), named)
    if "json" in roles and reading.prefers_list:
        with suppress(BadSample):
            return _json_captions(json_fields(text("json")), LIST_FIELD)
    content = text("txt")
    return as_captions(re.split(r"[\r\n]+", content) if lines == "separate" else content)


def json_fields(text: str) -> dict[str, object]:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        raise BadSample("its .json is not valid JSON") from None
    return {name.lower(): value for name, value in fields.items()} if isinstance(fields, dict) else {}


def _read_negatives(roles: Collection[str], read: Read, reading: Reading) -> list[str]:
    """The wrong captions in a sample's JSON, if the flags ask for any."""
    if not reading.negatives or "json" not in roles:
        return []
    try:
        fields = json_fields(decode_text(read("json"), reading.config.encoding))
    except BadSample:
        return []
    name = reading.negatives.lower()
    outer, *inner = [name] if name in fields else name.split(".")
    return as_negatives(fields.get(outer), inner)


def _json_captions(fields: dict[str, object], named: str | None) -> list[str]:
    wanted = [named.lower()] if named else CAPTION_FIELDS
    for name in wanted:
        outer, *inner = [name] if name in fields else name.split(".")
        if outer in fields:
            return as_captions(fields[outer], inner)
    raise BadSample(
        f"its JSON has {', '.join(fields) or 'no fields'}, and not {' or '.join(wanted)}; "
        "name the caption's field with --data.caption"
    )
