import http.server
import os
import threading

import pytest


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """No real proxy or cache."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("MINILOW_DATA", str(tmp_path))


@pytest.fixture
def serve(monkeypatch):
    """Give a source mirrors on a loopback server, each named for how it behaves; return the requests."""
    requests, contents, finished = [], {}, threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            _, kind, name = self.path.split("/")
            if kind == "silent":
                return finished.wait(10)
            if kind == "absent":
                return self.send_error(404)
            body = b"<html>Please sign in</html>" if kind == "portal" else contents[kind](kind, name)
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:-9] if kind == "cut" else body)

        def log_message(self, *args):
            pass

    def use(source, kinds, content):
        contents.update(dict.fromkeys(kinds, content))
        monkeypatch.setattr(
            source, "mirrors", [f"http://127.0.0.1:{server.server_port}/{kind}/" for kind in kinds]
        )
        return requests

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield use
        finished.set()
        server.shutdown()
