"""Earlier releases recorded a source whole, with any credential in it. Their records are redacted as they are read."""

from typing import Any

from dsclip.utils.redaction import PIPE, is_remote, public_name, without_secrets


def redacted(record: Any) -> Any:
    """A copy of JSON's values, such as a run's identity, its summary or a bad sample's row, with public names."""
    if isinstance(record, dict):
        return {key: redacted(value) for key, value in record.items()}
    if isinstance(record, list):
        return list(map(redacted, record))
    if not isinstance(record, str):
        return record
    before, pipe, command = record.partition(PIPE)
    if pipe and "://" not in before:  # nothing marks a command's end, so all that follows is hidden
        return before + public_name(pipe + command)
    is_one_url = is_remote(record) and " " not in record.partition("://")[0]
    return public_name(record) if is_one_url else without_secrets(record)


def redacted_row(row: dict[str, Any]) -> dict[str, Any]:
    """A line of an index's samples.jsonl. Its columns name a source too, if it came from packed shards."""
    public = row | {name: redacted(row[name]) for name in ("source", "cause", "detail") if name in row}
    columns = row.get("columns", {})
    if columns.keys() >= {"source", "key"}:
        public["columns"] = columns | {"source": redacted(columns["source"])}
    return public
