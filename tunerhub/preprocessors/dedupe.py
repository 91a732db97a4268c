"""A preprocessing plugin that removes repeated rows."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

from pydantic import Field

from tunerhub.data.rows import column_key
from tunerhub.errors import UserError, suggest
from tunerhub.preprocessors import cells
from tunerhub.preprocessors.base import PreprocessorPlugin

_GIVES_IMAGE = re.compile(r'"image[^"]*"\s*:|"type\\*"\s*:\s*\\*"image', re.IGNORECASE)
"""A key or a content part's type in a row's JSON, or in JSON that a cell holds as text."""


class Dedupe(PreprocessorPlugin):
    """Keep only the first of equal rows, over all the sources of a side."""

    cacheable = True
    only_removes_rows = True
    needs_all_rows = True

    class Options(PreprocessorPlugin.Options):
        columns: list[str] = Field(default_factory=list)
        """Compare only these columns. By default all are compared, except id, idx, index and uuid."""

    options: Options

    def edit_rows(self, rows: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        seen: set[bytes] = set()
        wanted = [column_key(column) for column in self.options.columns]
        for row in rows:
            values = {column_key(key): value for key, value in row.items()}
            lacking = next((column for column in wanted if column not in values), None)
            if lacking:
                raise UserError(f"dedupe.columns names {lacking!r}, which a row lacks. {suggest(lacking, values)}")
            compared = wanted or sorted(values.keys() - {"id", "idx", "index", "uuid"})
            text = cells.as_json({key: values[key] for key in compared})
            if _GIVES_IMAGE.search(text):  # The same path may be another file, beside another source.
                text += str(self.folder.absolute())
            digest = hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:16]
            if digest not in seen:
                seen.add(digest)
                yield row
