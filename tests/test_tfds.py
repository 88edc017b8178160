"""Through real TFDS, on small data sets that it writes here under the real names."""

import numpy as np
import pytest
import tensorflow_datasets as tfds

from pegasus.data.records import Document
from pegasus.data.sources import open_source
from pegasus.errors import UserError
from pegasus.params import registry
from pegasus.params.schema import Params
from tests.support import PEGASUS, TINY, all_texts, override_string, run, train_flags


def use_only(data_dir, patch):
    def offline(*_):
        raise ConnectionError("no route")

    patch.setattr(tfds.download.DownloadManager, "_download", offline)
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
        "billsum": ({"train": 100, "test": 9}, None),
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
        ("tfds:reddit_tifu/longest-train", "Check its config"),
        ("tfds:mnist-train", r"no well-known columns .*found: none"),
        ("tfds:billsum-train#body", r'no column "body" \(found: text, summary, title\)'),
        ("tfds:wikipedia/20230601.ab-train#text:title", "Apache Beam.*tfds build wikipedia/"),
        ("tfds:wikihow-train", "download by hand, into .*downloads/manual: .*wikihowAll.csv"),
    ],
)
def test_mistakes(builders, pattern, message):
    with pytest.raises(UserError, match=message):
        open_source(pattern)


def test_a_data_set_is_prepared_on_first_use_and_a_failure_is_explained(tmp_path, monkeypatch):
    use_only(tmp_path, monkeypatch)
    aeslc = tfds.builder_cls("aeslc")
    with pytest.raises(UserError, match=r"cannot prepare \"aeslc\": no route\. .*TFDS_DATA_DIR"):
        open_source("tfds:aeslc-train")
    rows = [(0, {"email_body": "a", "subject_line": "b"})]
    monkeypatch.setattr(aeslc, "_split_generators", lambda self, _: {"train": iter(rows)})
    assert all_texts(open_source("tfds:aeslc-train")) == [("a", "b")]


def test_tfds_train_examples_with_a_transformed_set(builders, tmp_path):
    flags = train_flags(tmp_path, train_pattern="tfds_transformed:billsum-train", num_epochs=2)
    result = run(*PEGASUS, "train", *flags, "--tfds_train_examples=20")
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


def test_pegasus_large_trains_on_its_own_corpus(builders, tmp_path):
    changes = override_string(
        **TINY, train_pattern="tfds_transformed:common_crawl-train", train_steps=1
    )
    flags = ["--params=pegasus_large", f"--param_overrides={changes}", f"--model_dir={tmp_path}"]
    result = run(*PEGASUS, "train", *flags, "--eval_every_steps=1")
    assert result.returncode == 0, result.stderr
    assert "Scored dev at step 1, 5 examples" in result.stderr
