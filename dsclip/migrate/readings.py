"""The ways in which dsclip 0.2 read a source differently from the current release.

A source is one value of --data.train, and its parts are its shards, tables and folders.

One more difference is handled elsewhere. Every earlier release took the wrong rows of a Parquet file with images and a
split column. `SourceSpec.read_options` records the corrected reading, so such a run does not resume unasked, and its
stored embeddings are not used.
"""

from dsclip.data.find.dataset import SourceSpec

_OLD_RANGES = ("0..255", "0..65535", "0..1")
"""The values of the ::pixels option that 0.2 applied."""


def reading_differences(source: SourceSpec) -> list[str]:
    """Returns a sentence for each way in which dsclip 0.2 ("it" in the sentences) read this source differently."""
    differences = []
    if source.max_listed_captions > 1:
        differences.append(
            f"In {source.location}, it took one caption of several. To keep to that, end it in ::caption=txt"
        )
    if "pixels" in source.options and source.options["pixels"] not in _OLD_RANGES:
        differences.append(f"In {source.location}, it did not scale the pixels by {source.options['pixels']}.")
    if classes := source.classes:
        renamed_labels = [
            label for label, index in classes.index_of.items() if classes.names[index] != label.replace("_", " ")
        ]
        # 0.2 took class names only from a list, and only for labels that were numbers or folders.
        are_numbers = all(map(str.isdecimal, renamed_labels))
        are_folders = all(part.kind == "folder" for part in source.parts)
        has_list_of_names = isinstance(classes.given, list) or classes.origin == "imagenet"
        took_the_names = has_list_of_names and (are_numbers or are_folders)
        if renamed_labels and not took_the_names:
            label = renamed_labels[0]
            name = classes.names[classes.index_of[label]]
            differences.append(f"In {source.location}, it put the label {label} into prompts, and not the name {name}.")
    return differences
