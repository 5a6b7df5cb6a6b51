"""Rows of Parquet and Arrow files, through `datasets`.

It is given builders, since `load_dataset` would report each use to a server.
"""

import glob
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import pyarrow
import pyarrow.dataset
import pyarrow.parquet
from datasets.packaged_modules.arrow.arrow import Arrow
from datasets.packaged_modules.parquet.parquet import Parquet

from ringflash.training.data.files.text import Rows

_BATCH_ROWS = 16  # A row can hold a million tokens.


def rows(path: Path, kind: str, is_needed: Callable[[str], bool]) -> Rows:
    """A column that is not needed is not loaded, and has the value `...` in each row."""
    try:
        with tempfile.TemporaryDirectory() as scratch:  # A builder locks a file in its cache.
            common = {"data_files": glob.escape(str(path.absolute())), "cache_dir": scratch}
            names, table = _parquet(path, is_needed, common) if kind == "parquet" else _arrow(common)
            features = {name: feature for name, feature in table.features.items() if is_needed(name)}
            unread, number = dict.fromkeys((name for name in names if name not in features), ...), 0
            for batch in table.with_format("arrow").iter(_BATCH_ROWS):
                for row in batch.select(list(features)).to_pylist():
                    number += 1
                    yield f"row {number}", unread | {k: _plain(v, features[k]) for k, v in row.items()}
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise ValueError(f"{path} cannot be read as {kind.title()}: {error}") from None


def _parquet(path: Path, is_needed: Callable[[str], bool], common: dict[str, str]) -> tuple[list[str], Any]:
    schema = pyarrow.parquet.read_schema(path)
    needed = [field for field in schema if is_needed(field.name)] or [schema.field(0)]
    builder = Parquet(
        features=datasets.Features.from_arrow_schema(pyarrow.schema(needed)),
        columns=[field.name for field in needed],
        batch_size=_BATCH_ROWS,
        fragment_scan_options=pyarrow.dataset.ParquetFragmentScanOptions(
            use_buffered_stream=True, buffer_size=1 << 20, pre_buffer=False
        ),
        **common,
    )
    return schema.names, builder.as_streaming_dataset("train")


def _arrow(common: dict[str, str]) -> tuple[list[str], Any]:
    table = Arrow(**common).as_streaming_dataset("train")
    return table.column_names, table


def _plain(value: Any, feature: Any) -> Any:
    """The value as it was before it was stored: a table gives each object the keys of all, as nulls."""
    if value is None:
        return None
    if isinstance(feature, dict):
        return {key: _plain(item, feature[key]) for key, item in value.items() if item is not None}
    if isinstance(feature, datasets.List | datasets.LargeList):
        inner = feature.feature
        return value if isinstance(inner, datasets.Value) else [_plain(item, inner) for item in value]
    return json.loads(value) if isinstance(feature, datasets.Json) else value
