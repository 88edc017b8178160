"""A real server on loopback, with the reference checkpoint."""

import contextlib
import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import hypothesis
import pytest
from huggingface_hub import InferenceClient
from hypothesis import strategies

import pegasus
from pegasus.serving import batching, protocol
from tests import support
from tests.serving.client import answer, ask, metric, sent, serving, summaries
from tests.support import assert_error, opened, reference_run

pytest.importorskip("uvicorn", reason="the extra `serve` is not installed")

TEXTS = [text for text, _ in support.dev_pairs()]
KEY = "a-key-for-these-tests"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return reference_run(tmp_path_factory.mktemp("served") / "run")


@pytest.fixture(scope="module")
def model(run):
    return pegasus.load(run)


@pytest.fixture(scope="module")
def port(run):
    with serving(run) as process:
        yield process.port


@pytest.mark.long
def test_the_hubs_client(port, model, capsys):
    exec(support.first_example("serving.md", "python").replace("8000", str(port)), {})
    assert capsys.readouterr().out == model.summarize("The library is closed on Monday.") + "\n"
    client = InferenceClient(model=f"http://127.0.0.1:{port}")
    found = client.summarization(TEXTS[0], generate_parameters={"num_beams": 2, "max_length": 4})
    expected = model.summarize(TEXTS[0], beam_size=2, max_decode_len=3)
    assert found.summary_text == expected != model.summarize(TEXTS[0])


@pytest.mark.long
def test_concurrent_requests_share_batches_and_get_their_own_summaries(port, model):
    before = metric(port, "batch_size_count")
    with ThreadPoolExecutor(16) as clients:
        found = clients.map(lambda text: summaries(ask(port, {"inputs": text}))[0], TEXTS * 2)
        assert list(found) == model.summarize(TEXTS * 2)
    assert metric(port, "batch_size_count") - before < 2 * len(TEXTS)


@pytest.mark.long
def test_lists_and_cut_inputs(port, model):
    texts = ["Budget", " ", "long " * 100]
    reply = ask(port, {"inputs": texts, "parameters": None, "options": {"use_cache": False}})
    assert summaries(reply) == model.summarize(texts)
    assert [each["input_truncated"] for each in reply[1]] == [False, False, True]
    assert ask(port, {"inputs": []}) == (200, [])
    status, error = ask(port, {"inputs": texts, "parameters": {"truncation": "do_not_truncate"}})
    assert (status, error["error"][:15]) == (422, "Input 3 is over")


@pytest.mark.long
@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b'{"inputs": ', 400, "line 1 column 12"),
        (b'{"inputs": "\xe9"}', 400, "UTF-8"),
        pytest.param(b"[" * 10**5, 400, "not JSON", id="deep"),
        (b"[]", 422, "no inputs"),
        ({"inputs": ["a", 1]}, 422, "Input 2 is not a string"),
        ({"inputs": "\ud800"}, 422, "surrogate"),
        ({"inputs": "a", "max_length": 5}, 422, "under parameters"),
        ({"inputs": "a", "parameters": {"num_beam": 2}}, 422, "num_beams"),
        ({"inputs": "a", "parameters": {"num_beams": 9}}, 422, "at most 8"),
        ({"inputs": "a", "parameters": {"top_k": 5}}, 422, "do_sample"),
        ({"inputs": "a", "parameters": {"min_length": 99}}, 422, "above the most"),
        ({"inputs": ["a"] * 65}, 413, "at most 64"),
        ({"inputs": "a" * 2**21}, 413, "2,097,152 bytes"),
        (iter([b" " * 2**20] * 3), 413, "2,097,152 bytes"),
    ],
)
def test_a_bad_request_gets_its_cause(port, body, status, cause):
    found, reply = ask(port, body)
    assert found == status
    assert cause in reply["error"]


@pytest.mark.long
def test_without_a_key_only_local_programs_are_answered(port):
    assert ask(port, {"inputs": "a"}, Origin="http://localhost:3000")[0] == 403
    assert ask(port, {"inputs": "a"}, Host="summaries.example")[0] == 403
    assert ask(port, {"inputs": "a"}, Host=f"[::1]:{port}")[0] == 200
    assert ask(port, path="/health", Host="summaries.example") == (200, {"status": "ok"})
    assert ask(port)[0] == 405


@pytest.mark.long
def test_a_full_queue_clients_that_leave_and_sigterm(run, model):
    slow = {"min_decode_len": 200, "max_decode_len": 200}
    flag = "--param_overrides=min_decode_len=200,max_decode_len=200,batch_size=1"
    with serving(run, flag) as process:
        port, body = process.port, {"inputs": TEXTS * 2}
        leaving = [sent(port, body) for _ in range(4)]
        while metric(port, "waiting_texts") <= 3 * 64:
            time.sleep(0.01)
        assert ask(port, body)[0] == 429
        for connection in leaving:
            connection.close()
        assert ask(port, {"inputs": ""})[0] == 200
        assert metric(port, "batch_size_sum") < 3 * 64
        staying = sent(port, {"inputs": TEXTS[:8]})
        while not metric(port, "waiting_texts"):
            time.sleep(0.01)
        process.send_signal(signal.SIGTERM)
        assert summaries(answer(staying)) == model.summarize(TEXTS[:8], **slow)
        assert process.stderr.read() == "Finishing the requests that were accepted.\n"
        assert process.wait() == 0


@pytest.mark.long
@support.needs_jax
def test_a_key_and_an_export_on_jax(run, model, tmp_path):
    export = support.exported(opened(run), "huggingface", tmp_path / "out")
    with serving(export, "--engine=jax", PEGASUS_API_KEY=KEY) as process:
        port, body = process.port, {"inputs": TEXTS}
        for headers in {}, {"Authorization": f"Bearer {KEY}é"}, {"Authorization": KEY}:
            assert ask(port, body, **headers)[0] == ask(port, None, "/metrics", **headers)[0] == 401
        assert ask(port, path="/health")[0] == 200
        reply = ask(port, body, Authorization=f"Bearer {KEY}", Host="summaries.example")
        assert summaries(reply) == model.summarize(TEXTS)


def test_what_is_refused_before_it_listens(run, monkeypatch):
    def serve(*flags):
        return support.pegasus("serve", f"--model_dir={run}", *flags)

    monkeypatch.delenv("PEGASUS_API_KEY", raising=False)
    assert_error(serve("--host=0.0.0.0"), "needs a key")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_error(serve(f"--port={taken.getsockname()[1]}"), "Choose another --port")
    monkeypatch.setenv("PEGASUS_API_KEY", "short")
    assert_error(serve(), "16 or more")


@pytest.mark.long
def test_the_compiling_is_bounded_and_a_bad_text_fails_alone(run, model, monkeypatch, log):
    monkeypatch.setattr(batching, "MOST_DECODINGS", 2)
    with contextlib.closing(batching.Batcher(opened(run), support.cpu())) as batcher:
        # The protocol would refuse it. Here it stands for any text that the model fails on.
        good, bad, *_ = batcher.submit([TEXTS[0], "secret \ud800", *TEXTS[:4]], (("beam_size", 2),))
        with pytest.raises(protocol.Refusal, match="compiles no more"):
            batcher.submit(["a"], (("beam_size", 3),))
        assert batcher.submit([""], ())[0].result().text == ""
    assert good.result().text == model.summarize(TEXTS[0], beam_size=2)
    assert bad.exception().status == 500
    assert "A request failed" in log.text
    assert "secret" not in log.text


_VALUES = strategies.one_of(
    *(strategies.none(), strategies.booleans(), strategies.floats(), strategies.text(max_size=3)),
    *(strategies.integers(), strategies.integers(0, 9), strategies.just([{}])),
)
_NAMES = strategies.sampled_from([*protocol._KINDS, "truncation", "generate_parameters", ""])
_PARAMS = support.reference_params().for_evaluation()


@hypothesis.settings(max_examples=300)
@hypothesis.given(strategies.dictionaries(_NAMES, _VALUES, max_size=3))
def test_any_parameters_are_refused_or_within_the_limits(parameters):
    body = json.dumps({"inputs": "a", "parameters": parameters}).encode()
    try:
        changed = _PARAMS.replace(**dict(protocol.parse(body, _PARAMS).decoding))
    except protocol.Refusal as refusal:
        assert refusal.status == 422
    else:
        assert 1 <= changed.beam_size <= 8
        assert changed.min_decode_len <= changed.max_decode_len <= 512


def test_the_models_own_settings_compile_nothing():
    own = {"num_beams": 1, "max_new_tokens": _PARAMS.max_decode_len, "do_sample": False}
    assert protocol.parse(json.dumps({"inputs": "", "parameters": own}), _PARAMS).decoding == ()
