"""A read-only S3 bucket named "data" on 127.0.0.1, with the latency and the speed of a real one.

It runs in a process of its own, so that it takes neither the GIL nor memory from the client. Any
number of requests may be in flight. It checks no signature.
"""

import asyncio
import contextlib
import os
import subprocess
import sys
from datetime import UTC, datetime
from email.utils import formatdate
from http import HTTPStatus
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

LATENCY, BYTES_PER_SECOND = 0.03, 90e6  # For each request.
CHUNK_BYTES, KEYS_PER_PAGE = 1 << 20, 1000


class Bucket:
    """Serves the files that a folder has now, until the `with` block or this process ends."""

    def __init__(self, folder):
        command = [sys.executable, "-P", __file__, folder]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.endpoint = f"http://127.0.0.1:{int(self.process.stdout.readline())}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    def counts(self):
        """The requests that have arrived, and the bytes of files that have been sent."""
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()
        requests, sent = map(int, self.process.stdout.readline().split())
        return requests, sent


def storage_options(endpoint):
    region = {"region_name": "us-east-1"}
    return {"key": "test", "secret": "test", "endpoint_url": endpoint, "client_kwargs": region}


def xml(**fields):
    return "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())


def etag(stat):
    return f'"{stat.st_ino:x}-{stat.st_mtime_ns:x}"'


def byte_range(header, size):
    first, _, last = header.removeprefix("bytes=").partition("-")
    if not first:
        return range(size)[-int(last) :]
    return range(size)[int(first) : int(last) + 1 if last else None]


def head(status, length, headers=None):
    lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", f"Content-Length: {length}"]
    lines += [f"{name}: {value}" for name, value in (headers or {}).items()]
    return "\r\n".join([*lines, "", ""]).encode()


class Server:
    def __init__(self, folder):
        self.folder, self.requests, self.sent = folder, 0, 0
        paths = (path for path in folder.rglob("*") if path.is_file())
        self.objects = dict(sorted((p.relative_to(folder).as_posix(), p.stat()) for p in paths))

    async def run(self):
        """Print the port, and then the counts for each line of the standard input."""
        listener = await asyncio.start_server(self.connected, "127.0.0.1", 0, backlog=1024)
        print(listener.sockets[0].getsockname()[1], flush=True)
        while await asyncio.to_thread(sys.stdin.readline):
            print(self.requests, self.sent, flush=True)
        os._exit(0)

    async def connected(self, reader, writer):
        # A client may hang up at any time. `sendfile` then raises a RuntimeError.
        hung_up = contextlib.suppress(asyncio.IncompleteReadError, ConnectionError, RuntimeError)
        with contextlib.closing(writer), hung_up:
            while True:
                request, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().splitlines()
                pairs = (line.partition(":") for line in lines)
                headers = {name.lower(): value.strip() for name, _, value in pairs}
                self.requests += 1
                await asyncio.sleep(LATENCY)
                await self.answer(writer, *request.split()[:2], headers)

    async def answer(self, writer, method, target, headers):
        def document(status, **root):
            body = xml(**root).encode()
            writer.write(head(status, len(body)) + (b"" if method == "HEAD" else body))

        url = urlsplit(target)
        bucket, _, key = unquote(url.path)[1:].partition("/")
        if bucket != "data":
            return document(404, Error=xml(Code="NoSuchBucket"))
        if not key:
            return document(200, ListBucketResult=self.listing(dict(parse_qsl(url.query))))
        if not (stat := self.objects.get(key)):
            return document(404, Error=xml(Code="NoSuchKey"))
        if headers.get("if-match", "").strip('"') not in ("", etag(stat).strip('"')):
            return document(412, Error=xml(Code="PreconditionFailed"))
        status, span = 200, range(stat.st_size)
        fields = {"ETag": etag(stat), "Last-Modified": formatdate(stat.st_mtime, usegmt=True)}
        if "range" in headers:
            status, span = 206, byte_range(headers["range"], stat.st_size)
            if not span:
                return document(416, Error=xml(Code="InvalidRange"))
            fields["Content-Range"] = f"bytes {span[0]}-{span[-1]}/{stat.st_size}"
        writer.write(head(status, len(span), fields))
        if method == "GET":
            await self.send(writer, key, span)

    async def send(self, writer, key, span):
        loop = asyncio.get_running_loop()
        due = loop.time()
        with open(self.folder / key, "rb") as file:
            for offset in span[::CHUNK_BYTES]:
                size = min(CHUNK_BYTES, span.stop - offset)
                due += size / BYTES_PER_SECOND
                if (early := due - loop.time()) > 0.001:  # The loop has no shorter sleep.
                    await asyncio.sleep(early)
                self.sent += size
                if size < 1 << 16:
                    writer.write(os.pread(file.fileno(), size, offset))
                else:
                    await loop.sendfile(writer.transport, file, offset, size)

    def listing(self, query):
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        names = {}  # Each has its status, or None if it is a folder.
        for key, stat in self.objects.items():
            if key.startswith(prefix):
                cut = key.find(delimiter, len(prefix)) + 1 if delimiter else 0
                names[key[: cut or None]] = None if cut else stat
        start = int(query.get("continuation-token", 0))
        stop = start + min(int(query.get("max-keys", KEYS_PER_PAGE)), KEYS_PER_PAGE)
        page = list(names.items())[start:stop]
        parts = [xml(KeyCount=len(page), IsTruncated="true" if stop < len(names) else "false")]
        if stop < len(names):
            parts.append(xml(NextContinuationToken=stop))
        for name, stat in page:
            if stat:
                time = datetime.fromtimestamp(int(stat.st_mtime), UTC).isoformat()
                about = xml(Key=escape(name), Size=stat.st_size, ETag=etag(stat), LastModified=time)
                parts.append(xml(Contents=about))
            else:
                parts.append(xml(CommonPrefixes=xml(Prefix=escape(name))))
        return "".join(parts)


if __name__ == "__main__":
    asyncio.run(Server(Path(sys.argv[1])).run())
