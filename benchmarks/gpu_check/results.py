"""The folder of results, which is complete up to the moment at which anything stops."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Results:
    """`results.jsonl` has an object on each line, and `results.txt` what was printed."""

    folder: Path

    def add(self, record: dict[str, Any], text: str) -> None:
        print(text, flush=True)
        for name, line in (("results.jsonl", json.dumps(record)), ("results.txt", text)):
            with (self.folder / name).open("a", encoding="utf-8") as file:
                file.write(line + "\n")

    def add_case(self, stage: str, case: str, verdict: str, detail: str, **more: Any) -> None:
        record = {"stage": stage, "case": case, "verdict": verdict, "detail": detail, **more}
        self.add(record, f"{verdict:9} {stage}: {case}  {detail}".rstrip().replace("\n", "\n    "))

    def cases(self) -> list[dict[str, Any]]:
        path = self.folder / "results.jsonl"
        records = map(json.loads, path.read_text("utf-8").splitlines() if path.exists() else ())
        return [record for record in records if "verdict" in record]

    def evidence(self, stage: str, case: str) -> Path:
        """A case writes here before it runs, so that a crash or a hang leaves it behind."""
        return self.folder / stage / case
