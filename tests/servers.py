"""Servers on 127.0.0.1 that log what they are asked, and fail when they are told to."""

import asyncio
import base64
import contextlib
import copy
import email.utils
import hashlib
import http.client
import http.server
import json
import re
import threading
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit


class Request(NamedTuple):
    method: str
    target: str
    headers: dict
    body: bytes

    @property
    def path(self):
        return unquote(urlsplit(self.target).path)

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.target).query))


class Server:
    """An HTTP server. `fault(request)` may spoil a reply.

    It returns a status, a status and headers, "drop" (hang up), "cut" (send half and hang up),
    "hang" (send nothing) or "stall" (send half). The last two wait until the client hangs up.
    """

    def __init__(self):
        self.requests, self.bytes_sent, self.fault = [], 0, lambda request: None
        self.files, server = {}, self

        class Handler(http.server.BaseHTTPRequestHandler):
            def handle_any(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                headers = {name.lower(): value for name, value in self.headers.items()}
                server.requests.append(request := Request(self.command, self.path, headers, body))
                if (fault := server.fault(request)) == "drop":
                    return
                if fault == "hang":
                    return self.wait_for_hangup()
                fault = (fault, {}) if isinstance(fault, int) else fault
                status, headers, body = (
                    (*fault, b"") if isinstance(fault, tuple) else server.steady_reply(request)
                )
                self.send_response_only(status)
                for name, value in ({"Content-Length": len(body)} | headers).items():
                    self.send_header(name, str(value))
                self.send_header("Connection", "close")
                body = b"" if self.command == "HEAD" else body
                server.bytes_sent += len(body)
                with contextlib.suppress(ConnectionError):
                    self.end_headers()
                    self.wfile.write(body[: len(body) // 2] if fault in ("cut", "stall") else body)
                if fault == "stall":
                    self.wait_for_hangup()

            def wait_for_hangup(self):
                with contextlib.suppress(ConnectionError):
                    self.rfile.read(1)

            protocol_version = "HTTP/1.1"
            do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_any

            def handle(self):
                self.handle_one_request()

        class Listener(http.server.ThreadingHTTPServer):
            request_queue_size = 256

        self.listener = Listener(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.listener.server_port}"

    def __enter__(self):
        threading.Thread(target=self.listener.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.listener.shutdown()
        self.listener.server_close()

    def steady_reply(self, request):
        """A reply whose headers and body are of one version, though a test may replace a file."""
        while True:
            before, reply = dict(self.files), self.reply(request)
            if request.method not in ("GET", "HEAD") or before == self.files:
                return reply

    def forget(self):
        self.requests, self.bytes_sent = [], 0

    def fail(self, fault, times, when=lambda request: True):
        """Spoil the next `times` replies for which `when` holds."""
        faults = iter([fault] * times)
        self.fault = lambda request: next(faults, None) if when(request) else None

    def below(self, folder):
        """The names directly in a folder, with a slash after those of subfolders."""
        inside = (name.removeprefix(folder) for name in self.files if name.startswith(folder))
        return sorted({"".join(name.partition("/")[:2]) for name in inside})

    def digest(self, name):
        return hashlib.sha1(self.files[name]).hexdigest()

    def content(self, name, span, headers):
        data = self.files[name]
        if not span:
            return 200, headers, data
        start, last = map(int, re.findall(r"\d+", span))
        if start >= len(data):
            return 416, {}, b""
        part = data[start : last + 1]
        span = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
        return 206, headers | {"Content-Range": span}, part


def as_json(value):
    return 200, {"Content-Type": "application/json"}, json.dumps(value).encode()


class Web(Server):
    """Serves `files`, with an HTML index for each folder."""

    ranges, signature = True, None

    def reply(self, request):
        name = request.path[1:]
        if self.signature != request.query.get("Signature"):
            return 403, {}, b""
        if name in self.files:
            span = self.ranges and request.headers.get("range")
            return self.content(name, span, {"ETag": f'"{self.digest(name)}"'})
        if names := self.below(f"{name.rstrip('/')}/".lstrip("/")):
            page = "".join(f'<a href="{name}">{name}</a>' for name in names)
            return 200, {"Content-Type": "text/html"}, page.encode()
        return 404, {}, b""


class Proxy(Server):
    """Passes requests on to another server on this machine."""

    def __init__(self, target):
        super().__init__()
        self.port = urlsplit(target).port

    def reply(self, request):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as upstream:
            upstream.request(request.method, request.target, request.body, request.headers)
            reply = upstream.getresponse()
            own = ("Connection", "Transfer-Encoding")
            headers = {name: value for name, value in reply.getheaders() if name not in own}
            return reply.status, headers, reply.read()


class MockGcs(Server):
    """The JSON API of Google Cloud Storage, for one bucket called "bucket"."""

    updated = "2025-01-01T00:00:00.000Z"

    def describe(self, name):
        return {
            "kind": "storage#object",
            "bucket": "bucket",
            "name": name,
            "size": str(len(self.files[name])),
            "generation": str(int(self.digest(name)[:8], 16)),
            "etag": base64.b64encode(f"{self.digest(name)}{self.updated}".encode()).decode(),
            "updated": self.updated,
        }

    def reply(self, request):
        found = re.search(r"/storage/v1/b/bucket(/o/?(.*))?$", request.path)
        if found and not found[1]:
            return as_json({"kind": "storage#bucket", "name": "bucket"})
        if found and not found[2]:
            prefix = request.query.get("prefix", "")
            items = [self.describe(name) for name in self.files if name.startswith(prefix)]
            return as_json({"kind": "storage#objects", "items": items})
        if found and found[2] in self.files:
            info = self.describe(found[2])
            if request.query.get("generation", info["generation"]) == info["generation"]:
                if request.query.get("alt") != "media":
                    return as_json(info)
                headers = {"x-goog-generation": info["generation"]}
                return self.content(found[2], request.headers.get("range"), headers)
        return 404, {}, b'{"error": {"code": 404, "message": "Not Found"}}'


class MockAzure(Server):
    """The REST API of Azure Blob Storage, for one container called "bucket"."""

    def reply(self, request):
        container, _, name = request.path.removeprefix("/account/").partition("/")
        date = email.utils.formatdate(0, usegmt=True)
        if container != "bucket":
            return 404, {"x-ms-error-code": "ContainerNotFound"}, b""
        if request.query.get("comp") == "list":
            blobs = "".join(
                f"<Blob><Name>{name}</Name><Properties><Etag>{self.digest(name)}</Etag>"
                f"<Last-Modified>{date}</Last-Modified><Content-Length>{len(data)}</Content-Length>"
                "<BlobType>BlockBlob</BlobType></Properties></Blob>"
                for name, data in self.files.items()
                if name.startswith(request.query.get("prefix", ""))
            )
            page = (
                f'<EnumerationResults ServiceEndpoint="{self.url}" ContainerName="bucket">'
                f"<Blobs>{blobs}</Blobs><NextMarker/></EnumerationResults>"
            )
            return 200, {"Content-Type": "application/xml"}, page.encode()
        if not name:
            return 200, {"Last-Modified": date}, b""
        if name not in self.files:
            return 404, {"x-ms-error-code": "BlobNotFound"}, b""
        headers = {"ETag": f'"{self.digest(name)}"', "Last-Modified": date}
        headers["x-ms-blob-type"] = "BlockBlob"
        return self.content(name, request.headers.get("x-ms-range"), headers)


class MockHub(Server):
    """The Hugging Face Hub, with one data set called "user/set". Each edit of `files` commits."""

    def __init__(self):
        super().__init__()
        self.commits = {}

    @property
    def api_requests(self):
        return [request for request in self.requests if request.path.startswith("/api/")]

    def head(self):
        commit = hashlib.sha1("".join(name + self.digest(name) for name in self.files).encode())
        if commit.hexdigest() not in self.commits:
            self.commits[commit.hexdigest()] = snapshot = copy.copy(self)
            snapshot.files = dict(self.files)
        return commit.hexdigest()

    def describe(self, name):
        if name not in self.files:
            return {"type": "directory", "path": name, "oid": "0" * 40}
        return {
            "type": "file",
            "path": name,
            "size": len(self.files[name]),
            "oid": self.digest(name),
        }

    def reply(self, request):
        _, found, rest = request.path.partition("/user/set")
        _, action, revision, name = [*rest.split("/", 3), "", "", ""][:4]
        commit = self.head() if revision in ("", "main") else revision
        if not found or commit not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound" if found else "RepoNotFound"}, b""
        snapshot, folder = self.commits[commit], f"{name}/".lstrip("/")
        if action == "resolve" and name in snapshot.files:
            return snapshot.content(name, request.headers.get("range"), {})
        if action == "tree" and (below := snapshot.below(folder)):
            names = [folder + one.rstrip("/") for one in below]
            if request.query["recursive"].lower() == "true":
                names = [one for one in snapshot.files if one.startswith(folder)]
            start = int(request.query.get("cursor", 0))
            status, headers, body = as_json(list(map(snapshot.describe, names[start:][:1000])))
            if names[start + 1000 :]:
                headers["Link"] = f'<{self.url}{request.target}&cursor={start + 1000}>; rel="next"'
            return status, headers, body
        if action == "paths-info":
            names = [value for key, value in parse_qsl(request.body.decode()) if key == "paths"]
            return as_json([snapshot.describe(one) for one in names if one in snapshot.files])
        if action in ("", "revision"):
            return as_json({"id": "user/set", "sha": commit})
        return 404, {"X-Error-Code": "EntryNotFound"}, b""


class Sftp:
    """asyncssh's SFTP server, on a folder. `fault(operation, path)` may raise to fail a request."""

    def __init__(self, root):
        self.root, self.connections, self.bytes_sent = root, [], 0
        self.fault = lambda operation, path: None

    def __enter__(self):
        import asyncssh

        server = self

        class Login(asyncssh.SSHServer):
            def connection_made(self, connection):
                server.connections.append(connection)

            def password_auth_supported(self):
                return True

            def validate_password(self, username, password):
                return (username, password) == ("user", "test-password")

        class Files(asyncssh.SFTPServer):
            def scandir(self, path):
                server.fault("list", path.decode())
                return super().scandir(path)

            def read(self, file, offset, size):
                server.fault("read", offset)
                server.bytes_sent += len(data := super().read(file, offset, size))
                return data

        async def listen():
            return await asyncssh.listen(
                "127.0.0.1",
                0,
                server_factory=Login,
                server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
                sftp_factory=lambda channel: Files(channel, chroot=bytes(self.root)),
                config=None,
                gss_host=None,
            )

        self.loop = asyncio.new_event_loop()
        self.listener = self.loop.run_until_complete(listen())
        self.url = f"sftp://user:test-password@127.0.0.1:{self.listener.get_port()}"
        self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self.thread.start()
        return self

    def disconnect(self):
        for connection in self.connections:
            connection.abort()

    def __exit__(self, *error):
        async def stop():
            self.listener.close()
            self.disconnect()
            await self.listener.wait_closed()
            others = asyncio.all_tasks() - {asyncio.current_task()}
            await asyncio.gather(*others, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(stop(), self.loop).result()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()
        self.loop.close()
