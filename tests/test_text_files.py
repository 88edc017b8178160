"""Decoding, in flag files and for a run that goes on."""

import json

import pytest

from pegasus import text_files
from pegasus.bin import _program
from pegasus.errors import UserError
from tests import support


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_mark_or_the_name_decides(line_end):
    text = f"plain{line_end}Zażółć"
    for encoding in ("utf-8-sig", "utf-16", "cp1250"):
        assert text_files.decode(text.encode(encoding), "x", "cp1250") == "plain\nZażółć"
    with pytest.raises(UserError, match=r"^x, line 2: not UTF-8 text.*text_encoding=cp1252"):
        text_files.decode(text.encode("cp1250"), "x")


def test_flag_files_as_windows_saves_them(tmp_path):
    (tmp_path / "outer").write_bytes(
        "--params=small\r\n# Café\r\n--flagfile=inner".encode("utf-16")
    )
    (tmp_path / "inner").write_bytes("--param_overrides=input_field=Treść \n".encode("utf-8-sig"))
    command = [*support.PEGASUS, "params", "--flagfile", "outer"]
    assert "input_field=Treść" in support.run(*command, cwd=tmp_path).stdout
    (tmp_path / "inner").write_bytes("\n--param_overrides=input_field=Treść".encode("cp1250"))
    support.assert_error(support.run(*command, cwd=tmp_path), "inner, line 2: not UTF-8 text")


def test_flag_files_that_cannot_be_read(tmp_path):
    (tmp_path / "a").write_text(f"--flagfile={tmp_path}/a")
    for name, message in [("a", "includes itself"), ("b", "Cannot read --flagfile")]:
        with pytest.raises(UserError, match=message):
            list(_program._expanded([f"--flagfile={tmp_path / name}"]))


@pytest.mark.long
def test_a_run_whose_encoding_was_guessed_goes_on_once_it_is_named(tmp_path):
    (tmp_path / "a.csv").write_bytes(support.table(support.PAIRS * 4).encode("cp1252"))
    values = {"train_pattern": str(tmp_path / "a.csv"), **support.TINY}
    named, run = support.reference_params(**values, text_encoding="cp1252"), tmp_path / "run"
    support.train(run, named, 1)
    record = json.loads((run / "run.json").read_text())
    record["format_version"], record["params"]["text_encoding"] = 2, ""
    (run / "run.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match="text_encoding=cp1252"):
        support.train(run, support.reference_params(**values), 2)
    support.train(run, named, 2)
    assert support.saved_steps(run)[-1] == 2
