"""Earlier releases recorded a source whole, with any credential in it. Their records are redacted as they are read."""

from typing import Any

from dsclip.utils.redaction import public_name, redacted_text


def redacted(record: Any) -> Any:
    """A copy of JSON's values, such as a run's identity, its summary or a bad sample's row, with public names."""
    if isinstance(record, dict):
        return {key: redacted(value) for key, value in record.items()}
    if isinstance(record, list):
        return list(map(redacted, record))
    if not isinstance(record, str):
        return record
    is_one_url = "://" in record and " " not in record.partition("://")[0]
    return public_name(record) if is_one_url else redacted_text(record)


def redacted_row(row: dict[str, Any]) -> dict[str, Any]:
    """A line of an index's samples.jsonl, with the public name of its source."""
    return redacted_columns(row | {name: redacted(row[name]) for name in ("source", "cause", "detail") if name in row})


def redacted_columns(row: dict[str, Any]) -> dict[str, Any]:
    """The same for its columns, in which a sample of `dsclip pack` names the source that it was packed from."""
    columns = row.get("columns", {})
    if not columns.keys() >= {"source", "key"}:
        return row
    return row | {"columns": columns | {"source": redacted(columns["source"])}}
