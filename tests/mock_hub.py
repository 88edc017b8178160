"""The part of the Hugging Face hub that a download uses, on loopback."""

import contextlib
import hashlib
import http.server
import json
import re
import threading

COMMIT = "1234567890" * 4


@contextlib.contextmanager
def serving(directory, name, home, errors=()):
    """Yields the variables that point a client here, and the list of files that it fetches.

    `errors` maps a part of a path to the status, error code and message that it gets.
    """
    fetched = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            file = re.fullmatch(f"/{name}/resolve/(?:main|{COMMIT})/([^/]+)", self.path)
            info = re.fullmatch(f"/api/models/{name}(?:/revision/([^/?]+))?(?:[?].*)?", self.path)
            if failing := [part for part in errors if part in self.path]:
                self.refuse(*errors[failing[0]])
            elif info and info[1] not in (None, "main", COMMIT):
                self.refuse(404, "RevisionNotFound", f"Invalid rev id: {info[1]}")
            elif info:
                siblings = [{"rfilename": path.name} for path in directory.iterdir()]
                record = {"id": name, "sha": COMMIT, "siblings": siblings}
                record["cardData"] = {"license": "mit"}
                self.answer(200, json.dumps(record).encode())
            elif self.path.startswith(f"/api/models/{name}/tree/"):
                entry = {"type": "file", "size": 1, "oid": COMMIT}
                listing = [entry | {"path": path.name} for path in directory.iterdir()]
                self.answer(200, json.dumps(listing).encode())
            elif file and (directory / file[1]).exists():
                fetched.append(file[1])
                self.answer(200, (directory / file[1]).read_bytes())
            else:
                self.answer(404, b"{}")

        do_HEAD = do_GET

        def refuse(self, status, code, message):
            self.answer(status, b"{}", {"X-Error-Code": code, "X-Error-Message": message}.items())

        def answer(self, status, body, headers=()):
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": home}
        variables |= {"HF_HUB_CACHE": home / "hub", "HF_HUB_OFFLINE": 0, "no_proxy": "127.0.0.1"}
        try:
            yield variables, fetched
        finally:
            server.shutdown()
