"""Google's own client for Cloud Storage. All its requests pass one session, so this answers in its JSON API."""

from __future__ import annotations

import base64
import hashlib
import io
import json
import os
import re
from collections.abc import Iterator
from datetime import datetime, timezone
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import google_crc32c
import requests
import urllib3

from instep.probe.sandbox.object_stores.held import Entry, only_reads, open_span, requested_span
from instep.probe.sandbox.object_stores.view import View
from instep.probe.sandbox.redirect import patch

_STORAGE = r"/storage/v\d|//([^/]*\.)?storage\.|[?&]upload(s|Id)\b"
_OBJECTS = r"(.*?)(?:/upload|/download)?/storage/v1/b/([^/]+)/o(?:/([^/]+))?(?:/(?:copy|rewrite)To/b/([^/]+)/o/(.+))?"


def install(_: Any) -> None:
    patch("google.auth.transport.requests:AuthorizedSession.request", _request)


def _request(call: Any, session: Any, method: str, url: str, data: Any = None, headers: Any = None, **rest: Any) -> Any:
    if re.search(_STORAGE, url):
        if route := re.fullmatch(_OBJECTS, url.partition("?")[0]):
            request = requests.Request(method, url, headers, data=data).prepare()
            answer = _Storage(lambda url: call(session, "GET", url, stream=True), request, route).answer()
            if answer is not None:
                return answer
        only_reads(method, url)
    return call(session, method, url, data, headers, **rest)


class _Storage(View):
    def __init__(self, get: Any, request: Any, route: re.Match[str]) -> None:
        super().__init__("gs")
        self.get, self.request, self.query = get, request, dict(parse_qsl(urlsplit(request.url).query))
        self.server, self.bucket, self.name = route[1], route[2], unquote(route[3] or "")
        self.target = route[4] and f"{route[4]}/{unquote(route[5])}"

    def _real(self, path: str, **query: str) -> Any:
        bucket, _, name = path.partition("/")
        query |= {key: self.query[key] for key in ("userProject",) if key in self.query}
        url = f"{self.server}/storage/v1/b/{bucket}/o{'/' * bool(name)}{quote(name, safe='')}"
        response = self.get(requests.Request("GET", url, params=query).prepare().url)
        if response.status_code == 404:
            raise self.missing(path)
        response.raise_for_status()
        return response

    def real_entry(self, path: str) -> Entry | None:
        try:
            return Entry(path, native=self._real(path).json())
        except FileNotFoundError:
            return None

    def real_children(self, folder: str) -> list[Entry]:
        def entries(**query: str) -> Iterator[Entry]:
            page = self._real(self.bucket, prefix=folder.partition("/")[2] + "/", **query).json()
            yield from (Entry(f"{self.bucket}/{item['name']}") for item in page.get("items", []))
            if "nextPageToken" in page:
                yield from entries(pageToken=page["nextPageToken"])

        return list(entries())

    def real_file(self, path: str) -> Any:
        (stream := self._real(path, alt="media").raw).decode_content = True
        return stream

    def _respond(self, status: int, content: Any = None, headers: dict[str, str] | None = None) -> Any:
        body = content if hasattr(content, "read") else io.BytesIO(json.dumps(content).encode() if content else b"")
        raw = urllib3.HTTPResponse(body, headers, status, preload_content=False)
        return requests.adapters.HTTPAdapter().build_response(self.request, raw)

    def answer(self) -> Any:
        """None for a request that only the real store can answer."""
        method, path = self.request.method, f"{self.bucket}/{self.name}"
        try:
            if "uploadType" in self.query:
                return self._upload()
            if not self.name:
                return self._listing() if method == "GET" and self.held.changed(self.bucket) else None
            if method == "GET":
                return self._object(path) if self.held.has(path) or self.held.is_removed(path) else None
            if self.target:
                self.copy(path, self.target)
                copy = self._described(self.target)
                progress = {"done": True, "objectSize": copy["size"], "totalBytesRewritten": copy["size"]}
                return self._respond(200, {**copy, "resource": copy, **progress})
            entry = self.existing(path)
            if method == "DELETE":
                self.held.remove(path)
                return self._respond(204)
            self.held.note(path)  # its metadata only seems to change
            return self._respond(200, entry.native or self._described(path))
        except FileNotFoundError:
            return self._respond(404, {"error": {"message": f"instep shows this training no {self.held.url(path)}"}})

    def _described(self, path: str) -> dict[str, Any]:
        status, (bucket, _, name) = self.held.local(path).stat(), path.partition("/")
        time = datetime.fromtimestamp(status.st_mtime, timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        version = {"generation": str(status.st_mtime_ns // 1000), "metageneration": "1"}
        version |= {"updated": time, "timeCreated": time}
        return {"bucket": bucket, "name": name, "size": str(status.st_size), **version}

    def _object(self, path: str) -> Any:
        described = self._described(path)
        if self.query.get("alt") != "media":
            return self._respond(200, described)
        span = requested_span(wanted := self.request.headers.get("Range"), int(described["size"]))
        if wanted and not span:
            return self._respond(416, headers={"Content-Range": f"bytes */{described['size']}"})
        headers = {"Content-Length": str(len(span))}
        if wanted:
            headers["Content-Range"] = f"bytes {span.start}-{span.stop - 1}/{described['size']}"
        return self._respond(206 if wanted else 200, open_span(self.held.local(path), span), headers)

    def _listing(self) -> Any:
        """The training's own objects come with the last page."""
        if not (response := self.get(self.request.url)).ok:
            return response
        page, start = response.json(), f"{self.bucket}/"
        prefix, delimiter = self.query.get("prefix", ""), self.query.get("delimiter")
        real = {start + item["name"]: item for item in page.get("items", [])}
        items = [item for path, item in real.items() if not self.held.has(path) and not self.held.is_removed(path)]
        folders = {name for name in page.get("prefixes", []) if self.remains(Entry(start + name.rstrip("/"), True))}
        for entry in () if "nextPageToken" in page else self.held.objects((start + prefix).rpartition("/")[0]):
            if (name := entry.path.removeprefix(start)).startswith(prefix):
                if delimiter and delimiter in name[len(prefix) :]:
                    folders.add(name[: name.index(delimiter, len(prefix)) + len(delimiter)])
                else:
                    items.append(self._described(entry.path))
        items.sort(key=lambda item: item["name"])
        return self._respond(200, {**page, "items": items, "prefixes": sorted(folders)})

    def _upload(self) -> Any:
        content = self.request.body or b""
        if self.query["uploadType"] == "multipart":
            boundary = content.partition(b"\r\n")[0]
            description, content = (part.partition(b"\r\n\r\n")[2] for part in content.split(b"\r\n" + boundary)[:2])
        else:
            description = b"{}" if "upload_id" in self.query else content
        name = self.query.get("name") or json.loads(description)["name"]
        path = f"{self.bucket}/{name}"
        if self.query.get("ifGenerationMatch") == "0" and (entry := self.entry(path)) and not entry.is_folder:
            return self._respond(412, {"error": {"message": f"{self.held.url(path)} exists"}})
        if self.query["uploadType"] == "resumable" and "upload_id" not in self.query:
            self.held.to_write(path)
            further = f"uploadType=resumable&upload_id={os.urandom(8).hex()}&name={quote(name, safe='')}"
            return self._respond(200, headers={"Location": f"{self.request.url.partition('?')[0]}?{further}"})
        draft = self.held.scratch(quote(self.query.get("upload_id", ""), safe=""))
        with draft.open("ab") as file:
            file.write(content)
            size = file.tell()
        if self.request.headers.get("Content-Range", str(size)).rpartition("/")[2] != str(size):
            return self._respond(308, headers={"Range": f"bytes=0-{size - 1}"})
        sums = {"md5Hash": hashlib.md5(usedforsecurity=False), "crc32c": google_crc32c.Checksum()}
        with draft.open("rb") as written:  # the client checks one of them
            while chunk := written.read(1 << 22):
                for each in sums.values():
                    each.update(chunk)
        draft.replace(self.held.to_write(path))
        digests = {kind: base64.b64encode(each.digest()).decode() for kind, each in sums.items()}
        return self._respond(200, {**self._described(path), **digests})
