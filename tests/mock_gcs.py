"""Cloud Storage on loopback. It is an emulator for gcsfs and for Orbax's tensorstore.

TensorFlow's client has fixed addresses, so this is also a proxy, which forwards nothing.
"""

import contextlib
import http.server
import itertools
import json
import ssl
import subprocess
import sys
import threading
import time
import urllib.parse

BUCKET = "bucket"


class Storage(http.server.ThreadingHTTPServer):
    def __init__(self, tls):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.tls, self.objects, self.stamps, self.reads, self.uploads = tls, {}, {}, [], []
        self.unfinished = {}
        self.refusal = lambda method, path: None  # May return a status to answer with.
        self.lock = threading.Lock()
        self._generations = itertools.count(1)

    def put(self, name, data):
        self.objects[name] = data
        updated = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime())
        self.stamps[name] = {"generation": str(next(self._generations)), "updated": updated}
        self.uploads.append(name)
        return self.about(name)

    def about(self, name):
        size = str(len(self.objects[name]))
        return {"bucket": BUCKET, "name": name, "size": size, **self.stamps[name]}

    def handle_error(self, request, client_address):
        if not isinstance(sys.exc_info()[1], OSError):  # Clients drop requests they do not need.
            super().handle_error(request, client_address)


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
            with self.server.lock:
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
        if status := storage.refusal(self.command, urllib.parse.unquote(self.path)):
            return status, {"error": {"code": status, "message": http.HTTPStatus(status).phrase}}
        if BUCKET not in parts:
            return (403, {"error": "no access"}) if "theirs" in parts else (404, {})
        name = query.get("name") or parts[-1]
        generation = storage.stamps[name]["generation"] if name in objects else "0"
        if query.get("ifGenerationMatch", generation) != generation:
            return 412, {"error": "another generation"}
        if name in objects and query.get("ifGenerationNotMatch") == generation:
            return 304, b""
        match self.command, parts:
            case "GET", [*_, "b", _, "o", name] if query.get("alt") == "media":
                return self._download(name)
            case "GET", ["storage", "v1", "b", _] | ["storage", "v1", "b", _, "storageLayout"]:
                return 200, {}
            case "GET", ["storage", "v1", "b", _, "o"]:
                prefix = query.get("prefix", "")
                names = sorted(name for name in objects if name.startswith(prefix))
                nested = {
                    n: n.find("/", len(prefix)) + 1 if "delimiter" in query else 0 for n in names
                }
                items = [storage.about(name) for name in names if not nested[name]]
                return 200, {
                    "items": items,
                    "prefixes": sorted({n[:at] for n, at in nested.items() if at}),
                }
            case "GET", ["storage", "v1", "b", _, "o", name]:
                return 200, storage.about(name)
            case "DELETE", ["storage", "v1", "b", _, "o", name]:
                del objects[name]
                return 204, b""
            case "POST", ["storage", "v1", "b", _, "o", name, "rewriteTo", "b", _, "o", copy]:
                return 200, {"done": True, "resource": storage.put(copy, objects[name])}
            case "POST" | "PUT", ["upload", *_] if "upload_id" in query:
                data = storage.unfinished.pop(query["upload_id"], b"") + body
                if not self.headers.get("Content-Range", "").endswith("/*"):
                    return 200, storage.put(name, data)
                storage.unfinished[query["upload_id"]] = data
                return 308, b"", ("Range", f"bytes=0-{len(data) - 1}")
            case "POST", ["upload", *_] if query["uploadType"] == "resumable":
                scheme = "https" if isinstance(self.request, ssl.SSLSocket) else "http"
                session = {"name": query.get("name") or json.loads(body)["name"]}
                session = urllib.parse.urlencode(session | {"upload_id": time.monotonic_ns()})
                place = f"{scheme}://{self.headers['Host']}/{'/'.join(parts)}?{session}"
                return 200, {}, ("Location", place)
            case "POST", ["upload", *_] if query["uploadType"] == "multipart":
                _, about, content = body.split(b"\n\n", 2)
                name = json.loads(about.splitlines()[0])["name"]
                return 200, storage.put(name, content.rpartition(b"\n--")[0])
            case "POST", ["upload", *_]:
                return 200, storage.put(name, body)
            case "GET", [_, name]:
                return self._download(name)
        return 400, {"error": f"not mocked: {self.command} {self.path}"}

    def _download(self, name):
        data = self.server.objects[name]
        generation = ("x-goog-generation", self.server.stamps[name]["generation"])
        if "Range" not in self.headers:
            self.server.reads.append((name, len(data)))
            return 200, data, generation
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        first, end = int(first), int(last) + 1 if last else len(data)
        self.server.reads.append((name, end - first))
        span = f"bytes {first}-{min(end, len(data)) - 1}/{len(data)}"
        return 206, data[first:end], generation, ("Content-Range", span)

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
        address = f"127.0.0.1:{storage.server_port}"
        served = ["https_proxy", "http_proxy", "grpc_proxy", "HTTPS_PROXY", "HTTP_PROXY"]
        served += ["STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"]
        variables = dict.fromkeys(served, f"http://{address}")
        variables |= dict.fromkeys(["no_proxy", "NO_PROXY", "no_grpc_proxy"], "127.0.0.1")
        # A search for credentials finds none of the user's, and takes this for the metadata host.
        variables |= {f"GCE_METADATA_{name}": address for name in ("HOST", "IP", "ROOT")}
        variables |= {"CLOUDSDK_CONFIG": directory, "GOOGLE_APPLICATION_CREDENTIALS": ""}
        # Or Orbax would ask for the kind of bucket by gRPC, which is not mocked.
        variables |= {"TENSORSTORE_GCS_BACKEND": "gcs"}
        variables |= {"CURL_CA_BUNDLE": certificate, "GOOGLE_AUTH_TOKEN_FOR_TESTING": "mock"}
        yield storage, variables | {"NO_GCE_CHECK": "true"}
        storage.shutdown()
