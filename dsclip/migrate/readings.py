"""Where dsclip 0.2 read the same samples otherwise than today's resolver does.

Every earlier release took the wrong rows of a Parquet file with images and a split column. `SourceSpec.meaning` names
that reading, so that such a run does not resume unasked and its stored embeddings are not used.
"""

from dsclip.data.find.dataset import SourceSpec

_OLD_RANGES = ("0..255", "0..65535", "0..1")


def read_otherwise(source: SourceSpec) -> list[str]:
    """A sentence for each difference."""
    changes = []
    if source.listed_captions > 1:
        changes.append(
            f"In {source.location}, it took one caption of several. To keep to that, end it in ::caption=txt"
        )
    if source.options.get("pixels", _OLD_RANGES[0]) not in _OLD_RANGES:
        changes.append(f"In {source.location}, it did not scale the pixels by {source.options['pixels']}.")
    if classes := source.classes:
        renamed = [
            label for label, index in classes.index_of.items() if classes.names[index] != label.replace("_", " ")
        ]
        # It gave names only from a list, and only to numbers and to folders.
        took_names = all(map(str.isdecimal, renamed)) or all(part.kind == "folder" for part in source.parts)
        if renamed and not (took_names and (isinstance(classes.given, list) or classes.origin == "imagenet")):
            name = classes.names[classes.index_of[renamed[0]]]
            changes.append(
                f"In {source.location}, it put the label {renamed[0]} into prompts, and not the name {name}."
            )
    return changes
