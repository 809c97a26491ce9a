"""A stand-in for Google Cloud Storage, whose makers publish no emulator of its API. It shows only our wiring."""

import json
import re
import threading
from contextlib import contextmanager
from email import message_from_bytes
from hashlib import md5
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit


class Handler(BaseHTTPRequestHandler):
    def handle_any(self):
        url, stored = urlsplit(self.path), self.server.objects
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        name = unquote(url.path.partition("/o/")[2])
        if url.path.startswith("/videos/"):
            return self.upload_in_chunks(unquote(url.path.removeprefix("/videos/")), query, body)
        if url.path == "/session":
            return self.resume(query, body)
        if query.get("uploadType") == "resumable":
            self.server.received = b""
            name = query.get("name") or json.loads(body)["name"]
            session = f"http://{self.headers['Host']}/session?{urlencode(query | {'name': name})}"
            return self.answer(200, Location=session)
        if self.command == "POST":
            if query["uploadType"] == "multipart":
                whole = message_from_bytes(f"Content-Type: {self.headers['Content-Type']}\n\n".encode() + body)
                body = whole.get_payload(1).get_payload(decode=True)
            return self.store(query, body)
        if not name:
            return self.answer(200, self.listing(query))
        if name not in stored:
            return self.answer(404)
        if self.command == "DELETE":
            return self.answer(204, stored.pop(name)[:0])
        if self.headers.get("If-Match") not in (None, self.described(name)["etag"]):
            return self.answer(412)
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.answer(206, stored[name][int(wanted[1]) : int(wanted[2]) + 1])
        self.answer(200, stored[name] if query.get("alt") == "media" else self.described(name))

    do_GET = do_POST = do_PUT = do_DELETE = handle_any

    def store(self, query, content):
        if query.get("ifGenerationMatch") == "0" and query["name"] in self.server.objects:
            return self.answer(412)
        self.server.objects[query["name"]] = content
        self.answer(200, self.described(query["name"]))

    def resume(self, query, body):
        self.server.received += body
        if self.headers.get("Content-Range", "*").endswith("*"):
            return self.answer(308, Range=f"bytes=0-{len(self.server.received) - 1}")
        self.store(query, self.server.received)

    def upload_in_chunks(self, name, query, body):
        if "uploads" in query:
            self.server.chunks = {}
            return self.answer(200, b"<Result><UploadId>1</UploadId></Result>")
        if self.command == "PUT":
            self.server.chunks[int(query["partNumber"])] = body
        else:
            self.server.objects[name] = b"".join(chunk for _, chunk in sorted(self.server.chunks.items()))
        self.answer(200, b"")

    def listing(self, query):
        prefix, start = query.get("prefix", ""), query.get("pageToken") or query.get("startOffset", "")
        names = sorted(name for name in self.server.objects if name.startswith(prefix) and name >= start)
        names = [name for name in names if "delimiter" not in query or "/" not in name.removeprefix(prefix)]
        size = int(query.get("maxResults", 1000))
        return {"items": [self.described(name) for name in names[:size]], "nextPageToken": [*names[size:], None][0]}

    def described(self, name):
        content = self.server.objects[name]
        same = {"updated": "2026-01-01T00:00:00.123Z", "md5Hash": "", "contentType": "video/mp4", "generation": "1"}
        return {"name": name, "size": str(len(content)), "etag": md5(content).hexdigest(), **same}

    def answer(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), "ETag": "chunk", **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def google_stand_in():
    """Gives the variables of a server with the bucket `videos`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.objects = {}
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield {"STORAGE_EMULATOR_HOST": f"127.0.0.1:{server.server_port}"}
        finally:
            server.shutdown()
