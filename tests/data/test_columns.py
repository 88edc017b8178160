"""Files that were made for chat models, and the names of TFDS's configs and splits."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pegasus.data import sources
from pegasus.data.sources import patterns
from pegasus.errors import UserError
from tests.data.test_published_files import inputs, lines, texts
from tests.support import CASES, json_lines, table

ANSWERED, CHATS = CASES / "answer_in_input.jsonl", CASES / "chat_messages.jsonl"
SAID = [
    ("The van was repaired and can be collected.", "Van ready."),
    ("The east lift is broken until Friday.", "Lift broken."),
]


def test_a_column_that_ends_with_the_answer_is_not_taken_for_the_input(read):
    with pytest.raises(UserError, match=r'column "text" ends with the target "output".*input_f'):
        texts(ANSWERED, target_field="output")
    assert texts(ANSWERED, input_field="input", target_field="output")[0].inputs.endswith("yard.")
    assert len(texts(ANSWERED, input_field="text", target_field="output")) == 3
    rows = [(text, target, f"[INST] {text} [/INST] {target} </s>\n") for text, target in SAID] * 99
    with pytest.raises(UserError, match='column "text" ends with the target "summary"'):
        read("x.csv", table(rows, header=("dialogue", "summary", "text")))


def test_a_name_matches_however_its_accents_are_stored(read):
    assert read("x.csv", "text,re\u0301sume\u0301\na,b", target_field="Résumé") == [("a", "b")]


def test_some_targets_may_end_their_inputs(read):
    pairs = [*SAID, ("We met. The pool opens in May.", "The pool opens in May.")]
    assert read("x.csv", table(pairs)) == pairs


def test_a_chat_gives_the_users_text_and_the_assistants(tmp_path):
    rows = json_lines(CHATS)
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "x.parquet")
    names = {"user": "Human ", "assistant": "gpt", "system": "system"}
    share_gpt = [
        {"conversations": [{"from": names[t["role"]], "value": t["content"]} for t in turns]}
        for turns in (row["messages"] for row in rows)
    ]
    (tmp_path / "x.json").write_text(json.dumps(share_gpt))
    for path in (CHATS, tmp_path / "x.parquet", tmp_path / "x.json"):
        assert texts(path) == SAID
        assert inputs(path) == [text for text, _ in SAID]
    template = "{messages.system} {messages.user}"
    first = texts(CHATS, input_template=template, target_field="messages.assistant")[0]
    assert first == (f"Write one line. {SAID[0][0]}", SAID[0][1])


def test_longer_and_unanswered_chats(read):
    parts = [{"type": "image"}, {"type": "text", "text": "a"}]
    turns = [("user", parts), ("assistant", "b"), ("user", "Shorter."), ("assistant", "c")]
    rows = [
        {"messages": [{"role": role, "content": text} for role, text in turns[:count]]}
        for count in (1, 2, 4)
    ]
    assert read("x.jsonl", lines(rows)) == [
        ("a", "b"),
        ("user: a\nassistant: b\nuser: Shorter.", "c"),
    ]
    assert next(sources.open_inputs("x.jsonl").texts()).inputs == "a"
    with pytest.raises(UserError, match="no well-known columns"):
        read("x.jsonl", lines(row | {"summary": "d"} for row in rows))


def test_a_system_prompt_is_not_taken_by_its_position():
    with pytest.raises(UserError, match=r"line 1: .* is a system prompt.*messages\.user"):
        texts(CHATS, input_field="messages.0.content", target_field="messages.1.content")


@pytest.mark.parametrize(
    ("pattern", "dataset", "split", "take"),
    [
        ("tfds:wikiann/zh-yue-train", "wikiann/zh-yue", "train", None),
        ("tfds:wiki/zh-min-nan:1.0.0-dev-take_5", "wiki/zh-min-nan:1.0.0", "dev", 5),
        ("tfds:billsum-ca_test-shard_2-take_5", "billsum", "ca_test", 5),
        ("tfds:a/b-fold_1", "a/b", "fold_1", None),
        ("tfds:a-test-iid", "a", "test-iid", None),
        ("tfds:a/b-c:1.*.*-test-iid", "a/b-c:1.*.*", "test-iid", None),
        ("tfds_transformed:billsum-ca_test", "billsum", "ca_test", None),
        ("tfds_transformed:wikipedia/1.zh-yue-test", "wikipedia/1.zh-yue", "train[99%:]", None),
    ],
)
def test_any_config_and_split_of_tfds_can_be_named(pattern, dataset, split, take):
    parsed = patterns.parse(pattern)
    assert (parsed.dataset, parsed.split, parsed.take) == (dataset, split, take)
