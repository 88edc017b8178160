"""A hub that fails is not a hub without the file."""

import json
import time
import types

import pytest
from huggingface_hub import constants, hf_api, utils
from huggingface_hub.utils._xet_progress_reporting import XetDownloadProgressReporter

from pegasus import terminal
from pegasus.checkpoints import hub
from pegasus.errors import Outage, UserError
from tests import mock_hub

NAME, SETTINGS = "hf:owner/tiny", "generation_config.json"
BUSY = 429, "", "Slow down."


@pytest.fixture
def errors(tmp_path, monkeypatch):
    """Points this process at a mock hub, and returns the errors that the mock gives."""
    (model := tmp_path / "model").mkdir()
    (model / "config.json").write_text("{}")
    (model / "model.safetensors").write_text("weights")
    (model / SETTINGS).write_text(json.dumps({"num_beams": 4}))
    errors = {}
    with mock_hub.serving(model, "owner/tiny", tmp_path, errors) as (variables, _):
        url = variables["HF_ENDPOINT"]
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(time, "sleep", lambda _: None)  # Between the library's retries.
        utils.close_session()  # It has read the proxy settings.
        yield errors
    utils.close_session()


@pytest.fixture(params=["busy", "offline"])
def fail(request, errors, monkeypatch):
    if request.param == "busy":
        return lambda: errors.update({"/": BUSY})
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def test_a_file_that_was_never_fetched_still_exists(fail):
    hub.open_repository(NAME).fetch("model.safetensors")
    fail()
    repository = hub.open_repository(NAME)
    assert repository.read("model.safetensors") == b"weights"
    assert (repository.revision, repository.json("absent.json")) == (mock_hub.COMMIT, {})
    with pytest.raises(Outage, match=f"Cannot download {SETTINGS}"):
        repository.json(SETTINGS)


def test_a_cache_without_the_list_of_files_is_not_the_model(fail):
    for name in ("config.json", "model.safetensors"):
        hf_api.api.hf_hub_download("owner/tiny", name)
    fail()
    with pytest.raises(Outage, match=r"the list of files.*(429|offline mode)"):
        hub.open_repository(NAME).json(SETTINGS)


def test_a_whole_cache_serves(fail):
    assert hub.open_repository(NAME).json(SETTINGS) == {"num_beams": 4}
    fail()
    for location in (NAME, f"{NAME}@{mock_hub.COMMIT}"):
        assert hub.open_repository(location).json(SETTINGS) == {"num_beams": 4}


def test_a_listing_that_fails_loses_no_file(errors):
    for name in ("config.json", "model.safetensors"):
        hf_api.api.hf_hub_download("owner/tiny", name)
    errors["/tree/"] = BUSY
    assert hub.open_repository(NAME).json(SETTINGS) == {"num_beams": 4}


def test_the_hub_explains_a_refusal(errors):
    with pytest.raises(UserError, match="Invalid rev id: v9"):
        hub.open_repository(f"{NAME}@v9")
    errors["/resolve/"] = 403, "GatedRepo", "You are not in the authorized list."
    with pytest.raises(UserError, match=r"gated repo.*not in the authorized list.*HF_TOKEN"):
        hub.open_repository(NAME)


def test_a_refusal_of_one_file_is_not_its_absence(errors):
    repository = hub.open_repository(NAME)
    errors[SETTINGS] = BUSY
    with pytest.raises(Outage, match=f"Cannot download {SETTINGS}.*429"):
        repository.json(SETTINGS)


def test_the_bar_takes_the_name_that_the_library_gives_its_own():
    with hub._download_shown("it", utils.tqdm) as bar, bar(total=8e6, name="http_get") as shown:
        shown.update(3e6)
        assert terminal.status() == "Downloading it: 3 of 8 MB."


def test_the_status_counts_each_byte_of_xet_once():
    report = types.SimpleNamespace(
        total_bytes=8e6,
        total_bytes_completed=5e6,
        total_transfer_bytes_completed=6e6,
        total_bytes_completion_rate=1,
        total_transfer_bytes_completion_rate=1,
    )
    options = {"reconstruction_desc": "", "total": 8e6, "log_level": 0, "name": "xet_get"}
    with (
        hub._download_shown("it", utils.tqdm) as bar,
        XetDownloadProgressReporter(tqdm_class=bar, **options) as reporter,
    ):
        reporter.update_progress(report)
        assert terminal.status() == "Downloading it: 5 of 8 MB."
