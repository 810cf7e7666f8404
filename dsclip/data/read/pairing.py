"""Pairs images with their caption files by name. Folders and tar archives follow the same rules.

A file ends up in a sample, or as a stray, which is left out and reported, or as a companion, such as a README, which
is only counted. Files are given by their positions in the list of paths.
"""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from dsclip.data.part import Leftovers
from dsclip.data.read.settings import ReadSettings
from dsclip.data.sample import IMAGE_EXTENSIONS

ROLES = ("image", "txt", "json", "cls")
"""The roles that a sample's files can have. Any plain caption file has the role txt."""
TEXT_EXTENSIONS = ("txt", "caption")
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
UNDECODABLE_EXTENSIONS = ("heic", "heif", "jxl", "jp2", "dng", "cr2", "cr3", "nef", "arw", "dcm", "exr", "psd")
CANNOT_BE_DECODED = "images cannot be decoded"
"""The last words of the reason for leaving out a file that would be a sample but for its format."""
_COMPANION_NAME = re.compile(
    r"(readme|licen[cs]e|copying|citation)([._-].*)?|.*\.(md|md5|sha256)|(md5|sha\d+)sums?(\.txt)?|.*_stats\.json|thumbs\.db|desktop\.ini"
    r"|(sizes|_info|dataset_infos?|dataset_dict|state)\.json|__len__|(bad_samples|scores|near_duplicates)\.jsonl|histogram\.svg"
    r"|(nshards|dataset_type|classnames|zeroshot_classification_templates)\.txt",
    re.IGNORECASE,
)


def is_hidden(name: str) -> bool:
    """Returns whether a file or folder is hidden or belongs to a system, such as the ._NAME files that macOS adds."""
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def has_hidden_component(path: str) -> bool:
    """Returns whether any component of a relative path is hidden or belongs to a system, as a recycle bin does."""
    return any(is_hidden(component) for component in path.split("/") if component not in (".", ".."))


def is_companion(path: str) -> bool:
    """Returns whether a file is of a kind that comes with data sets and holds no samples, such as a README."""
    return extension(path) not in IMAGE_EXTENSIONS and bool(_COMPANION_NAME.fullmatch(posixpath.basename(path)))


def extension(path: str) -> str:
    """Returns a path's last extension, in lower case and without its dot."""
    return posixpath.splitext(path)[1][1:].lower()


@dataclass
class Pairing:
    """How a list of files divides into samples, strays and companions."""

    samples: list[dict[str, int]] = field(default_factory=list)
    """For each sample, the positions of its files, by their roles."""
    strays: dict[int, str] = field(default_factory=dict)
    """Why each file is left out, by its position."""
    companions: int = 0
    """The number of files that are harmless to skip, such as a README or an image's mask."""

    def leftovers(self, paths: Sequence[str], describe_path: Callable[[str], str]) -> Leftovers:
        """Returns the strays, counted by reason. `describe_path` turns a path into the example that the user sees."""
        leftovers = Leftovers(self.companions)
        for position, reason in self.strays.items():
            leftovers.leave_out(1, "file", reason, describe_path(paths[position]))
        return leftovers


def _group_by_stem(paths: Sequence[str]) -> dict[tuple[str, int], dict[str, int]]:
    """Groups the files that differ only in their extensions. A group gives each file's position by its extension.

    Joined archives may hold one name several times. The second a.jpg then goes with the second a.txt, so a group's key
    is (the path without its extension, how many times that name has come before).
    """
    groups: dict[tuple[str, int], dict[str, int]] = defaultdict(dict)
    times_seen: Counter[tuple[str, str]] = Counter()
    for position, path in enumerate(paths):
        stem, suffix = posixpath.splitext(path)[0], extension(path)
        repeat_number = times_seen[stem, suffix]
        times_seen[stem, suffix] += 1
        group = groups[stem, repeat_number]
        group[suffix] = position
    return groups


def _caption_files(group: dict[str, int], settings: ReadSettings) -> dict[str, int]:
    """Returns the positions of the group's files that hold captions or labels under these settings, by their roles."""
    if settings.labelled:
        role = "json" if settings.label_field else "cls"
        return {role: group[role]} if role in group and not settings.folder_level else {}
    text_extensions = [suffix for suffix in TEXT_EXTENSIONS if suffix in group]
    if settings.config.caption in text_extensions:
        text_extensions = [str(settings.config.caption)]
    position_by_role = {"txt": group[text_extensions[0]]} if text_extensions else {}
    if "json" in group:
        position_by_role["json"] = group["json"]
    return position_by_role


def pair_files(paths: Sequence[str], settings: ReadSettings) -> Pairing:
    """Pairs each image a.jpg with a.txt, a.caption or a.json; failing that with A.TXT; failing that with a.jpg.txt."""
    groups, pairing = _group_by_stem(paths), Pairing()
    groups_without_image = {
        (stem.lower(), repeat_number): group
        for (stem, repeat_number), group in groups.items()
        if group.keys().isdisjoint(IMAGE_EXTENSIONS)
    }
    reason_by_position: dict[int, str] = {}
    used_positions: set[int] = set()
    for (stem, repeat_number), group in groups.items():
        other_case_group = groups_without_image.get((stem.lower(), repeat_number), {})
        image_suffixes = [suffix for suffix in IMAGE_EXTENSIONS if suffix in group]
        for suffix in image_suffixes:
            full_name_group = groups_without_image.get((f"{stem}.{suffix}".lower(), repeat_number), {})
            candidates = (_caption_files(files, settings) for files in (group, other_case_group, full_name_group))
            unused_candidates = (files for files in candidates if files and used_positions.isdisjoint(files.values()))
            caption_files: dict[str, int] = next(unused_candidates, {})
            if caption_files or settings.captions_optional:
                sample_files = {"image": group[suffix]} | caption_files
                pairing.samples.append(sample_files)
                used_positions.update(sample_files.values())
            elif suffix != image_suffixes[0] and not used_positions.isdisjoint(group.values()):
                reason_by_position[group[suffix]] = "another image has the same name, and takes the caption"
    for group in groups.values():
        has_sample = not used_positions.isdisjoint(group.values())
        for suffix, position in group.items():
            if position in used_positions:
                continue
            reason = reason_by_position.get(position) or _why_stray(suffix, group, has_sample, settings)
            if reason and not is_companion(paths[position]):
                pairing.strays[position] = reason
            else:
                pairing.companions += 1
    return pairing


def _why_stray(suffix: str, group: dict[str, int], has_sample: bool, settings: ReadSettings) -> str | None:
    """Returns why a file that is in no sample is left out, or None if it merely goes with a sample, as a mask does."""
    if suffix in IMAGE_EXTENSIONS:
        return NO_LABEL if settings.labelled else NO_CAPTION
    if has_sample:
        if suffix in TEXT_EXTENSIONS and not settings.labelled:
            return f"the image has another caption file; --data.caption {suffix} reads this one"
        return None
    caption_extensions = (*TEXT_EXTENSIONS, "json", "cls")
    if suffix in caption_extensions:
        return "it is no table, and no image that dsclip can decode has its name"
    if _caption_files(group, settings):
        return f"it has a caption, but .{suffix} {CANNOT_BE_DECODED}"
    needs_no_caption = settings.captions_optional or settings.labelled
    if suffix in UNDECODABLE_EXTENSIONS and needs_no_caption and group.keys().isdisjoint(IMAGE_EXTENSIONS):
        return f".{suffix} {CANNOT_BE_DECODED}"
    if suffix in OTHER_FORMATS:
        return f"it {OTHER_FORMATS[suffix]}"
    return f".{suffix} is not a kind of file that dsclip reads" if suffix else "it has no extension"
