"""Tries the options that might resolve an ambiguous source, and describes those that work for the user.

A source is one value of a flag such as --data.train, and its options follow its path, as in a.csv::caption=title.
"""

import itertools
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from dsclip.data.find import probing
from dsclip.data.find.classes import UnnamedLabels
from dsclip.data.find.dataset import SourceSpec
from dsclip.data.find.requests import SourceRequest
from dsclip.data.part import AmbiguousSource, Options
from dsclip.data.read.python_data import PythonData
from dsclip.data.sample import Sample
from dsclip.errors import UserError
from dsclip.utils.units import pluralize

MAX_ATTEMPTS, MAX_SHOWN = 24, 6
_TABLE_ADVICE = "Any layout can be given as a table with the columns image, caption or label, and perhaps split."
_SENTENCES_ADVICE = (
    "--data.source_text and --data.caption name two columns of a CSV, TSV, JSON or Parquet file, or give their numbers "
    "if it has no header.\nTo join two aligned text files: paste FIRST SECOND > pairs.tsv"
)
_PYTHON_DATA_ADVICE = (
    "Give only the rows and columns that you mean. data.image, data.caption and data.label can name the columns."
)

Resolve = Callable[[SourceRequest], SourceSpec]
"""Resolves a source on this rank alone, or raises `UserError`."""


def advice(
    request: SourceRequest, suggestions: Sequence[Options], resolve: Resolve, expects_sentences: bool = False
) -> str:
    """Returns the text that follows an ambiguous source's error: the values that the user could give in its place."""
    if isinstance(request.value, PythonData):  # which takes no options
        return _PYTHON_DATA_ADVICE
    working_options = describe_working_options(request, suggestions, resolve, include_unnamed=True)
    lines = list(itertools.islice(working_options, MAX_SHOWN))
    table_advice = _SENTENCES_ADVICE if expects_sentences else _TABLE_ADVICE
    if not lines:
        return table_advice
    for_other_values = ", and end its other values alike" if request.value_count > 1 else ""
    heading = f"If one of these is what you mean, give it in the source's place{for_other_values}:"
    return "\n".join([heading, *lines, table_advice])


def describe_working_options(
    request: SourceRequest, suggestions: Sequence[Options], resolve: Resolve, include_unnamed: bool = False
) -> Iterator[str]:
    """Tries the source with each suggestion, and yields a line of text for each that gives different samples.

    If a suggestion leaves the source ambiguous, the new suggestions are tried on top of it, depth first.
    `include_unnamed` also yields the options that fail only for lack of a file of class names.
    """
    stack = [_merge_options(request.options, suggestion) for suggestion in reversed(suggestions)]
    tried_options, seen_outcomes, options_lacking_names = [request.options], set(), []
    while stack and len(tried_options) <= MAX_ATTEMPTS:
        if (options := stack.pop()) in tried_options:
            continue
        tried_options.append(options)
        try:
            source = resolve(replace(request, options=options))
        except AmbiguousSource as error:
            lacks_only_names = isinstance(error, UnnamedLabels) and options.get("label") and not error.suggestions
            if include_unnamed and lacks_only_names:
                options_lacking_names.append(options | {"class_names": "FILE"})
            for suggestion in reversed(error.suggestions):
                overrides_an_option = not options.keys().isdisjoint(suggestion.keys() - {"ignore"})
                if not overrides_an_option:
                    stack.append(_merge_options(options, suggestion))
            continue
        except UserError:
            continue
        samples = list(probing.probe_samples(source.parts))
        # Two sets of options that give the same size and the same few samples count as one.
        outcome = (len(source), *((sample.checksum(), len(sample.captions)) for sample in samples))
        if samples and outcome not in seen_outcomes:
            seen_outcomes.add(outcome)
            value = shlex.quote(replace(source, options=options).as_flag_value())
            yield f"  {value}   ({pluralize(len(source), 'sample')}, {_describe_captions(source, samples[0])})"
    for options in options_lacking_names:
        value = shlex.quote(SourceSpec(name="", parts=[], location=request.value, options=options).as_flag_value())
        yield f"  {value}   (its labels are no words, so FILE must give their names)"


def _merge_options(options: Options, suggestion: Options) -> Options:
    """Returns the options with the suggestion applied. The patterns of `ignore` are joined, and not replaced."""
    patterns = []
    for option_set in (options, suggestion):
        if "ignore" in option_set:
            patterns += option_set["ignore"].split(",")
    ignore = ",".join(dict.fromkeys(patterns))
    return options | suggestion | ({"ignore": ignore} if ignore else {})


def _describe_captions(source: SourceSpec, sample: Sample) -> str:
    """Returns a phrase with a few of the source's classes or, if it has none, with one of the sample's captions."""
    if classes := source.classes:
        return f"{len(classes.names)} classes: {', '.join(classes.names[:3])}"
    return f"{pluralize(len(sample.captions), 'caption')} such as {sample.captions[0][:60]!r}"
