import pathlib

import pytest

from pegasus.data import sources
from pegasus.params.schema import Params
from tests.support import all_texts


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Returns a function that writes a file, and reads its pairs as training would."""
    monkeypatch.chdir(tmp_path)

    def read(name, content, **values):
        pathlib.Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        return all_texts(
            sources.open_source(name, Params(train_pattern=name, dev_share=0, **values))
        )

    return read
