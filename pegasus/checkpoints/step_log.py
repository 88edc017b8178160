"""A file of a run with one JSON object a line, each of which has a step."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from pegasus import files


@dataclasses.dataclass(frozen=True)
class StepLog:
    path: files.Path

    def read(self) -> list[dict[str, Any]]:
        with files.reported(f"read {self.path}", "Check its permissions."):
            return [record for record in map(_parse, self._lines()) if record]

    def append(self, step: int, record: Mapping[str, Any]) -> None:
        files.append(self.path, json.dumps({"step": step, **record}).encode() + b"\n")

    def drop_after(self, step: int) -> None:
        """Steps after the restored one are about to be taken, and logged, again."""

        def stays(line: bytes) -> bool:
            record = _parse(line)
            # Any other line is not ours to remove, unless it is a last one that a kill cut short.
            return bool(record["step"] <= step) if record else line.endswith(b"\n")

        lines = self._lines()
        kept = [line.rstrip(b"\r\n") + b"\n" for line in lines if stays(line)]
        if kept != lines:
            files.write_atomically(self.path, b"".join(kept))

    def _lines(self) -> list[bytes]:
        content: bytes = self.path.read_bytes() if self.path.exists() else b""
        return content.splitlines(keepends=True)


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) and isinstance(record.get("step"), int) else None
