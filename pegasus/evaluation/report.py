"""One HTML page with scores, curves and examples, which loads nothing from anywhere."""

import base64
import hashlib
import importlib.resources
import json
from collections.abc import Sequence

import jinja2

from pegasus.evaluation import cases, names
from pegasus.evaluation.curves import Chart
from pegasus.evaluation.evaluator import Evaluation
from pegasus.text.display import printable


def render(title: str, evaluations: Sequence[Evaluation], charts: Sequence[Chart]) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["shown"] = lambda text: printable(text.replace("\r\n", "\n"))
    environment.filters["json"] = lambda value: json.dumps(value, indent=2, ensure_ascii=False)
    script = _part("report.js")
    return environment.from_string(_part("report.html")).render(
        title=title,
        evaluations=evaluations,
        charts=charts,
        names=names,
        longest_text=cases.LONGEST_TEXT,
        style=_part("report.css"),
        script=script,
        # The browser runs this script and no other, should escaping ever fail.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _part(name: str) -> str:
    return (importlib.resources.files(__package__) / "page" / name).read_text(encoding="utf-8")
