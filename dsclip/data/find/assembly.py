"""Turns one source's files into parts, and accounts for every file and row that ends up in no part.

A `Part` is one shard, table or folder of samples. To "survey" one is to count its samples. A "refusal" is the
error that says why a file is not data. A `Tree` holds the loose files of a folder: those that are not in shards.
"""

import copy
import functools
import os
import posixpath
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from dsclip.data.find.listing import Listing, matches_any
from dsclip.data.find.lists import SplitLists
from dsclip.data.find.loose_samples import LooseSamples, is_image
from dsclip.data.find.mentions import ImageLookup
from dsclip.data.find.survey import check_declared_counts, choose_spot_checks, survey
from dsclip.data.find.table_splits import NO_PATH, resplit
from dsclip.data.part import NO_SPLIT, AmbiguousSource, NotData, Options, Part, unread_split_reason
from dsclip.data.read import pairing, rows, splits
from dsclip.data.read.changes import evenly_spaced
from dsclip.data.read.settings import ReadSettings
from dsclip.data.read.shards import Shard
from dsclip.data.read.tables import Table
from dsclip.dist.comm import Comm
from dsclip.utils.console import notice
from dsclip.utils.keys import stable_hash
from dsclip.utils.redaction import public_name

MAX_CAPTION_FILE_BYTES = 2**14
"""A larger .txt or .json file is tried as a table, and not taken for one image's caption."""
TRIAL_SHARDS = 4
_IMAGE_COLUMN_SUGGESTIONS = [{"image": name} for name in ("image_name", "file_name", "image_id")]


def _number_duplicate_names(shards: list[Shard]) -> None:
    """Appends (2), (3) and so on to the names of URLs that differ only in their hidden queries."""
    name_counts: Counter[str] = Counter()
    for shard in shards:
        if shard.name != shard.address:
            name_counts[shard.name] += 1
            if name_counts[shard.name] > 1:
                shard.name += f" ({name_counts[shard.name]})"


class Assembly:
    """Builds the parts of one source under one `ReadSettings`. Call `parts` first: it fills in the attributes.

    Tables are read before the loose files, since they decide which of the loose images belong to them.
    A "stray" is a loose file that belongs to no sample.
    """

    def __init__(
        self, listing: Listing, settings: ReadSettings, options: Options, comm: Comm, trust_count_files: bool
    ) -> None:
        self._listing, self._settings, self._options = listing, settings, options
        self._comm, self._trust_count_files = comm, trust_count_files
        self._strict_settings = replace(settings, captions_optional=False)
        """A file that the user did not name must have captions to count as a table, or any list of images would."""
        self.leftovers = copy.deepcopy(listing.leftovers)
        self.refusals: dict[str, NotData] = {}
        """For each file that looked like data but is not, the error that says why."""
        self.split_lists = SplitLists()
        self.unopened_splits: set[str] = set()
        """The unwanted splits, whose shards were not opened."""
        self.stated_splits: set[str] = set()
        """The splits that the source's folders and columns name."""
        self.unsplit_folders: list[str] = []
        """The folders of the loose, captioned samples that are in no split."""
        self.folder_level = 0
        """The depth of the folders whose names are used as labels, or 0 if none are."""
        self.has_unmatched_captions = False
        """Whether the source holds captions for which no image was found."""
        self._tables_named_for_splits: list[str] = []
        self._paired_trees = [(tree, pairing.pair_files(tree.paths, settings)) for tree in listing.trees]

    def parts(self, choose_splits: Callable[[set[str]], set[str]]) -> list[Part]:
        """Returns the source's shards, folders and tables, all surveyed.

        `choose_splits` picks the wanted splits from those that are present. Other splits' shards stay unopened.
        """
        tables = self._find_tables()
        self.stated_splits = {split for table in tables for split in table.survey_result.samples}
        self.stated_splits |= {split for tree in self._listing.trees for split in tree.stated_splits()}
        self.stated_splits &= {"train", *splits.HELD_OUT}
        with_unsplit_rows = [table for table in tables if NO_SPLIT in table.survey_result.samples]
        self._tables_named_for_splits = [table.name for table in with_unsplit_rows if table.split != NO_SPLIT]
        table_of_image = self._table_of_each_image(tables)
        self._apply_split_lists(tables, table_of_image)

        loose_samples = LooseSamples(self._settings, table_of_image, self.split_lists, self.leftovers)
        folder_parts = [part for tree, paired in self._paired_trees for part in loose_samples.parts(tree, paired)]
        self.unsplit_folders, self.folder_level = loose_samples.unsplit_folders, loose_samples.folder_level

        shard_splits = set(self._listing.shards.values())
        present_splits = shard_splits.union(*(part.splits() for part in [*tables, *folder_parts]))
        self.unopened_splits = shard_splits - choose_splits(present_splits) - {NO_SPLIT}
        return [*self._survey_parts(self._wanted_shards(), folder_parts), *tables]

    def files_that_name_splits(self) -> list[str]:
        """Returns the base names of the shards, tables and lists whose names may have given their samples a split."""
        shards = [name for name, split in self._listing.shards.items() if split]
        paths = [*shards, *self._tables_named_for_splits, *self.split_lists.used_files]
        return [posixpath.basename(path) for path in paths]

    def stray_files(self) -> list[str]:
        """Returns the paths of the files that are in no part, except for images."""
        paths = []
        for tree, paired in self._paired_trees:
            paths += [tree.full_path(tree.paths[position]) for position in paired.strays]
        return [path for path in paths if not is_image(path)]

    def require_lists_used(self, class_names_file: str | None) -> None:
        """Raises `AmbiguousSource` if a file that names many of the images would go unread.

        `class_names_file` is exempt, since the class names were read from it.
        """
        lists = self.split_lists
        lists.unused_files = [name for name in lists.unused_files if name != class_names_file]
        refusals = [self.refusals[name] for name in lists.unused_files if name in self.refusals]
        lists.require_all_used([options for refusal in refusals for options in refusal.suggestions])

    def neighbouring_files(self) -> list[str]:
        """Returns the paths of the files that lie beside the source and may describe it."""
        return [name for tree in self._listing.trees for name in tree.neighbouring_files()]

    def _wanted_shards(self) -> list[Shard]:
        """Returns the shards of the wanted splits, not yet surveyed, and counts the others as left out."""
        addresses = []
        for address, split in self._listing.shards.items():
            if split in self.unopened_splits:
                self.leftovers.leave_out(1, "file", unread_split_reason(split), public_name(address))
            else:
                addresses.append(address)
        if not self._shards_may_hold_data(addresses):
            return []
        shards = [Shard(address, self._settings, self._listing.shards[address]) for address in addresses]
        _number_duplicate_names(shards)
        return shards

    def _shards_may_hold_data(self, addresses: list[str]) -> bool:
        """Returns False if there are many shards and a trial of a few finds no samples. All then count as left out.

        The trial spares indexing every shard under settings that cannot work.
        """
        if len(addresses) <= 2 * TRIAL_SHARDS:
            return True
        for position in evenly_spaced(len(addresses), TRIAL_SHARDS):
            shard = Shard(addresses[position], self._settings)
            shard.trusts_count_file = shard.is_spot_checked = False
            survey([shard], self._settings.config, self._comm)
            if not shard.survey_result.refusal:
                return True
        self.refusals[shard.name] = refusal = NotData(*shard.survey_result.refusal)
        if shard.address in self._listing.explicit_files:
            raise refusal
        self.leftovers.leave_out(len(addresses), "file", refusal.reason, shard.name)
        return False

    def _survey_parts(self, shards: list[Shard], folder_parts: list[Part]) -> list[Part]:
        """Surveys the shards and the folders, and returns those that hold data."""
        config, comm = self._settings.config, self._comm
        # The cache has a hashed key for each shard whose count file an earlier run found to be too low.
        keys_by_rank = comm.exchange("marks", list(self._settings.cache.marks())) if shards else []
        miscounted_keys = set().union(*keys_by_rank)
        # Among many shards, a folder's name may only say where a sample came from. So the user must ask for a split.
        asks_for_split = self._options.get("split") in ("train", *splits.HELD_OUT)
        folders_are_splits = len(self._listing.shards) == 1 or asks_for_split
        for shard in shards:
            shard.has_split_folders = folders_are_splits and not shard.split
            shard.trusts_count_file = self._trust_count_files and not shard.has_split_folders
            shard.was_miscounted = bool(miscounted_keys) and stable_hash(shard.miscount_key()) in miscounted_keys
        if shards and shards[0].is_remote and shards[0].declared_count() is None:
            notice("The remote shards have no sizes.json, so each is read once now to count it.")
        choose_spot_checks(shards)
        parts = [*shards, *folder_parts]
        survey(parts, config, comm)
        check_declared_counts(shards, config, comm)
        parts_with_data = [part for part in parts if self._accept_or_record_refusal(part)]
        for shard in shards:
            if shard.survey_result.refusal:
                self.leftovers.leave_out(1, "file", self.refusals[shard.name].reason, shard.name)
        return parts_with_data

    def _accept_or_record_refusal(self, part: Part) -> bool:
        """Returns whether a surveyed part holds data. If not, it records why, or raises that if the user named it."""
        if not part.survey_result.refusal:
            return True
        self.refusals[part.name] = NotData(*part.survey_result.refusal)
        if part.address in self._listing.explicit_files:
            raise self.refusals[part.name]
        return False

    def _find_tables(self) -> list[Table]:
        """Returns the tables that the user named and those among the strays, surveyed and without duplicates.

        A stray that turns out to be a table is taken off its tree's strays.
        """
        tables = [Table(name, self._settings, split) for name, split in self._listing.tables.items()]
        stray_of_table: dict[Table, tuple[pairing.Pairing, int]] = {}
        if not self._settings.folder_level:  # else the user has said that the folders are the labels
            for tree, paired in self._paired_trees:
                for position in sorted(paired.strays):
                    path = tree.paths[position]
                    # Beside images, a gzipped table is read only if the user names it.
                    is_eligible = self._settings.reads_sentences or not path.lower().endswith(".gz")
                    if is_eligible and rows.table_ending(path) and self._may_be_table(tree.full_path(path)):
                        tables.append(Table(tree.full_path(path), self._strict_settings, tree.split_of(path)))
                        stray_of_table[tables[-1]] = paired, position
        survey(tables, self._settings.config, self._comm)

        first_with_content: dict[object, Table] = {}
        for table in tables:
            names_image_files = table.survey_result.samples and not table.holds_images
            if names_image_files and not table.roots:
                self._refuse_for_missing_images(table)
            is_data = self._accept_or_record_refusal(table)
            if table in stray_of_table:
                paired, position = stray_of_table[table]
                del paired.strays[position]
                if not is_data:
                    paired.strays[position] = self.refusals[table.name].reason
            content = (table.survey_result.content, table.split, *table.roots) if names_image_files else table.name
            if not is_data:
                continue
            if content in first_with_content:
                self.leftovers.leave_out(1, "file", "it is a copy of another table", table.name)
            else:
                first_with_content[content] = table
        return list(first_with_content.values())

    def _refuse_for_missing_images(self, table: Table) -> None:
        """Marks a table as not being data, because none of the image files that it names was found."""
        fault = f"names no image that was found, such as {table.key(0)}; name their folder with --data.image_root"
        table.survey_result.refusal = NotData.about(table.name, fault, suggestions=_IMAGE_COLUMN_SUGGESTIONS).args
        self.has_unmatched_captions = not self._settings.labelled

    def _may_be_table(self, path: str) -> bool:
        """Returns whether a stray may be a table, and not one of perhaps very many captions that lack their images."""
        if not os.path.isfile(path):
            return False
        is_caption_sized = path.lower().endswith((".txt", ".json")) and os.path.getsize(path) <= MAX_CAPTION_FILE_BYTES
        words = splits.words(os.path.basename(path))
        word_before_extension = "".join(words[-2:-1])
        names_a_split = path.lower().endswith(".json") and splits.from_word(word_before_extension)
        is_named_like_table = names_a_split or {"metadata", "captions"} & set(words)
        if not is_caption_sized or is_named_like_table:
            return True
        try:
            return next(rows.text_rows(path, self._strict_settings), None) is not None
        except NotData:
            return False

    def _table_of_each_image(self, tables: list[Table]) -> dict[str, Table]:
        """Maps each image path in the tables to the first table that names it. Empty if there are no loose files.

        Raises `AmbiguousSource` if two tables name one image, unless they are tables of different splits.
        """
        if not self._listing.trees:
            return {}
        table_of_image: dict[str, Table] = {}
        for table in tables:
            for path, _ in table.image_files():
                first_table = table_of_image.setdefault(path, table)
                are_different_splits = first_table.split and table.split and first_table.split != table.split
                if path != NO_PATH and first_table is not table and not are_different_splits:
                    names = [os.path.basename(table.name), os.path.basename(first_table.name)]
                    # Where it still tells the two apart, a pattern also ignores the same table of the other splits.
                    patterns = [re.sub("(?i)train|test|val", "*", name) for name in names]
                    suggestions = [{"ignore": name} for name in (patterns if len(set(patterns)) > 1 else names)]
                    raise AmbiguousSource(f"{first_table.name} and {table.name} both describe {path}.", suggestions)
        return table_of_image

    def _apply_split_lists(self, tables: list[Table], table_of_image: dict[str, Table]) -> None:
        """Finds the files that list the images of a split, and gives the tables' rows their final splits."""
        neighbours = self._neighbours_named_for_splits()
        strays = [name for name in self.stray_files() if not self._split_has_table(name, tables)]
        if "lists" in self._options:
            strays = [name for name in strays if matches_any(name, self._options["lists"])]
            neighbours = [name for name in neighbours if matches_any(name, self._options["lists"])]

        @functools.cache
        def image_lookup() -> ImageLookup:
            loose = (os.path.abspath(tree.full_path(path)) for tree in self._listing.trees for path in tree.paths)
            in_tables = (path for table in tables for path, _ in table.image_files())
            return ImageLookup({*in_tables, *filter(is_image, loose)} - {NO_PATH})

        has_other_labels = bool(table_of_image) or any(paired.samples for _, paired in self._paired_trees)
        folders_are_labels = self._settings.labelled and not has_other_labels
        lists = SplitLists.find(strays + neighbours, image_lookup, self._settings.config.encoding, folders_are_labels)
        # A file outside the source may go unread, unless it is an ambiguous list of held-out images.
        may_go_unread = set(neighbours) - set(lists.ambiguous_files)
        lists.unused_files = [name for name in lists.unused_files if name not in may_go_unread]
        self.split_lists = lists

        text_files = [name for name in strays if pairing.extension(name) in pairing.TEXT_EXTENSIONS]
        if text_stems := [os.path.splitext(name)[0] for name in text_files]:
            texts_named_like_images = sum(bool(image_lookup().matching(stem)) for stem in text_stems)
            self.has_unmatched_captions |= image_lookup().is_large_share(texts_named_like_images)

        table_splits = set().union(*(table.splits() for table in tables))
        if lists.split_of_image or len(table_splits) > 1 or any(table.has_split_folders for table in tables):
            tables_with_paths = [table for table in tables if not table.holds_images]
            resplit(tables_with_paths, lists.split_of_image, self._settings.labelled)

    def _neighbours_named_for_splits(self) -> list[str]:
        """Returns the files beside the source, such as val.txt, that may list the images of a split."""
        tables = self._listing.tables
        beside_tables = [str(path) for name in tables for path in sorted(Path(name).parent.iterdir())]
        # Beside train.csv, test.csv is another table. Beside all.csv, it may be a list.
        has_table_of_a_split = any(splits.from_file_name(os.path.basename(name)) for name in tables)
        endings = (".txt",) if has_table_of_a_split else (".txt", ".csv", ".tsv")
        return [
            name
            for name in beside_tables + self.neighbouring_files()
            if name.endswith(endings) and splits.from_file_name(os.path.basename(name)) and name not in tables
        ]

    def _split_has_table(self, path: str, tables: list[Table]) -> bool:
        """Returns whether a file is named for a split that already has a table, as COCO's other annotations are."""
        split = splits.from_file_name(os.path.basename(path))
        return bool(split) and any(table.split == split for table in tables)
