"""Through real TFDS, on small data sets that it writes here under the real names."""

import hashlib
import http.server
import importlib.util
import io
import json
import re
import sys
import tarfile
import tempfile
import threading
import zipfile

import numpy as np
import pytest
import tensorflow_datasets as tfds
from tensorflow_datasets.core.download import downloader
from tensorflow_datasets.core.utils import gcs_utils

from pegasus.data.formats import Document
from pegasus.data.sources import open_source
from pegasus.data.sources import tfds as tfds_source
from pegasus.errors import Failure, UserError
from pegasus.params import registry
from pegasus.params.schema import Params
from tests import support
from tests.support import (
    AESLC,
    TINY,
    all_texts,
    needs_aeslc,
    override_string,
    snapshot,
    train_flags,
)

DOWNLOAD = tfds.download.DownloadManager._download
SIZES = {"train": 3, "validation": 2, "test": 1}


def use_only(data_dir, patch):
    def loopback_only(manager, resource):
        if not resource.url.startswith("http://127.0.0.1:"):
            raise ConnectionError("no route")
        return DOWNLOAD(manager, resource)

    patch.setattr(tfds.download.DownloadManager, "_download", loopback_only)
    patch.setattr(gcs_utils, "_is_gcs_disabled", True)  # Else a new builder asks Google's bucket.
    patch.setattr(tfds.core.constants, "DATA_DIR", str(data_dir))  # Read once, at import.
    patch.setenv("TFDS_DATA_DIR", str(data_dir))


def prepare(data_dir, base, sizes, config=None):
    """Prepares `base`'s features and keys with generated text, in three shards."""

    def split_generators(self, _):
        return {split: self._generate_examples(split) for split in sizes}

    def generate_examples(self, split):
        for n in range(sizes[split]):
            example = {
                name: f"{name} {split} {n}" if isinstance(feature, tfds.features.Text) else 0
                for name, feature in self.info.features.items()
            }
            if "density_bin" in example:
                example["density_bin"] = "abstractive" if n % 3 == 0 else "mixed"
            if "subject_line" in example and split != "train":
                example["subject_line"] += "\n"  # As the real builder leaves it.
            yield n, example

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(base, "_split_generators", split_generators)
        patch.setattr(base, "_generate_examples", generate_examples)
        builder = base(data_dir=data_dir, config=config)
        options = tfds.download.DownloadConfig(num_shards=3, try_download_gcs=False)
        builder.download_and_prepare(download_config=options)
    return builder


@pytest.fixture(scope="module")
def builders(tmp_path_factory):
    data_dir = tmp_path_factory.mktemp("tfds")
    wanted = {
        "aeslc": ({"train": 700, "validation": 9}, None),
        "billsum": ({"train": 100, "test": 9, "ca_test": 3}, None),
        "reddit_tifu": ({"train": 100}, "long"),
        "newsroom": ({"train": 600}, None),
        "c4": ({"train": 20, "validation": 10}, "en"),
        "wikipedia": ({"train": 200}, "20190301.en"),
    }
    with pytest.MonkeyPatch.context() as patch:
        use_only(data_dir, patch)
        yield {
            name: prepare(data_dir, tfds.builder_cls(name), *how) for name, how in wanted.items()
        }


def read_by_tfds(builder, split):
    in_file_order = tfds.ReadConfig(interleave_cycle_length=1)
    dataset = builder.as_dataset(split=split, as_supervised=True, read_config=in_file_order)
    return [(a.decode(), b.decode().removesuffix("\n")) for a, b in dataset.as_numpy_iterator()]


@pytest.mark.long
@pytest.mark.parametrize(
    ("pattern", "name", "split", "subset"),
    [
        ("tfds:aeslc-train", "aeslc", "train", slice(None)),
        ("tfds:aeslc:1.0.0-validation", "aeslc", "validation", slice(None)),
        ("tfds:aeslc-train-take_300", "aeslc", "train", slice(300)),
        ("tfds:aeslc-train-take_9999", "aeslc", "train", slice(None)),
        ("tfds:aeslc-train-shard_200", "aeslc", "train", slice(None, None, 200)),
        ("tfds:aeslc-train-take_50-shard_7", "aeslc", "train", slice(0, 350, 7)),
        ("tfds_transformed:billsum-train", "billsum", "train", slice(90)),
        ("tfds_transformed:billsum-validation-take_4", "billsum", "train", slice(90, 94)),
        ("tfds:billsum-ca_test-take_2", "billsum", "ca_test", slice(2)),
        ("billsum:billsum-test", "billsum", "test", slice(None)),
        ("tfds_transformed:reddit_tifu/long-train", "reddit_tifu", "train", slice(80)),
        ("tfds_transformed:reddit_tifu/long-validation", "reddit_tifu", "train", slice(80, 90)),
        ("tfds_transformed:reddit_tifu/long-test", "reddit_tifu", "train", slice(90, 100)),
    ],
)
def test_examples_are_those_that_tfds_reads(builders, pattern, name, split, subset):
    expected, source = read_by_tfds(builders[name], split)[subset], open_source(pattern)
    assert all_texts(source) == expected
    assert len(source) == len(expected)


def test_newsroom_is_filtered_before_it_is_cut(builders):
    rows = read_by_tfds(builders["newsroom"], "train")
    abstractive = [row for row in rows if int(row[0].split()[-1]) % 3 == 0]
    source = open_source("tfds_transformed:newsroom_abstractive-train-shard_2-take_70")
    assert all_texts(source) == abstractive[::2][:70]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("tfds:aeslk-train", 'Did you mean "aeslc"'),
        ("tfds:aeslc-test", "Use one of: train, validation"),
        ("tfds:wikiann/zh-yue", "as in wikiann/zh-yue-train"),
        ("tfds:wikiann/zh-yue-train#body", 'of TFDS "wikiann/zh-yue", no column "body"'),
        ("tfds:reddit_tifu/longest-train", "Check its config"),
        ("tfds:mnist-train", r"no well-known columns .*found: none"),
        ("tfds:billsum-train#body", r'no column "body" \(found: text, summary, title\)'),
        ("tfds:wikipedia/20190301.ab-train#text:title", "no longer .*as in wikipedia/20230601"),
    ],
)
def test_mistakes(builders, pattern, message):
    with pytest.raises(UserError, match=message):
        open_source(pattern)


@pytest.mark.long
def test_tfds_train_examples_with_a_transformed_set(builders, tmp_path):
    flags = train_flags(tmp_path, train_pattern="tfds_transformed:billsum-train", num_epochs=2)
    result = support.pegasus("train", *flags, "--tfds_train_examples=20")
    assert result.returncode == 0, result.stderr
    assert result.stderr.splitlines()[1].startswith("Training from step 0 to 5 on 20 examples")


@pytest.mark.usefixtures("builders")
def test_aeslc_references_lose_their_stray_line_feed():
    targets = [pair.targets for pair in open_source("tfds:aeslc-validation").texts()]
    assert sorted(targets) == [f"subject_line validation {n}" for n in range(9)]


def test_fields_by_name_and_a_list_of_sentences(builders, tmp_path, monkeypatch):
    assert all_texts(open_source("tfds:billsum-test#text:title"))[0].targets.startswith("title")
    use_only(tmp_path, monkeypatch)
    text = tfds.features.Text()
    features = {
        "post": {"sentences": tfds.features.Sequence(text)},
        "gist": text,
        "likes": np.int64,
    }
    tfds.dataset_builders.store_as_tfds_dataset(
        name="posts",
        version="1.0.0",
        features=tfds.features.FeaturesDict(features),
        split_datasets={
            "train": [(0, {"post": {"sentences": ["One.", "Two."]}, "gist": "1", "likes": 3})]
        },
        data_dir=tmp_path,
    )
    with pytest.raises(
        UserError, match=r"found: (gist, post/sentences|post/sentences, gist)\). Set input_field"
    ):
        open_source("tfds:posts-train")
    params = Params(input_field="post/sentences", target_field="gist")
    assert all_texts(open_source("tfds:posts-train", params)) == [("One. Two.", "1")]
    with pytest.raises(UserError, match="set target_lists=sentences"):
        open_source("tfds:posts-train#gist:post/sentences")


@pytest.mark.parametrize(
    ("name", "sizes"), [("common_crawl", [20, 5, 5]), ("wikipedia", [196, 2, 2])]
)
def test_the_splits_of_unlabelled_sets_share_nothing(builders, name, sizes):
    params = registry.get_params("pegasus_large")()
    splits = [
        all_texts(open_source(f"tfds_transformed:{name}-{split}", params))
        for split in ("train", "validation", "test")
    ]
    assert list(map(len, splits)) == sizes
    assert len({row for split in splits for row in split}) == sum(sizes)
    assert all(isinstance(row, Document) and row.inputs.startswith("text") for row in splits[0])


def test_a_labelled_set_as_documents_and_c4_without_a_transform(builders):
    params = registry.get_params("pegasus_small")()
    patterns = ["tfds:aeslc-train", "tfds:aeslc-train#email_body", "tfds:c4/en-train"]
    rows = [next(open_source(pattern, params).texts()) for pattern in patterns]
    assert [isinstance(row, Document) for row in rows] == [False, True, True]
    with pytest.raises(UserError, match="pegasus_small"):
        open_source("tfds_transformed:common_crawl-train")


@pytest.mark.long
def test_pegasus_large_trains_on_its_own_corpus(builders, tmp_path):
    changes = override_string(
        **TINY, train_pattern="tfds_transformed:common_crawl-train", train_steps=1
    )
    flags = ["--params=pegasus_large", f"--param_overrides={changes}", f"--model_dir={tmp_path}"]
    result = support.pegasus("train", *flags, "--eval_every_steps=1")
    assert result.returncode == 0, result.stderr
    assert "Scored dev at step 1, 5 examples" in result.stderr


@pytest.fixture
def data_dir(tmp_path, monkeypatch):
    use_only(tmp_path / "tfds", monkeypatch)
    monkeypatch.setattr(tfds_source, "_AESLC_SIZES", SIZES)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    return tmp_path / "tfds"


class Pages(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        body = self.server.pages.get(self.path)
        self.send_response(200 if body else 404)
        if body and body.startswith(b"PK"):
            self.send_header("Content-Disposition", "attachment; filename=archive.zip")
        self.end_headers()
        self.wfile.write(body or b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def server(data_dir, monkeypatch):
    """Serves `pages` to the real builders, which expect of it the checksums that TFDS pins."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Pages) as server:
        server.pages, server.asked = {}, []
        for name in ("aeslc", "billsum"):
            builder, url = tfds.builder_cls(name), f"http://127.0.0.1:{server.server_port}/{name}"
            module = sys.modules[builder.__module__]
            monkeypatch.setitem(builder.url_infos, url, builder.url_infos[module._URL])
            monkeypatch.setattr(module, "_URL", url)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def zipped(texts):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, text in texts.items():
            archive.writestr(name, text)
    return stream.getvalue()


def aeslc_zip(train=3, dev=2, test=1):
    texts = {}
    for split, size in {"train": train, "dev": dev, "test": test}.items():
        for n in range(size):
            others = "" if split == "train" else "\n\n@ann0\nAnother\n"
            name = f"AESLC-master/enron_subject_line/{split}/inbox_{n}.subject"
            texts[name] = f"Body {n}\n\n@subject\n{split} {n}{others}"
    return zipped(texts)


def billsum_zip():
    row = json.dumps({"bill_id": 1, "external_id": 1, "text": "a", "summary": "b", "title": "c"})
    parts = ("us_train", "us_test", "ca_test")
    return zipped({f"{part}_data_final_OFFICIAL.jsonl": row for part in parts})


def test_aeslc_is_downloaded_once_despite_its_stale_checksum(server, data_dir):
    server.pages["/aeslc"] = aeslc_zip()
    with pytest.raises(Exception, match="wrong checksum"):  # And TFDS now remembers that one.
        tfds.builder("aeslc").download_and_prepare()
    server.asked.clear()
    rows = all_texts(open_source("tfds:aeslc-validation"))
    assert sorted(rows) == [("Body 0\n", "dev 0"), ("Body 1\n", "dev 1")]
    assert {split: len(open_source(f"tfds:aeslc-{split}")) for split in SIZES} == SIZES
    assert server.asked == ["/aeslc"]


@pytest.mark.parametrize(
    ("archive", "cause"),
    [
        (aeslc_zip(train=2), "has 2 train, 2 validation, 1 test examples, and .* has 3 train, 2 "),
        (aeslc_zip(test=2), "has 3 train, 2 validation, 2 test examples"),
        (aeslc_zip(dev=0), "No examples"),
        (aeslc_zip()[:200], "not a zip file"),
        (b"<html>Sign in to this network</html>", "No examples"),
        (None, "404"),
    ],
    ids=["fewer", "more", "no split", "cut", "a page", "gone"],
)
def test_a_bad_aeslc_download_leaves_nothing_behind(server, tmp_path, archive, cause):
    server.pages["/aeslc"] = archive
    with pytest.raises(UserError, match=f"{cause}.*run again.*AESLC-master.zip.*TFDS_DATA_DIR"):
        open_source("tfds:aeslc-train")
    assert not snapshot(tmp_path)
    server.pages["/aeslc"] = aeslc_zip()
    assert len(open_source("tfds:aeslc-train")) == 3


def test_an_aeslc_archive_saved_by_hand_is_checked_and_kept(server, data_dir):
    archive = data_dir / "downloads/manual/AESLC-master.zip"
    archive.parent.mkdir(parents=True)
    archive.write_bytes(aeslc_zip(train=1))
    with pytest.raises(UserError, match=r"has 1 train.*Replace .*AESLC-master\.zip"):
        open_source("tfds:aeslc-train")
    assert list(snapshot(data_dir)) == [archive]
    archive.write_bytes(aeslc_zip())
    assert len(open_source("tfds:aeslc-train")) == 3
    assert not server.asked


def test_a_prepared_aeslc_of_other_sizes_is_used_as_it_is(data_dir):
    prepare(data_dir, tfds.builder_cls("aeslc"), {"train": 5})
    before = snapshot(data_dir)
    assert len(open_source("tfds:aeslc-train")) == 5
    assert snapshot(data_dir) == before


@needs_aeslc
def test_the_expected_sizes_are_those_of_the_real_aeslc():
    with tarfile.open(AESLC / "tfds.tar.gz") as archive:
        splits = json.load(archive.extractfile("aeslc/1.0.0/dataset_info.json"))["splits"]
    sizes = {split["name"]: sum(map(int, split["shardLengths"])) for split in splits}
    assert sizes == tfds_source._AESLC_SIZES


def test_other_sets_keep_their_checksums(server):
    server.pages["/billsum"] = billsum_zip()
    with pytest.raises(UserError, match=r"wrong checksum\. .*Delete it and run again"):
        open_source("tfds:billsum-train")


def test_a_set_on_google_drive_gets_past_the_confirmation_page(server, monkeypatch):
    archive, url = billsum_zip(), f"http://127.0.0.1:{server.server_port}/billsum"
    pinned = tfds.download.checksums.UrlInfo(
        size=len(archive), checksum=hashlib.sha256(archive).hexdigest(), filename="archive.zip"
    )
    monkeypatch.setitem(tfds.builder_cls("billsum").url_infos, url, pinned)
    monkeypatch.setattr(downloader, "_DRIVE_URL", re.compile(re.escape(url)))
    server.pages["/billsum"] = b'<form action="/file"><input name="confirm" value="t"></form>'
    server.pages["/file?confirm=t"] = archive
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "bs4", None)
        with pytest.raises(UserError, match=r"bs4.*Install the package"):
            open_source("tfds:billsum-train")
    assert all_texts(open_source("tfds:billsum-train")) == [("a", "b")]


def test_googles_bucket_is_not_asked_for_a_copy(server, monkeypatch):
    monkeypatch.setattr(gcs_utils, "is_dataset_on_gcs", pytest.fail)
    server.pages["/aeslc"] = aeslc_zip()
    assert len(open_source("tfds:aeslc-train")) == 3


def test_a_failed_download_is_explained(data_dir):
    with pytest.raises(Failure, match=r'"billsum": no route\. .*run again.*TFDS_DATA_DIR'):
        open_source("tfds:billsum-train")
    with pytest.raises(Failure, match=r"by hand, into .*downloads/manual: .*wikihowAll\.csv"):
        open_source("tfds:wikihow-train")


def test_a_directory_in_the_way_is_named_and_kept(data_dir):
    stray = data_dir / "aeslc/1.0.0/notes.txt"
    stray.parent.mkdir(parents=True)
    stray.touch()
    with pytest.raises(UserError, match=r"1\.0\.0 exists .*Move that directory away"):
        open_source("tfds:aeslc-train")
    assert stray.exists()


@pytest.mark.parametrize(
    ("name", "installed", "packages"),
    [
        ("big_patent", [], "apache-beam nltk==0 && python -m nltk.downloader -d .* words"),
        ("c4/en", [], "apache-beam langdetect tldextract nltk==0"),
        ("wikipedia/20230601.ab", [], "apache-beam mwparserfromhell mwxml"),
        ("wikipedia/20230601.ab", ["apache_beam", "mwxml"], "mwparserfromhell"),
    ],
)
def test_a_beam_set_names_all_that_it_lacks(data_dir, monkeypatch, name, installed, packages):
    builder = tfds.builder(name)
    monkeypatch.setattr(tfds_source, "_OLD_NLTK", "0")  # Whichever is installed.
    monkeypatch.setattr(importlib.util, "find_spec", lambda module: module in installed)
    with pytest.raises(UserError, match=f"Apache Beam.*`pip install {packages}`"):
        tfds_source._prepare(name, builder)


def test_a_set_in_another_format_is_prepared_anew_elsewhere(server, data_dir, monkeypatch):
    server.pages["/aeslc"] = aeslc_zip()
    with monkeypatch.context() as patch:
        rows = [(0, {"email_body": "a", "subject_line": "b"})]
        patch.setattr(tfds.builder_cls("aeslc"), "_split_generators", lambda *_: {"train": rows})
        tfds.builder("aeslc").download_and_prepare(file_format="parquet")
    with pytest.raises(UserError, match=r"stored as parquet.*TFDS_DATA_DIR to another directory"):
        open_source("tfds:aeslc-train")
    use_only(data_dir / "other", monkeypatch)
    assert len(open_source("tfds:aeslc-train")) == 3
