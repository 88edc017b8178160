"""Users' text stays text on every page and terminal, and the report works in a browser."""

import html.parser
import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard import plugin_util

from pegasus import terminal
from pegasus.evaluation.outputs import _markdown
from pegasus.evaluation.report import _chart
from pegasus.evaluation.scoring import ScoredExample
from pegasus.inference.predictor import Prediction
from tests import support
from tests.support import run

MARKUP = "</div></td><script>document.title='x'</script><img src=x> &amp; {{ 7 * 7 }} **b**\n# h"


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.elements, self.texts, self._in_text = [], [], False
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        self._in_text = ("class", "text") in attributes
        self.texts += [""] * self._in_text

    def handle_endtag(self, tag):
        self._in_text = False

    def handle_data(self, data):
        if self._in_text:
            self.texts[-1] += data

    def all(self, tag):
        return [attributes for name, attributes in self.elements if name == tag]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    model_dir = support.reference_run(directory / "<img src=y>")
    (model_dir / "metrics.jsonl").write_text(
        "".join(
            f'{{"step": {step}, "loss": {9 / step}, "learning_rate": 0.01}}\n'
            for step in range(1, 1500)
        )
        + 'null\n{"step": 1500, "loss": NaN}\n'
    )
    rows = [row.values() for row in support.json_lines(support.REFERENCE / "dev.jsonl")]
    pattern = support.write_jsonl(directory / "<b>", [*rows, *rows, (MARKUP + "\x1b[2J", MARKUP)])
    flags = [f"--model_dir={model_dir}", f"--eval_sets=mine={pattern}", "--report=report.html"]
    result = support.pegasus("evaluate", *flags, cwd=directory)
    assert result.returncode == 0, result.stderr
    return directory / "report.html"


@pytest.mark.long
def test_the_page_holds_text_as_text_and_loads_nothing(report):
    page = Page(report.read_text())
    assert len(page.texts) == 3 * 65
    assert {MARKUP, MARKUP + "\\x1b[2J"} < set(page.texts)
    assert (len(page.all("script")), page.all("img"), page.all("link")) == (1, [], [])
    assert not [a for _, a in page.elements if "src" in a or a.get("href", "#")[0] != "#"]
    assert [len(line["points"].split()) for line in page.all("polyline")] == [1, 400, 400]


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_a_browser_runs_our_script_and_no_other(report, tmp_path):
    flags = ["--headless", "--disable-gpu", "--no-first-run", f"--user-data-dir={tmp_path}"]
    flags += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", *["--no-sandbox"] * (os.geteuid() == 0)]
    shown = run("chromium", *flags, "--dump-dom", report.as_uri()).stdout
    assert "<output>50 of 65 shown</output>" in shown
    assert "<title>Evaluation of" in shown
    assert MARKUP in Page(shown).texts  # Among the worst, which come first.


markup = st.lists(st.sampled_from([*"\n\r\t `*#>-[]()|", "<b>", "```", "    ", "a", "http://a.b"]))


@given(markup.map("".join))
def test_tensorboard_shows_samples_as_text(text):
    source = _markdown(ScoredExample(0, text, MARKUP, Prediction(text, False, False), {}))
    rendered = Page(plugin_util.markdown_to_safe_html(source))
    assert {tag for tag, _ in rendered.elements} <= {"p", "strong", "pre", "code"}
    assert len(rendered.all("strong")) == 3


@given(st.text(st.characters(max_codepoint=0xFF)))
def test_a_terminal_gets_no_control_characters(text):
    assert not set(terminal.one_line(text)) & set(map(chr, [*range(32), *range(127, 160)]))


values = st.floats(-1e12, 1e12).map(lambda value: round(value, 12))


@given(st.dictionaries(st.integers(0, 10**7), values, min_size=2))
def test_every_point_lies_within_its_chart(series):
    chart = _chart("", {"": series})
    assert all(len(axis.ticks) <= 8 for axis in (chart.x, chart.y))
    for step, value in chart.lines[""]:
        assert -1e-6 <= chart.x.place(step) <= 1 + 1e-6
        assert -1e-6 <= chart.y.place(value) <= 1 + 1e-6
