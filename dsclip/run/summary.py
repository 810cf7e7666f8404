"""The lines that a run prints at its start and keeps in run.json."""

from dsclip.data.find.dataset import describe_reading
from dsclip.models.loading.starting_model import model_summary
from dsclip.run.custom_parts import name_of
from dsclip.run.spec import RunSpec
from dsclip.step.step import Step
from dsclip.utils.units import format_epochs, pluralize


def step_summary(spec: RunSpec, step: Step) -> dict[str, str]:
    """Returns the summary's lines about the model, the batch, the precision and the optimizer, by their labels."""
    settings = spec.settings
    micro_batch = settings.micro_batch or step.chunking.image_chunk
    accumulation_steps = settings.local_batch // micro_batch
    batch_description = (
        f"{settings.batch:,} = {micro_batch:,} micro batch x {accumulation_steps:,} accumulation steps "
        f"x {pluralize(settings.world, 'rank')} on {step.comm.device.type}"
    )
    precision_description = settings.describe()
    if step.chunking.image_checkpointing:
        precision_description += ", activation checkpointing"
    custom_loss_name = f"Python's {name_of(spec.parts.loss)}" if spec.parts.loss else ""
    lines = model_summary(spec.config, spec.model, spec.workload.parameters.trained, custom_loss_name)
    if spec.workload.original_clip:
        lines["loss"] = "the squared distance to the original text tower's embeddings"
    lines["batch"] = batch_description
    if spec.parts.augment:
        lines["augment"] = f"Python's {name_of(spec.parts.augment)}"
    return lines | spec.workload.summary() | {"precision": precision_description, "optimizer": spec.rule.describe()}


def data_summary(spec: RunSpec) -> dict[str, str]:
    """Returns the summary's lines about the data and the run's length, by their labels."""
    dataset, validation, samples_drawn = spec.training, spec.datasets.validation, spec.steps * spec.settings.batch
    lines = {"data": dataset.describe()}
    if len(dataset.sources) > 1:
        for number, (source, fraction) in enumerate(zip(dataset.sources, dataset.fractions(), strict=True), 1):
            epochs = float(samples_drawn * fraction / len(source))
            lines[f"source {number}"] = (
                f"{source.name}: {pluralize(len(source), 'sample')}, {float(fraction):.1%} of each batch, "
                f"each seen {epochs:,.2f} times"
            )
    given_sources = dataset.sources if spec.config.data.train else []  # Without that flag, the data is synthetic.
    for number, source in enumerate(given_sources, 1):
        suffix = f" {number}" if len(dataset.sources) > 1 else ""
        lines |= {name + suffix: text for name, text in describe_reading(source).items()}
    if left_out_description := dataset.leftovers().totals():
        lines["left out"] = left_out_description
    if validation:
        size_descriptions = (f"{pluralize(len(source), 'sample')} in {source.name}" for source in validation.sources)
        lines["validation"] = validation.describe() if len(validation.sources) == 1 else ", ".join(size_descriptions)
    if sentences := spec.datasets.sentences:
        lines["held out"] = ", ".join(f"{len(source):,} sentences in {source.name}" for source in sentences.sources)
    return lines | {"length": f"{pluralize(spec.steps, 'step')}, {format_epochs(samples_drawn / len(dataset))}"}
