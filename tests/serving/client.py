"""Starts a server on loopback, and talks to it."""

import contextlib
import http.client
import json
import re

from tests import support


@contextlib.contextmanager
def serving(model_dir, *flags, **variables):
    arguments = "serve", f"--model_dir={model_dir}", "--port=0", *flags
    with support.started(*arguments, **variables) as process:
        lines = (re.search(r"Serving at http://127.0.0.1:(\d+)", line) for line in process.stderr)
        process.port = int(next(filter(None, lines))[1])
        yield process


def sent(port, body=None, path="/", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    content = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, content, headers)
    return connection


def answer(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        text = response.read().decode()
        is_json = response.headers["content-type"] == "application/json"
        return response.status, json.loads(text) if is_json else text


def ask(port, body=None, path="/", **headers):
    return answer(sent(port, body, path, **headers))


def summaries(reply):
    assert reply[0] == 200, reply
    return [each["summary_text"] for each in reply[1]]


def metric(port, name):
    return float(re.search(f"(?m)^pegasus_{name} (.*)", ask(port, path="/metrics")[1])[1])
