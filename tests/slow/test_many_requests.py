import random
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import pegasus
from tests import support
from tests.serving.client import answer, sent, serving, summaries

MALFORMED = [b"{", b"\xff", b"[]", b'{"inputs": 1}', b'{"inputs": "a", "parameters": {"a": 1}}']


@pytest.mark.slow
def test_none_of_10000_requests_is_lost_and_memory_stays_flat(tmp_path):
    run, rng = support.reference_run(tmp_path / "run"), random.Random(0)
    pairs = [(a, b) for a, _ in support.dev_pairs() for b, _ in support.dev_pairs()]
    texts = [f"{a[: rng.randrange(20, 200)]} {b[: rng.randrange(60)]}" for a, b in pairs]
    expected = dict(zip(texts, pegasus.load(run).summarize(texts), strict=True))
    assert len(set(expected.values())) > 100

    def request(number):
        own = random.Random(number)
        if number % 10 == 0:
            assert answer(sent(server.port, own.choice(MALFORMED)))[0] in (400, 422)
            return
        some = own.sample(texts, own.choice([1, 1, 1, 3]))
        connection = sent(server.port, {"inputs": some})
        if number % 20 == 1:
            connection.close()
        else:
            assert summaries(answer(connection)) == [expected[text] for text in some]

    with serving(run) as server, ThreadPoolExecutor(16) as clients:
        megabytes = []
        for first in range(0, 10_000, 1000):
            list(clients.map(request, range(first, first + 1000)))
            megabytes.append(psutil.Process(server.pid).memory_info().rss // 10**6)
        print("MB after each thousand:", megabytes)
        assert megabytes[-1] - megabytes[4] < 25
        server.terminate()
        assert server.stderr.read() == "Finishing the requests that were accepted.\n"
