"""Makes one source's files into parts, and accounts for every file and row that is in none."""

import copy
import functools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from dsclip.data.find import class_folders
from dsclip.data.find.listing import Listing, Tree, fits
from dsclip.data.find.lists import Images, Lists
from dsclip.data.find.survey import check_declared_counts, choose_spot_checks, survey
from dsclip.data.part import ALSO_TRAINED_ON, NotData, Options, Part, Unsettled, other_split
from dsclip.data.read import folders, pairing, rows, splits
from dsclip.data.read.changes import evenly_spaced
from dsclip.data.read.folders import Folder
from dsclip.data.read.reading import FOLDER, Reading
from dsclip.data.read.shards import Shard
from dsclip.data.read.tables import Table
from dsclip.data.sample import IMAGE_EXTENSIONS
from dsclip.dist.comm import Comm
from dsclip.utils.console import notice
from dsclip.utils.keys import stored_key
from dsclip.utils.redaction import public_name

SMALL_FILE_BYTES = 2**14
TRIED_SHARDS = 4
_OTHER_IMAGE_COLUMNS = [{"image": name} for name in ("image_name", "file_name", "image_id")]


def _number_equal_names(shards: list[Shard]) -> None:
    """Tell URLs that differ only in their hidden queries apart, by their order."""
    seen: Counter[str] = Counter()
    for shard in shards:
        if shard.name != shard.address:
            seen[shard.name] += 1
            shard.name += f" ({seen[shard.name]})" if seen[shard.name] > 1 else ""


class Assembly:
    """One reading of one source. Its tables come first, since they decide which loose images are theirs."""

    def __init__(self, listing: Listing, reading: Reading, options: Options, comm: Comm, trust_counts: bool) -> None:
        self._listing, self._reading, self._options = listing, reading, options
        self._comm, self._trust_counts = comm, trust_counts
        self._strict = replace(reading, captions_optional=False)
        """A file that is only found must have captions to count as a table, or any list of images would."""
        self._uses_splits = not (reading.captions_optional and reading.reads_every_split)
        self.leftovers = copy.deepcopy(listing.leftovers)
        self.refusals: dict[str, NotData] = {}
        """Why files that looked like data were not."""
        self.lists = Lists()
        self.unopened_splits: set[str] = set()
        self.stated_splits: set[str] = set()
        """Those that folders and columns name."""
        self.unsplit_folders: list[str] = []
        """The folders of the loose, captioned samples that are in no split."""
        self.folder_level = 0
        """The level of the folders that label some images, if any do."""
        self.has_lost_captions = False
        """Whether it holds captions that no image was found for."""
        self._table_names: list[str] = []
        self._pairings = [pairing.pair(tree.paths, reading) for tree in listing.trees]

    def parts(self, wanted: Callable[[set[str]], set[str]]) -> list[Part]:
        """Every part, counted. `wanted` chooses among splits, and shards of the others are not even opened."""
        tables = self._tables()
        self.stated_splits = {split for table in tables for split in table.surveyed.samples}
        self.stated_splits |= {split for tree in self._listing.trees for split in tree.stated_splits()}
        self.stated_splits &= {"train", *splits.HELD_OUT}
        self._table_names = [table.name for table in tables if table.split and "" in table.surveyed.samples]
        described = self._described_images(tables)
        self._read_lists(tables, described)
        parts: list[Part] = []
        for tree, paired in zip(self._listing.trees, self._pairings, strict=True):
            parts += self._folders(tree, paired, described)
        present = {*self._listing.shards.values()}.union(*(part.splits() for part in [*tables, *parts]))
        self.unopened_splits = set(self._listing.shards.values()) - wanted(present) - {""}
        names = []
        for name, split in self._listing.shards.items():
            if split in self.unopened_splits:
                self.leftovers.leave_out(1, "file", other_split(split), public_name(name))
            else:
                names.append(name)
        names = names if self._may_hold_data(names) else []
        shards = [Shard(name, self._reading, self._listing.shards[name]) for name in names]
        _number_equal_names(shards)
        return [*self._surveyed(shards, parts), *tables]

    def split_files(self) -> list[str]:
        """The names of the shards, tables and lists that may have given their samples a split."""
        shards = [name for name, split in self._listing.shards.items() if split]
        return [name.rpartition("/")[2] for name in [*shards, *self._table_names, *self.lists.used]]

    def strays(self) -> list[str]:
        """The files that are in no part, but for images."""
        trees = zip(self._listing.trees, self._pairings, strict=True)
        names = (tree.name(tree.paths[position]) for tree, paired in trees for position in paired.strays)
        return [name for name in names if pairing.extension(name) not in IMAGE_EXTENSIONS]

    def require_lists_used(self, class_names_file: str) -> None:
        """Stop if a file that names many of the images has been given no part in the reading."""
        self.lists.unused = [name for name in self.lists.unused if name != class_names_file]
        refused = [self.refusals[name] for name in self.lists.unused if name in self.refusals]
        self.lists.require_all_used([options for refusal in refused for options in refusal.tries])

    def neighbours(self) -> list[str]:
        """The files that lie beside the source and may describe it."""
        return [name for tree in self._listing.trees for name in tree.neighbours()]

    def _may_hold_data(self, shards: list[str]) -> bool:
        """Try a few of many shards, so that a reading which cannot work does not index them all."""
        if len(shards) <= 2 * TRIED_SHARDS:
            return True
        for position in evenly_spaced(len(shards), TRIED_SHARDS):
            tried = Shard(shards[position], self._reading)
            tried.trusts_count_file = tried.is_spot_checked = False
            survey([tried], self._reading.config, self._comm)
            if not tried.surveyed.refusal:
                return True
        self.refusals[tried.name] = refusal = NotData(*tried.surveyed.refusal)
        if tried.address in self._listing.named:
            raise refusal
        self.leftovers.leave_out(len(shards), "file", refusal.reason, tried.name)
        return False

    def _surveyed(self, shards: list[Shard], others: list[Part]) -> list[Part]:
        config, comm = self._reading.config, self._comm
        marks = set().union(*comm.exchange("marks", list(self._reading.cache.marks()))) if shards else set()
        # Among many shards, a folder's name may only say where a sample came from. So the user must ask for a split.
        reads_folders = len(self._listing.shards) == 1 or self._options.get("split") in ("train", *splits.HELD_OUT)
        for shard in shards:
            shard.has_split_folders = reads_folders and not shard.split
            shard.trusts_count_file = self._trust_counts and not shard.has_split_folders
            shard.was_miscounted = bool(marks) and stored_key(shard.miscount()) in marks
        if shards and shards[0].is_remote and shards[0].declared_count() is None:
            notice("The remote shards have no sizes.json, so each is read once now to count it.")
        choose_spot_checks(shards)
        survey([*shards, *others], config, comm)
        check_declared_counts(shards, config, comm)
        kept = [part for part in [*shards, *others] if self._holds_data(part)]
        for shard in shards:
            if shard.surveyed.refusal:
                self.leftovers.leave_out(1, "file", self.refusals[shard.name].reason, shard.name)
        return kept

    def _holds_data(self, part: Part) -> bool:
        if part.surveyed.refusal:
            self.refusals[part.name] = NotData(*part.surveyed.refusal)
            if part.address in self._listing.named:
                raise self.refusals[part.name]
        return not part.surveyed.refusal

    def _tables(self) -> list[Table]:
        """The tables that were named, and those among the stray files. The latter are strays no longer."""
        tables = [Table(name, self._reading, split) for name, split in self._listing.tables.items()]
        found: dict[Table, tuple[pairing.Pairing, int]] = {}
        for tree, paired in zip(self._listing.trees, self._pairings, strict=True):
            for position in [] if self._reading.folder_level else sorted(paired.strays):
                path = tree.paths[position]
                if path.lower().endswith(rows.TABLE_ENDINGS) and self._may_be_table(tree.name(path)):
                    tables.append(Table(tree.name(path), self._strict, tree.split_of(path)))
                    found[tables[-1]] = paired, position
        survey(tables, self._reading.config, self._comm)

        first_with_content: dict[object, Table] = {}
        for table in tables:
            has_files = table.surveyed.samples and not table.holds_images
            if has_files and not table.roots:
                fault = (
                    f"names no image that was found, such as {table.key(0)}; name their folder with --data.image_root"
                )
                table.surveyed.refusal = NotData.about(table.name, fault, tries=_OTHER_IMAGE_COLUMNS).args
                self.has_lost_captions = not self._reading.labelled
            is_data = self._holds_data(table)
            if table in found:
                paired, position = found[table]
                del paired.strays[position]
                paired.strays |= {} if is_data else {position: self.refusals[table.name].reason}
            same = (table.surveyed.content, table.split, *table.roots) if has_files else table.name
            if is_data and first_with_content.setdefault(same, table) is not table:
                self.leftovers.leave_out(1, "file", "it is a copy of another table", table.name)
        return list(first_with_content.values())

    def _may_be_table(self, name: str) -> bool:
        """Tell a table from a caption file that has lost its image, of which there may be very many."""
        if not os.path.isfile(name):
            return False
        is_caption_sized = name.lower().endswith((".txt", ".json")) and os.path.getsize(name) <= SMALL_FILE_BYTES
        words = splits.words(os.path.basename(name))
        names_a_split = name.lower().endswith(".json") and splits.named_by_word("".join(words[-2:-1]))
        if not is_caption_sized or names_a_split or {"metadata", "captions"} & set(words):
            return True
        try:
            return next(rows.text_rows(name, self._strict), None) is not None
        except NotData:
            return False

    def _described_images(self, tables: list[Table]) -> dict[str, Table]:
        """The table that names each image file, where the source has loose files that it might be among."""
        described: dict[str, Table] = {}
        for table in tables if self._listing.trees else []:
            for path, _ in table.image_files():
                first = described.setdefault(path, table)
                of_two_splits = first.split and table.split and first.split != table.split
                if path and first is not table and not of_two_splits:
                    names = [os.path.basename(each.name) for each in (table, first)]
                    of_any_split = [re.sub("(?i)train|test|val", "*", name) for name in names]
                    tries = [{"ignore": name} for name in (of_any_split if len(set(of_any_split)) > 1 else names)]
                    raise Unsettled(f"{first.name} and {table.name} both describe {path}.", tries)
        return described

    def _read_lists(self, tables: list[Table], described: dict[str, Table]) -> None:
        """Give the images the splits that lists name, and hold out none that is trained on."""
        beside = [str(path) for name in self._listing.tables for path in sorted(Path(name).parent.iterdir())]
        # Beside train.csv, test.csv is another table. Beside all.csv, it may be a list.
        is_of_a_split = any(splits.named_by_file(os.path.basename(name)) for name in self._listing.tables)
        endings = (".txt",) if is_of_a_split else (".txt", ".csv", ".tsv")
        beside = [
            name
            for name in beside + self.neighbours()
            if name.endswith(endings) and splits.named_by_file(os.path.basename(name))
        ]
        beside = [name for name in beside if name not in self._listing.tables]
        files = [name for name in self.strays() if not self._adds_nothing(name, tables)]
        if "lists" in self._options:
            files, beside = ([name for name in each if fits(name, self._options["lists"])] for each in (files, beside))

        @functools.cache
        def images() -> Images:
            loose = (os.path.abspath(tree.name(path)) for tree in self._listing.trees for path in tree.paths)
            in_tables = (path for table in tables for path, _ in table.image_files())
            return Images({*in_tables, *(path for path in loose if pairing.extension(path) in IMAGE_EXTENSIONS)} - {""})

        by_folder = self._reading.labelled and not described and not any(paired.samples for paired in self._pairings)
        self.lists = Lists.among(files + beside, images, self._reading.config.encoding, by_folder)
        passed_over = set(beside) - set(self.lists.ambiguous)
        self.lists.unused = [name for name in self.lists.unused if name not in passed_over]
        texts = [os.path.splitext(name)[0] for name in files if pairing.extension(name) in pairing.TEXT_EXTENSIONS]
        self.has_lost_captions |= bool(texts) and images().are_many(sum(bool(images().named(text)) for text in texts))
        present = set().union(*(table.splits() for table in tables))
        if self.lists.split_of or len(present) > 1 or any(table.has_split_folders for table in tables):
            self._resplit([table for table in tables if not table.holds_images])

    def _adds_nothing(self, name: str, tables: list[Table]) -> bool:
        """A large file that is named for a split which a table has already, as COCO's other annotations are."""
        split = splits.named_by_file(os.path.basename(name))
        return bool(split) and any(table.split == split for table in tables)

    def _resplit(self, tables: list[Table]) -> None:
        split_of = {table: self._row_splits(table) for table in tables}
        trained = {path for table in tables for path, split in split_of[table] if (split or table.split) == "train"}
        for table in tables:
            is_held_out = ((path, split, (split or table.split) in ("val", "test")) for path, split in split_of[table])
            table.resplit(
                [ALSO_TRAINED_ON if held and path and path in trained else split for path, split, held in is_held_out]
            )

    def _row_splits(self, table: Table) -> list[tuple[str, str]]:
        """Each row's image, and the split that the row names, or a list, or else the image's folder."""
        rows = [(path, split or self.lists.split_of.get(path, "")) for path, split in table.image_files()]
        if not table.has_split_folders or any(split for _, split in rows):
            return rows
        folders = {os.path.dirname(path) for path, _ in rows} - {""}
        top = os.path.commonpath(folders)
        inside = {folder: folder.removeprefix(top).lstrip("/") for folder in folders} | {"": ""}
        by_folder = splits.of_folders(inside.values())
        if self._reading.labelled and "train" not in by_folder.values():  # a class may be called dev
            return rows
        return [(path, by_folder[inside[os.path.dirname(path)]]) for path, _ in rows]

    def _folders(self, tree: Tree, paired: pairing.Pairing, described: dict[str, Table]) -> list[Part]:
        """A part for each split of the tree's loose samples. What is left of its files is counted as left out."""
        root, paths = os.path.join(os.path.abspath(tree.root), ""), tree.paths
        samples = []
        for roles in paired.samples:
            if root + paths[roles["image"]] in described:
                texts = (position for role, position in roles.items() if role != "image")
                paired.strays |= dict.fromkeys(texts, "a table gives its image's captions")
            else:
                samples.append(roles)
        used = set(self.lists.used)
        for position in [at for at in paired.strays if root + paths[at] in described or tree.name(paths[at]) in used]:
            del paired.strays[position]
            paired.companions += root + paths[position] not in described

        bare = [at for at in paired.strays if pairing.extension(paths[at]) in IMAGE_EXTENSIONS]
        if samples or self._reading.label_field or not self._reading.labelled:
            bare = []
        elif described:  # as ImageNet has folders for training and a table for validation
            in_tables = {"", *(split for table in set(described.values()) for split in table.splits())}
            bare = [at for at in bare if tree.folder_splits[paths[at].rpartition("/")[0]] not in in_tables]
            bare = [] if any("" in table.splits() for table in set(described.values())) else bare
        bare += [roles["image"] for roles in samples if len(roles) == 1 and self._uses_splits]
        places = class_folders.places({paths[at].rpartition("/")[0] for at in bare})
        label_of = self._labels(tree, places) if self._reading.labelled else {}
        for at in bare if self._reading.labelled else []:
            if label_of.get(paths[at].rpartition("/")[0]):
                samples.append({"image": at})
                del paired.strays[at]
        self.leftovers.add(paired.leftovers(paths, tree.name))

        of_split: dict[str, list[tuple[str, ...]]] = defaultdict(list)
        in_order, listed = folders.roles(self._reading), self.lists.split_of if self._uses_splits else {}
        for roles in samples:
            image = paths[roles["image"]]
            folder = image.rpartition("/")[0]
            by_folder = places[folder].split if len(roles) == 1 and folder in places else tree.folder_splits[folder]
            split = listed.get(root + image) or by_folder or tree.split
            of_split[split].append(tuple(paths[roles[role]] if role in roles else "" for role in in_order))
        if not self._reading.labelled:
            self.unsplit_folders += {image.rpartition("/")[0] for image, *_ in of_split.get("", ())}
        return [Folder(tree.root, each, self._reading, split, label_of) for split, each in sorted(of_split.items())]

    def _labels(self, tree: Tree, places: dict[str, class_folders.Place]) -> dict[str, str]:
        """The label of each folder. Where folders lie in folders, only the user knows which are the classes."""
        deepest = max(places, key=lambda folder: len(places[folder].names))
        levels = len(places[deepest].names)
        if levels > 1 and not self._reading.folder_level:
            tries = [{"label": f"{FOLDER}:{level}" if level > 1 else FOLDER} for level in range(1, levels + 1)]
            inner = sorted({place.names[-1] for place in places.values() if len(place.names) == levels})
            if any(map(splits.is_filler, inner)):  # as with masks/ beside images/
                tries = [{"ignore": ",".join(f"{name}/*" for name in inner if not splits.is_filler(name))}, *tries]
            raise Unsettled(f"{tree.root} has no captions, and folders within folders, such as {deepest}.", tries)
        if levels:
            self.folder_level = self._reading.folder_level or 1
        return {folder: place.label(self._reading.folder_level or 1) for folder, place in places.items()}
