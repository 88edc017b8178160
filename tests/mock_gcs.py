"""Cloud Storage on loopback. TensorFlow's client has fixed addresses, so this is its proxy."""

import contextlib
import http.server
import itertools
import json
import ssl
import subprocess
import threading
import time
import urllib.parse

BUCKET = "bucket"


class Storage(http.server.ThreadingHTTPServer):
    def __init__(self, tls):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.tls, self.objects, self.stamps, self.reads, self.uploads = tls, {}, {}, [], []
        self._generations = itertools.count(1)

    def put(self, name, data):
        self.objects[name] = data
        updated = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime())
        self.stamps[name] = {"generation": str(next(self._generations)), "updated": updated}
        self.uploads.append(name)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_CONNECT(self):
        self.send_response(200)
        self.end_headers()
        self.request = self.server.tls.wrap_socket(self.connection, server_side=True)
        self.setup()
        self.close_connection = False

    def do_GET(self):
        body = self._body()
        url = urllib.parse.urlsplit(self.path)
        parts = [urllib.parse.unquote(part) for part in url.path.split("/")[1:]]
        try:
            status, reply, *headers = self._answer(
                parts, dict(urllib.parse.parse_qsl(url.query)), body
            )
        except KeyError:
            status, reply, headers = 404, {}, []
        data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for header in [*headers, ("Content-Length", len(data))]:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_PUT = do_DELETE = do_GET

    def _body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while not chunks or chunks[-1]:
            chunks.append(self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2])
        return b"".join(chunks)

    def _answer(self, parts, query, body):
        storage, objects = self.server, self.server.objects
        if BUCKET not in parts:
            return 403, {"error": "no access"}
        match self.command, parts:
            case "GET", ["storage", "v1", "b", _] | ["storage", "v1", "b", _, "storageLayout"]:
                return 200, {}
            case "GET", ["storage", "v1", "b", _, "o"]:
                prefix = query.get("prefix", "")
                names = sorted(name for name in objects if name.startswith(prefix))
                nested = {
                    n: n.find("/", len(prefix)) + 1 if "delimiter" in query else 0 for n in names
                }
                items = [{"name": name} for name in names if not nested[name]]
                return 200, {
                    "items": items,
                    "prefixes": sorted({n[:at] for n, at in nested.items() if at}),
                }
            case "GET", ["storage", "v1", "b", _, "o", name]:
                return 200, {"size": str(len(objects[name])), **storage.stamps[name]}
            case "DELETE", ["storage", "v1", "b", _, "o", name]:
                del objects[name]
                return 204, b""
            case "POST", ["storage", "v1", "b", _, "o", name, "rewriteTo", "b", _, "o", copy]:
                storage.put(copy, objects[name])
                return 200, {"done": True}
            case "POST", ["upload", *_] if query["uploadType"] == "resumable":
                return 200, {}, ("Location", f"https://www.googleapis.com{self.path}")
            case "POST" | "PUT", ["upload", *_]:
                storage.put(query["name"], body)
                return 200, {}
            case "GET", [_, name]:
                first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
                storage.reads.append((name, last + 1 - first))
                return 206, objects[name][first : last + 1]
        return 400, {"error": f"not mocked: {self.command} {self.path}"}

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(directory):
    """Yields the storage, and the variables that send a process's requests to it."""
    key, certificate = directory / "key.pem", directory / "certificate.pem"
    names = "subjectAltName=DNS:www.googleapis.com,DNS:storage.googleapis.com"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=mock"]
    subprocess.run(
        [*command, "-addext", names, "-keyout", key, "-out", certificate],
        check=True,
        capture_output=True,
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with Storage(tls) as storage:
        threading.Thread(target=storage.serve_forever, daemon=True).start()
        proxy = f"http://127.0.0.1:{storage.server_port}"
        variables = {"https_proxy": proxy, "http_proxy": proxy, "no_proxy": "", "NO_PROXY": ""}
        variables |= {"CURL_CA_BUNDLE": certificate, "GOOGLE_AUTH_TOKEN_FOR_TESTING": "mock"}
        yield storage, variables | {"NO_GCE_CHECK": "true"}
        storage.shutdown()
