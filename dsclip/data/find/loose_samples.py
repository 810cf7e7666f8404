"""Turns a folder's loose files, which are those outside shards, into one part for each split.

A `Tree` holds those files. A "stray" is one that belongs to no sample.
"""

from collections import defaultdict

from dsclip.data.find import class_folders
from dsclip.data.find.class_folders import FolderRole
from dsclip.data.find.listing import Tree
from dsclip.data.find.lists import SplitLists
from dsclip.data.part import NO_SPLIT, AmbiguousSource, Leftovers, Part
from dsclip.data.read import folders, pairing, splits
from dsclip.data.read.folders import Folder
from dsclip.data.read.settings import LABEL_FROM_FOLDER, ReadSettings
from dsclip.data.read.tables import Table
from dsclip.data.sample import IMAGE_EXTENSIONS

SampleFiles = dict[str, int]
"""The files of one loose sample. Each role, such as "image" or "txt", maps to a position in `Tree.paths`."""


def _folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def is_image(path: str) -> bool:
    return pairing.extension(path) in IMAGE_EXTENSIONS


class LooseSamples:
    """Builds the parts of the loose samples whose images no table names. `parts` fills in the attributes."""

    def __init__(
        self, settings: ReadSettings, table_of_image: dict[str, Table], split_lists: SplitLists, leftovers: Leftovers
    ) -> None:
        self._settings, self._table_of_image = settings, table_of_image
        self._split_lists, self._leftovers = split_lists, leftovers
        self.unsplit_folders: list[str] = []
        """The folders of the captioned samples that are in no split."""
        self.folder_level = 0
        """The depth of the folders whose names are used as labels, or 0 if none are."""

    def parts(self, tree: Tree, paired: pairing.Pairing) -> list[Part]:
        """Returns a part for each split of the tree's loose samples, and counts the tree's other files as left out."""
        paths = tree.paths
        samples = self._samples_outside_tables(tree, paired)
        # Where an image has no file of text beside it, its folders may give its label and its split.
        lone_image_positions = [] if samples else self._strays_to_label_by_folder(tree, paired)
        if self._settings.uses_splits:
            lone_image_positions += [files["image"] for files in samples if len(files) == 1]
        lone_image_folders = {_folder_of(paths[position]) for position in lone_image_positions}
        folder_roles = class_folders.folder_roles(lone_image_folders)

        label_of_folder = {}
        if self._settings.labelled:
            label_of_folder = self._folder_labels(tree, folder_roles)
            for position in lone_image_positions:
                if label_of_folder.get(_folder_of(paths[position])):
                    samples.append({"image": position})
                    del paired.strays[position]
        self._leftovers.add(paired.leftovers(paths, tree.full_path))

        samples_of_split = self._group_by_split(tree, samples, folder_roles)
        if not self._settings.labelled:
            self.unsplit_folders += {_folder_of(image) for image, *_ in samples_of_split.get(NO_SPLIT, ())}
        return [
            Folder(tree.root, split_samples, self._settings, split, label_of_folder)
            for split, split_samples in sorted(samples_of_split.items())
        ]

    def _samples_outside_tables(self, tree: Tree, paired: pairing.Pairing) -> list[SampleFiles]:
        """Returns the tree's loose samples whose images no table names, and updates its strays to match.

        The caption files of a table's images become strays. A table's images and the lists in use are strays no longer.
        """
        root, paths = tree.absolute_prefix(), tree.paths
        samples = []
        for files in paired.samples:
            if root + paths[files["image"]] in self._table_of_image:
                text_files = (position for role, position in files.items() if role != "image")
                paired.strays |= dict.fromkeys(text_files, "a table gives its image's captions")
            else:
                samples.append(files)
        used_lists = set(self._split_lists.used_files)
        for position in list(paired.strays):
            if root + paths[position] in self._table_of_image:
                del paired.strays[position]
            elif tree.full_path(paths[position]) in used_lists:
                del paired.strays[position]
                paired.companions += 1
        return samples

    def _strays_to_label_by_folder(self, tree: Tree, paired: pairing.Pairing) -> list[int]:
        """Returns the positions in `tree.paths` of the stray images whose folders may be their labels."""
        if self._settings.label_field or not self._settings.labelled:
            return []
        positions = [position for position in paired.strays if is_image(tree.paths[position])]
        if not self._table_of_image:
            return positions
        # Beside tables, only the folders of other splits count: ImageNet has folders for training and a table for val.
        table_splits = {split for table in set(self._table_of_image.values()) for split in table.splits()}
        if NO_SPLIT in table_splits:
            return []
        excluded = {NO_SPLIT, *table_splits}
        wanted_folders = {folder for folder, split in tree.split_of_folder.items() if split not in excluded}
        return [position for position in positions if _folder_of(tree.paths[position]) in wanted_folders]

    def _group_by_split(
        self, tree: Tree, samples: list[SampleFiles], folder_roles: dict[str, FolderRole]
    ) -> dict[str, list[tuple[str, ...]]]:
        """Groups loose samples by split. Each becomes a tuple of its files' paths, with "" for one that it lacks."""
        root, paths = tree.absolute_prefix(), tree.paths
        file_roles = folders.roles(self._settings)
        listed_splits = self._split_lists.split_of_image if self._settings.uses_splits else {}
        samples_of_split: dict[str, list[tuple[str, ...]]] = defaultdict(list)
        for files in samples:
            image = paths[files["image"]]
            folder = _folder_of(image)
            is_lone_image = len(files) == 1 and folder in folder_roles
            folder_split = folder_roles[folder].split if is_lone_image else tree.split_of_folder[folder]
            split = listed_splits.get(root + image) or folder_split or tree.split
            path_for_each_role = tuple(paths[files[role]] if role in files else "" for role in file_roles)
            samples_of_split[split].append(path_for_each_role)
        return samples_of_split

    def _folder_labels(self, tree: Tree, folder_roles: dict[str, FolderRole]) -> dict[str, str]:
        """Returns each folder's label. Raises `AmbiguousSource` for nested folders, unless the user chose a level."""
        deepest_folder = max(folder_roles, key=lambda folder: len(folder_roles[folder].class_names))
        depth = len(folder_roles[deepest_folder].class_names)
        if depth > 1 and not self._settings.folder_level:
            suggestions = [
                {"label": f"{LABEL_FROM_FOLDER}:{level}" if level > 1 else LABEL_FROM_FOLDER}
                for level in range(1, depth + 1)
            ]
            deepest_roles = [role for role in folder_roles.values() if len(role.class_names) == depth]
            innermost_names = sorted({role.class_names[-1] for role in deepest_roles})
            if any(map(splits.is_generic_name, innermost_names)):  # as with masks/ beside images/
                patterns = [f"{name}/*" for name in innermost_names if not splits.is_generic_name(name)]
                suggestions.insert(0, {"ignore": ",".join(patterns)})
            message = f"{tree.root} has no captions, and folders within folders, such as {deepest_folder}."
            raise AmbiguousSource(message, suggestions)
        level = self._settings.folder_level or 1
        if depth:
            self.folder_level = level
        return {folder: role.label(level) for folder, role in folder_roles.items()}
