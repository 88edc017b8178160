"""Paths, settings and small helpers that several test files use."""

import contextlib
import csv
import gzip
import importlib.metadata
import io
import itertools
import json
import os
import pathlib
import random
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

from pegasus import environment
from pegasus.__main__ import VERBS
from pegasus.backend import ops
from pegasus.data import infeed
from pegasus.data.packing import Example
from pegasus.params import estimator_utils, overrides, registry

ROOT = pathlib.Path(__file__).parent.parent
REFERENCE = ROOT / "tests/reference"
CASES = ROOT / "tests/cases"
CHECKPOINT = REFERENCE / "model.ckpt-1500"
DEV = f"jsonl:{REFERENCE}/dev.jsonl"
AESLC = ROOT.parent / "shared/data/aeslc"
needs_aeslc = pytest.mark.skipif(not AESLC.is_dir(), reason=f"the AESLC corpus is not at {AESLC}")
IS_TPU_BUILD = any(importlib.metadata.distributions(name="tensorflow-tpu"))
needs_xla = pytest.mark.skipif(IS_TPU_BUILD, reason="TensorFlow's TPU build has no XLA for a CPU")
with_and_without_xla = pytest.mark.parametrize("xla", [False, pytest.param(True, marks=needs_xla)])
needs_jax = pytest.mark.skipif(not environment.has_jax(), reason="JAX or Orbax is not installed")
JAX = pytest.param("jax", marks=needs_jax)
on_both_engines = pytest.mark.parametrize("engine", ["tensorflow", JAX])
# Every way to run a model on a CPU, as keywords of `cpu` and `decode`.
WAYS = [
    pytest.param({"xla": False}, id="tensorflow"),
    pytest.param({"xla": True}, id="xla", marks=needs_xla),
    pytest.param({"engine": "jax"}, id="jax", marks=needs_jax),
]
WITHOUT_TENSORFLOW = {"PYTHONPATH": f"{ROOT}/tests/without_tensorflow:{ROOT}"}
NO_ENGINE = {"PYTHONPATH": f"{ROOT}/tests/without_engines:{ROOT}"}

# The model of the reference checkpoint.
REFERENCE_VALUES = {
    "hidden_size": 32,
    "filter_size": 128,
    "num_heads": 4,
    "num_encoder_layers": 2,
    "num_decoder_layers": 2,
    "max_input_len": 48,
    "max_target_len": 16,
    "vocab_filename": str(REFERENCE / "vocab.model"),
    "train_pattern": f"tfrecord:{REFERENCE}/train.tfrecord",
    "learning_rate": 0.01,
}
# Half the layers trace in half the time.
TINY = {"num_encoder_layers": 1, "num_decoder_layers": 1}
# Texts that a careless reader gets wrong.
PAIRS = [('Café “Süd”, or "South"; open\n9-5 €', "NA"), ("null", "007"), ("tab\there", "=1+1")]
CHAT_ML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PEGASUS = [sys.executable, "-m", "pegasus"]


def override_string(**values):
    return overrides.join(REFERENCE_VALUES | values)


def reference_params(**values):
    return registry.get_params("aeslc_transformer")(override_string(**values))


def past_limits(params, **values):
    """Sets values that the limits refuse, to provoke at once what a long run may come to."""
    vars(params).update(values)
    return params


def make_estimator(model_dir, params, iterations_per_loop=1000, num_shards=1, **options):
    return estimator_utils.create_estimator(
        "", model_dir, False, iterations_per_loop, num_shards, params, **options
    )


def input_fn(params, parallelism=1):
    return infeed.get_input_fn(
        params.parser, params.train_pattern, "train", parallelism=parallelism
    )


def train(model_dir, params, max_steps, **options):
    make_estimator(model_dir, params, **options).train(input_fn(params), max_steps=max_steps)


def train_flags(model_dir, **values):
    return [
        "--params=aeslc_transformer",
        f"--param_overrides={override_string(**TINY | values)}",
        f"--model_dir={model_dir}",
    ]


def environment(**extra):
    """As a user's shell has it, without what importing the package has set in this process."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("TF_", "TPU_", "GCS_"))}
    return inherited | {"PYTHONPATH": str(ROOT)} | {k: str(v) for k, v in extra.items()}


# What a program says when it has been silent for some seconds.
_STATUS = re.compile(r"(?m)^(Still .*|Downloading .* MB\.|\w+ \d+/\d+(  ETA \S+)?)\n")


def run(*command, cwd=None, timeout=600, stdin="", keeps_status=False, **variables):
    """Leaves out the status lines, which come or not by the speed of the machine."""
    result = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=environment(**variables),
        input=stdin,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    if not keeps_status:
        result.stderr = _STATUS.sub("", result.stderr)
    return result


# What a process can choose only once: its devices, registered names, streams and log.
_NEEDS_A_PROCESS = re.compile(
    r"--(cpu_replicas|use_tpu|import_modules|verbosity|\w+_type|gpu_memory|.*/dev/)"
)


def pegasus(*arguments, cwd=None, stdin="", timeout=600, keeps_status=False, **variables):
    """Runs a verb as `run` would, but in this process unless it needs a new one."""
    verb, *flags = arguments = list(map(str, arguments))
    if variables or keeps_status or verb not in VERBS or any(map(_NEEDS_A_PROCESS.match, flags)):
        own = {"cwd": cwd, "stdin": stdin, "timeout": timeout, "keeps_status": keeps_status}
        return run(*PEGASUS, *arguments, **own, **variables)
    streams = {"stdin": io.BufferedReader(io.BytesIO(stdin.encode()))}
    streams |= {"stdout": io.BytesIO(), "stderr": io.BytesIO()}
    with pytest.MonkeyPatch.context() as patch, contextlib.chdir(cwd or "."):
        for name, stream in streams.items():
            patch.setattr(sys, name, io.TextIOWrapper(stream, "utf-8", write_through=True))
        status = importlib.import_module(f"pegasus.bin.{verb}").main(flags)
        output = [streams[name].getvalue().decode() for name in ("stdout", "stderr")]
    return subprocess.CompletedProcess(arguments, status, output[0], _STATUS.sub("", output[1]))


def examples(page, language):
    return re.findall(f"(?s)```{language}\n(.*?)```", (ROOT / "docs" / page).read_text())


def first_example(page, language):
    return examples(page, language)[0]


def run_example(page, cwd):
    return run_script(first_example(page, "sh"), cwd)


def run_script(commands, cwd):
    script = f'pegasus() {{ {shlex.join(PEGASUS)} "$@"; }}\n{commands}'
    result = run("bash", "-ec", script, cwd=cwd)
    assert result.returncode == 0, result.stderr
    return result


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def metrics(model_dir):
    return json_lines(model_dir / "metrics.jsonl")


def evaluations(model_dir):
    return json_lines(model_dir / "evaluations.jsonl")


def reference_json(name):
    return json.loads((REFERENCE / name).read_text())


def board(directory):
    """Returns TensorBoard's view of a directory, as {tag: {step: value}}."""
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
    from tensorboard.util.tensor_util import make_ndarray

    tags = {}
    for file in sorted(directory.glob("events.out.tfevents.*")):
        for event in EventFileLoader(str(file)).Load():
            for value in event.summary.value:
                tags.setdefault(value.tag, {})[event.step] = make_ndarray(value.tensor).item()
    return tags


def copy_checkpoint(directory, step=1500):
    directory.mkdir(exist_ok=True)
    for path in sorted(REFERENCE.glob("model.ckpt-1500.*")):  # The index comes last.
        partial = shutil.copyfile(path, directory / "partial")
        partial.rename(directory / path.name.replace("1500", str(step)))


def reference_run(directory, steps=(1500,), last_step=1500, **values):
    """Makes a run of ours around the reference checkpoint."""
    from pegasus import files
    from pegasus.checkpoints.run_directory import RunDirectory
    from pegasus.text.vocabulary import load_vocabulary

    params = reference_params(**{"dev_pattern": DEV, "test_pattern": DEV} | values)
    vocabulary = load_vocabulary(files.Path(params.vocab_filename), params)
    params.vocab_filename = "/moved/since/vocab.model"
    RunDirectory(files.Path(directory)).record(params, vocabulary, last_step)
    for step in steps:
        copy_checkpoint(directory, step)
    return directory


def assert_error(result, message, status=2):
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    assert re.search(f"(?m)^Error: .*{message}", result.stderr), result.stderr


def cpu(xla=None, **options):
    from pegasus.backend.engines import open_device
    from pegasus.backend.options import DeviceOptions

    return open_device(DeviceOptions(xla=xla, **options))


def computed(engine, function, *arguments):
    """Runs a function of `ops` on nests of arrays, and returns arrays."""
    if engine == "jax":
        from pegasus.backend.jax import jax

        return jax.tree.map(np.asarray, jax.jit(ops.using(engine)(function))(*arguments))
    from pegasus.backend import tf

    result = function(*tf.nest.map_structure(tf.convert_to_tensor, arguments))
    return tf.nest.map_structure(np.asarray, result)


def decode(model, weights, inputs, batch_size, xla=None, most_steps=1000, engine="auto", **values):
    from pegasus.backend.pool import DevicePool
    from pegasus.inference.decoders import decode_all, make_decoder
    from pegasus.inference.search import Search

    params, device = (
        reference_params(batch_size=batch_size, **values),
        cpu(xla, iterations_per_loop=most_steps, engine=engine),
    )
    traced = make_decoder(Search.from_params(model, params), device, params)
    outputs = decode_all(traced, DevicePool(device, weights), inputs, batch_size)
    return np.array([output.ids[0] for output in outputs])


@contextlib.contextmanager
def started(*arguments, **variables):
    options = {"stderr": subprocess.PIPE, "text": True, "env": environment(**variables)}
    # A shell's background job hands down an ignored SIGINT, and nohup an ignored SIGHUP.
    ignored = signal.SIGINT, signal.SIGHUP
    options["preexec_fn"] = lambda: [signal.signal(number, signal.SIG_DFL) for number in ignored]
    with subprocess.Popen([*PEGASUS, *arguments], stdout=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(process, text):
    assert any(text in line for line in process.stderr), text


def free_ports(count):
    """Neighbouring ones, below the range from which connections take theirs."""
    while True:
        first = random.SystemRandom().randrange(20_000, 30_000)
        with contextlib.suppress(OSError):
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
            return list(range(first, first + count))


def wait_for_port(port, process):
    while process.poll() is None:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)
    raise AssertionError("the server ended")


def up_to_eos(ids):
    ids = list(map(int, ids))
    return ids[: ids.index(1) + 1] if 1 in ids else ids


def saved_steps(model_dir):
    whole = [*model_dir.glob("model.ckpt-*.index"), *model_dir.glob("model.ckpt-*[0-9].orbax")]
    return sorted(int(path.stem.split("-")[1]) for path in whole)


def tensors(prefix):
    """As each library reads its own checkpoint."""
    if os.path.isdir(directory := f"{prefix}.orbax"):
        import orbax.checkpoint as ocp

        return ocp.PyTreeCheckpointer().restore(directory)
    from pegasus.backend import tf

    reader = tf.train.load_checkpoint(str(prefix))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def write_bundle(prefix, values):
    from pegasus.backend.tensorflow import checkpoints

    checkpoints.write(prefix, values)


def snapshot(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def write_jsonl(path, pairs):
    path.write_text("".join(json.dumps({"inputs": i, "targets": t}) + "\n" for i, t in pairs))
    return f"jsonl:{path}"


def table(pairs, delimiter=",", header=("text", "summary"), **options):
    text = io.StringIO(newline="")
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **options).writerows(
        [header, *pairs]
    )
    return text.getvalue()


def tf_example(**features):
    from pegasus.backend import tf

    example = tf.train.Example()
    for name, texts in features.items():
        example.features.feature[name].bytes_list.value.extend(texts)
    example.features.feature["number"].int64_list.value.append(7)
    return example.SerializeToString(deterministic=True)


def write_tfrecord(path, records, compression=""):
    from pegasus.backend import tf

    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            writer.write(record)
    return f"tfrecord:{path}"


def all_texts(source):
    return list(source.texts())


def unpadded(inputs, targets):
    return [Example(i[i > 0], t[t > 0]) for i, t in zip(inputs, targets, strict=True)]


def padded_rows(ids):
    """One example to a row, as the original lays a batch out."""
    from pegasus.models.interface import Rows

    segments = (ids > 0) * np.arange(1, len(ids) + 1)[:, None]
    positions = np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
    return Rows(*(np.array(array, np.int32) for array in (ids, segments, positions)))


def reference_vocabulary(encoder_type="sentencepiece_newline"):
    from pegasus.text.vocabulary import load_vocabulary

    return load_vocabulary(REFERENCE / "vocab.model", reference_params(encoder_type=encoder_type))


def reference_model():
    """Returns the model and weights of the reference checkpoint."""
    from pegasus.models.pegasus import Transformer

    model, saved = Transformer.from_params(reference_params(), 454), tensors(CHECKPOINT)
    return model, {name: saved[name] for name in model.weight_specs()}


def write_byte_level_bpe(directory):
    """Writes the vocab.json and merges.txt of a small vocabulary that is laid out as BART's."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = [*map(chr, shown), *(chr(256 + n) for n in range(256 - len(shown)))]
    merges = ["Ġ t", "h e", "Ġt he", "i n", "e r", "o n", "Ġ a", "r e", "Ġ b", "e n", "Ġt o"]
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *alphabet, *(m.replace(" ", "") for m in merges)]
    directory.mkdir(exist_ok=True)
    ids = {piece: id_ for id_, piece in enumerate([*pieces, "<mask>"])}
    (directory / "vocab.json").write_text(json.dumps(ids))
    (directory / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]))
    return directory


def write_chat_model(directory, template=CHAT_ML, **config):
    """Writes a small random Llama as transformers would. Ids 1 and 2 open and end a turn."""
    import safetensors.numpy

    from pegasus.models.architectures import build_model, converters
    from pegasus.params.schema import Params
    from pegasus.text.vocabulary import convert, tokenizer_json

    write_byte_level_bpe(directory)
    pieces = json.loads((directory / "vocab.json").read_text())
    tokenizer = convert.from_merges(pieces, (directory / "merges.txt").read_text())
    names = {"<s>": "<|end|>", "<pad>": "<|im_start|>", "</s>": "<|im_end|>", "<unk>": "<|x|>"}
    tokenizer["model"]["vocab"] = {
        names.get(p, p): id_ for p, id_ in pieces.items() if p != "<mask>"
    }
    tokenizer["added_tokens"] = [
        tokenizer_json.added_token(*each, True) for each in enumerate(names.values())
    ]
    sizes = {"hidden_size": 32, "filter_size": 48, "num_heads": 4, "num_kv_heads": 2}
    params = Params(
        model_name="llama", num_encoder_layers=0, num_decoder_layers=2, activation="silu", **sizes
    )
    num_ids, converter, rng = len(pieces), converters()["llama"], np.random.default_rng(0)
    tensors = {}
    for name, spec in build_model(params, num_ids).weight_specs().items():
        value = spec.initializer(rng, spec.shape)
        tensors[converter.names(params)[name]] = (
            value.T.copy() if name.endswith("kernel") else value
        )
    safetensors.numpy.save_file(
        converter.exported(params, tensors), directory / "model.safetensors"
    )
    ids = {"bos_token_id": 1, "eos_token_id": 0, "max_position_embeddings": 1024}
    records = {
        "tokenizer.json": tokenizer | {"post_processor": None},
        "tokenizer_config.json": {"chat_template": template, "bos_token": "<|im_start|>"},
        "config.json": converter.config(params, num_ids) | ids | config,
    }
    for name, record in records.items():
        (directory / name).write_text(json.dumps(record))
    return f"hf:{directory}"


def encoder(**values):
    from pegasus.data.tokenizing import ExampleEncoder

    return ExampleEncoder.from_params(reference_params(**values), reference_vocabulary())


def dev_pairs():
    return [(row["inputs"], row["targets"]) for row in json_lines(REFERENCE / "dev.jsonl")]


def aeslc_pairs(count):
    with gzip.open(AESLC / "validation.jsonl.gz") as lines:
        rows = map(json.loads, itertools.islice(lines, count))
        return [(row["inputs"].strip(), row["targets"].strip()) for row in rows]


def opened(model_dir, param_overrides=None, averaged=None, best=False):
    from pegasus.evaluation.selector import CheckpointSelector

    choice = CheckpointSelector(str(model_dir), None, param_overrides, best, averaged)
    return choice.open(choice.find())


def exported(trained, format_, output):
    from pegasus import files
    from pegasus.export.destination import Destination, export

    export(trained, format_, Destination(files.user_path(str(output)), "--output"))
    return output


def arrays(trained):
    return {name: np.asarray(weight) for name, weight in trained.weights.items()}


def card_code(path):
    """Returns the code of an export's card, which takes `path` and `texts` from its scope."""
    (code,) = re.findall(r"(?s)```python\n(.*?)```", (path / "README.md").read_text())
    return re.sub(r"(?m)^path, texts = .*", "", code)


def served(path, batches):
    """Runs a SavedModel's card on each batch, where this package cannot be imported."""
    script = f"""import json, sys
sys.modules["pegasus"] = None
path, batches = json.load(sys.stdin)
for texts in batches:
    exec({card_code(path)!r})
    print(json.dumps(summaries))"""
    result = run(sys.executable, "-I", "-c", script, stdin=json.dumps([str(path), batches]))
    assert result.returncode == 0, result.stderr
    return list(map(json.loads, result.stdout.splitlines()))


def in_ctranslate2(path, texts):
    """Runs the card's code where only its two libraries are. Returns summaries and input tokens."""
    python = ROOT / ".venv-ctranslate2/bin/python"
    if not python.exists():
        pytest.skip("there is no environment with CTranslate2 alone; `make test-peers` makes one")
    script = f"""import json, sys
path, texts = json.load(sys.stdin)
{card_code(path)}
print(json.dumps([summaries, batch]))"""
    result = run(python, "-I", "-c", script, stdin=json.dumps([str(path), texts]))
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def consumed(peer, format_, path, texts):
    """Returns the summaries that the card's code gives for an export."""
    if format_.startswith("ctranslate2"):
        return in_ctranslate2(path, texts)[0]
    return peer("example", code=card_code(path), path=path, texts=texts)


def encoded(trained, pairs):
    from pegasus.data.tokenizing import ExampleEncoder

    return list(
        itertools.starmap(ExampleEncoder.from_params(trained.params, trained.vocabulary), pairs)
    )


def forward(model, weights, inputs, targets, engine="tensorflow"):
    """Returns the logits of every target slot."""
    from pegasus.models.dropout import Dropout

    def logits(weights, inputs, targets):
        memory = model.encode(weights, inputs, Dropout())
        return model.logits(weights, model.decode(weights, memory, inputs, targets, Dropout()))

    return computed(engine, logits, weights, inputs, targets)


def logits(trained, examples, engine="tensorflow"):
    """Of all the target tokens, one after another. The examples are packed two to a row."""
    from pegasus.data import packing
    from pegasus.models.interface import Rows

    rows = [examples[at : at + 2] for at in range(0, len(examples), 2)]
    widths = (2 * max(len(example[side]) for example in examples) for side in (0, 1))
    inputs, targets = (Rows(*side) for side in packing.to_arrays(rows, len(rows), *widths))
    every = forward(trained.model, trained.weights, inputs, targets, engine)
    return every[targets.segments.ravel() > 0]


def gradients(step, weights, batches, pieces=1, engine="tensorflow"):
    """Returns the summed loss and gradients, with the same dropout key for each batch."""
    from pegasus.models.interface import Rows
    from pegasus.models.loss import Marks

    def of_all(weights, key, sides):
        return [step.gradients(weights, *own[:2], key, pieces, *own[2:]) for own in sides]

    sides = [
        (Rows(*inputs), Rows(*targets[:3]), *([Marks(*targets[3:])] if len(targets) > 3 else []))
        for inputs, targets in batches
    ]
    losses, each = zip(*computed(engine, of_all, weights, np.int32([1, 2]), sides), strict=True)
    return sum(losses)[0], {name: sum(own[name] for own in each) for name in each[0]}


def flat(arrays):
    return np.concatenate([np.ravel(array) for array in arrays.values()])
