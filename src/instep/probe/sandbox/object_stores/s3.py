"""S3 through botocore, and so boto3, aiobotocore and s3fs: every operation of theirs passes `_make_api_call`.

An answer is worked out by a generator, which yields the reads that it needs of the real store. So it serves blocking
and asynchronous clients alike, and every request that leaves passes one test that it is a read.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import json
import os
import shutil
import sys
from collections.abc import Generator
from datetime import datetime, timezone
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from instep.probe.hooks import wrap
from instep.probe.sandbox.object_stores.held import Held, open_span, refusal, requested_span
from instep.records.folders import read_json, write_whole

Fields = dict[str, Any]
Answer = Generator[tuple[str, Fields], Any, Any]

_DESCRIPTIONS = ("Metadata", "ContentType", "ContentEncoding", "ContentDisposition", "CacheControl")
_OUR_TOKEN = "instep:"  # and then the last name of the page before
_CHUNK = 1 << 22


def install(module: Any) -> None:
    if hasattr(module, "AioBaseClient"):
        wrap(module.AioBaseClient, "_make_api_call", _call_async)
    else:
        wrap(module.BaseClient, "_make_api_call", _call)


def _call(call: Any, client: Any, operation_name: str, api_params: Fields) -> Any:
    if client.meta.service_model.service_name != "s3":
        return call(client, operation_name, api_params)
    answer = _Request(client, operation_name, api_params, _body).answer()
    resume: Any = functools.partial(next, answer)
    while True:
        try:
            name, fields = resume()
        except StopIteration as done:
            return done.value
        try:
            result = fields["Body"].read(_CHUNK) if name == "read" else call(client, _read(client, name), fields)
            resume = functools.partial(answer.send, result)
        except Exception as error:
            resume = functools.partial(answer.throw, error)


async def _call_async(call: Any, client: Any, operation_name: str, api_params: Fields) -> Any:
    if client.meta.service_model.service_name != "s3":
        return await call(client, operation_name, api_params)
    answer = _Request(client, operation_name, api_params, _async_body).answer()
    resume: Any = functools.partial(next, answer)
    while True:
        try:
            name, fields = resume()
        except StopIteration as done:
            return done.value
        try:
            result = fields["Body"].read(_CHUNK) if name == "read" else call(client, _read(client, name), fields)
            resume = functools.partial(answer.send, await result if hasattr(result, "__await__") else result)
        except Exception as error:
            resume = functools.partial(answer.throw, error)


def _is_read(client: Any, name: str) -> bool:
    method = client.meta.service_model.operation_model(name).http["method"]
    return method in ("GET", "HEAD") or name == "SelectObjectContent"


def _read(client: Any, name: str) -> str:
    if not _is_read(client, name):
        raise refusal(f"S3's {name}")
    return name


class _AsyncSlice:
    """As much of aiohttp's response as aiobotocore's body uses."""

    def __init__(self, stream: io.BufferedReader) -> None:
        self._stream, self.content, self.close = stream, self, stream.close

    async def read(self, size: int = -1) -> bytes:
        return self._stream.read(size)

    def at_eof(self) -> bool:
        return not self._stream.peek(1)

    async def __aenter__(self) -> _AsyncSlice:
        return self

    async def __aexit__(self, *_: Any) -> None:
        self.close()


def _body(path: Path, span: range) -> Any:
    botocore = sys.modules.get("botocore.response") or sys.modules["awscli.botocore.response"]
    return botocore.StreamingBody(open_span(path, span), len(span))


def _async_body(path: Path, span: range) -> Any:
    stream = _AsyncSlice(open_span(path, span))
    return sys.modules["aiobotocore.response"].StreamingBody(stream, len(span))


class _Request:
    def __init__(self, client: Any, operation: str, fields: Fields, body: Any) -> None:
        self.client, self.operation, self.fields, self.body = client, operation, fields, body
        self.held = Held("s3")
        self.bucket = fields.get("Bucket", "")
        self.path = f"{self.bucket}/{fields['Key']}" if "Key" in fields else self.bucket

    def answer(self) -> Answer:
        if _is_read(self.client, self.operation):
            result = yield from self._reading()
        else:
            result = yield from self._writing()
        status = 204 if self.operation == "DeleteObject" else 200
        return {"ResponseMetadata": {"HTTPStatusCode": status, "HTTPHeaders": {}, "RetryAttempts": 0}, **result}

    def _error(self, status: int, code: str) -> Any:
        code = str(status) if self.operation.startswith("Head") else code  # such an answer has no body to name it in
        message = f"{self.held.url(self.path)}, as instep shows it to this training"
        details = {"Error": {"Code": code, "Message": message}, "ResponseMetadata": {"HTTPStatusCode": status}}
        return self.client.exceptions.from_code(code)(details, self.operation)

    def _reading(self) -> Answer:
        operation, fields, held = self.operation, self.fields, self.held
        if operation in ("ListObjects", "ListObjectsV2"):
            if held.changed(f"{self.bucket}/{fields.get('Prefix', '')}".rpartition("/")[0]):
                return (yield from self._listing())
        elif "Key" in fields and not fields.get("VersionId") and operation != "ListParts":
            if held.is_removed(self.path):
                raise self._error(404, "NoSuchKey")
            if held.has(self.path):
                return self._own_object()
        try:
            result = yield operation, fields
        except self.client.exceptions.ClientError as error:
            if not self._is_own_bucket(error):
                raise
            if "Key" in fields:
                raise self._error(404, "NoSuchKey") from None
            return {}
        if operation == "ListBuckets" and "ContinuationToken" not in fields:
            real = {bucket["Name"] for bucket in result["Buckets"]}
            made = [entry for entry in held.children("") if entry.path not in real]
            result["Buckets"] += [{"Name": entry.path, "CreationDate": _time(entry.modified)} for entry in made]
        return result

    def _is_own_bucket(self, error: Any) -> bool:
        absent = ("NoSuchBucket", "404") if self.operation == "HeadBucket" else ("NoSuchBucket",)
        return error.response["Error"].get("Code") in absent and bool(self.held.entry(self.bucket))

    def _own_object(self) -> Fields:
        described = self._described(self.path)
        size = described["ContentLength"]
        if self.operation not in ("GetObject", "HeadObject"):
            if self.operation == "SelectObjectContent":
                raise refusal(f"a query of {self.held.url(self.path)}, which only this training holds")
            return {"TagSet": [], "Grants": [], "ObjectSize": size, **described}
        span = requested_span(self.fields.get("Range"), size)
        if self.fields.get("Range"):
            if not span:
                raise self._error(416, "InvalidRange")
            described["ContentRange"] = f"bytes {span.start}-{span.stop - 1}/{size}"
        if self.operation == "GetObject":
            described["Body"] = self.body(self.held.local(self.path), span)
        return {**described, "ContentLength": len(span)}

    def _described(self, path: str, given: Fields | None = None) -> Fields:
        """The headers of a held object. They belong to its present file, whichever client wrote that."""
        status = self.held.local(path).stat()
        record = self.held.scratch(f"{status.st_ino}-{status.st_mtime_ns}-{status.st_size}.json")
        if given is not None or (known := read_json(record)) is None:
            known = {name: value for name, value in (given or {}).items() if name in _DESCRIPTIONS}
            known["ETag"] = _tag(self.held.local(path))
            write_whole(record, json.dumps(known))
        basics = {"ContentLength": status.st_size, "LastModified": _time(status.st_mtime)}
        return {"Metadata": {}, "ContentType": "binary/octet-stream", **basics, **known}

    def _listing(self) -> Answer:
        fields, held = self.fields, self.held
        prefix, delimiter, most = fields.get("Prefix", ""), fields.get("Delimiter", ""), fields.get("MaxKeys", 1000)
        token = fields.get("ContinuationToken", "")
        if token and not token.startswith(_OUR_TOKEN):  # it began before the first change, so it needn't show any
            return (yield self.operation, fields)
        after = token.removeprefix(_OUR_TOKEN) or fields.get("StartAfter") or fields.get("Marker") or ""
        found = yield from self._remaining(prefix, delimiter, after, most + 1)
        for entry in held.objects(f"{self.bucket}/{prefix}".rpartition("/")[0]):
            key = entry.path.removeprefix(f"{self.bucket}/")
            if not key.startswith(prefix) or key <= after:
                continue
            if delimiter and delimiter in key[len(prefix) :]:
                folder = key[: key.index(delimiter, len(prefix)) + len(delimiter)]
                found[folder] = {"Prefix": folder}
            else:
                with contextlib.suppress(FileNotFoundError):  # another rank removed it meanwhile
                    tag = self._described(entry.path)["ETag"]
                    details = {"Size": entry.size, "LastModified": _time(entry.modified), "StorageClass": "STANDARD"}
                    found[key] = {"Key": key, "ETag": tag, **details}
        found.pop(after, None)
        names = sorted(found)[:most]
        result = {"Name": self.bucket, "Prefix": prefix, "MaxKeys": most, "KeyCount": len(names)}
        result["IsTruncated"] = 0 < most < len(found)
        if result["IsTruncated"]:
            result |= {"NextContinuationToken": _OUR_TOKEN + names[-1], "NextMarker": names[-1]}
        for name in names:
            result.setdefault("Contents" if "Key" in found[name] else "CommonPrefixes", []).append(found[name])
        return result

    def _remaining(self, prefix: str, delimiter: str, after: str, wanted: int) -> Answer:
        """What the real store lists and the training has not removed, by name: all of it, or at least `wanted`."""
        query: Fields = {name: self.fields[name] for name in ("Bucket", "RequestPayer") if name in self.fields}
        optional = {"Prefix": prefix, "Delimiter": delimiter, "StartAfter": after}
        query |= {name: value for name, value in optional.items() if value}
        found: dict[str, Fields] = {}
        while len(found) < wanted:
            try:
                page = yield "ListObjectsV2", dict(query)
            except self.client.exceptions.ClientError as error:
                if self._is_own_bucket(error):
                    break
                raise
            for item in page.get("Contents", []):
                if not self.held.is_removed(f"{self.bucket}/{item['Key']}"):
                    found[item["Key"]] = item
            for item in page.get("CommonPrefixes", []):
                thinned = self.held.removed_under(f"{self.bucket}/{item['Prefix']}".rpartition("/")[0])
                if item["Prefix"] != after and (not thinned or (yield from self._remaining(item["Prefix"], "", "", 1))):
                    found[item["Prefix"]] = item
            if not page.get("IsTruncated"):
                break
            query["ContinuationToken"] = page["NextContinuationToken"]
        return found

    def _writing(self) -> Answer:
        operation, fields, held = self.operation, self.fields, self.held
        if fields.get("IfNoneMatch") == "*" and (yield from self._exists()):
            raise self._error(412, "PreconditionFailed")
        if operation in ("PutObject", "CopyObject"):
            draft = held.scratch()
            source = yield from self._receive(draft)
            copied = operation == "CopyObject" and fields.get("MetadataDirective") != "REPLACE"
            return self._publish(draft, source if copied else fields)
        if operation == "CreateMultipartUpload":
            upload = held.scratch()
            write_whole(upload, json.dumps({name: fields[name] for name in _DESCRIPTIONS if name in fields}))
            return {"Bucket": self.bucket, "Key": fields["Key"], "UploadId": upload.name}
        if operation in ("UploadPart", "UploadPartCopy"):
            yield from self._receive(part := self._part(fields["PartNumber"]))
            tag = {"ETag": _tag(part)}
            return {**tag, "CopyPartResult": tag}
        if operation == "CompleteMultipartUpload":
            with (draft := held.scratch()).open("wb") as whole:
                for part in [self._part(each["PartNumber"]) for each in fields["MultipartUpload"]["Parts"]]:
                    with part.open("rb") as content:
                        shutil.copyfileobj(content, whole, _CHUNK)
                    part.unlink()
            return self._publish(draft, read_json(held.scratch(fields["UploadId"])))
        if operation in ("DeleteObject", "DeleteObjects"):
            objects = fields["Delete"]["Objects"] if "Delete" in fields else [fields]
            for each in objects:
                (held.note if each.get("VersionId") else held.remove)(f"{self.bucket}/{each['Key']}")
            return {"Deleted": [{"Key": each["Key"]} for each in objects]} if "Delete" in fields else {}
        if operation == "RenameObject":
            raise refusal(f"a rename to {held.url(self.path)}")
        if operation == "CreateBucket":
            held.make_folder(self.bucket)
        held.note(self.path)  # tags, policies and the like only seem to change
        return {}

    def _exists(self) -> Answer:
        try:
            yield from _Request(self.client, "HeadObject", _naming(self.path), self.body).answer()
        except self.client.exceptions.ClientError:
            return False
        return True

    def _part(self, number: int) -> Path:
        upload = self.fields["UploadId"]
        if not upload.isalnum() or not os.path.exists(self.held.scratch(upload)):
            raise refusal(f"an upload to {self.held.url(self.path)} that began outside this training")
        return self.held.scratch(f"{upload}-{number}")

    def _receive(self, draft: Path) -> Answer:
        """Writes the request's content, or that of its source, and returns where that came from."""
        origin = self.fields
        if source := self.fields.get("CopySource"):
            if isinstance(source, str):
                path, _, version = source.lstrip("/").partition("?versionId=")
                source = {**_naming(path), "VersionId": unquote(version)}
            wanted = {**source, "Range": self.fields.get("CopySourceRange")}
            wanted["RequestPayer"] = self.fields.get("RequestPayer")
            wanted = {name: value for name, value in wanted.items() if value}
            origin = yield from _Request(self.client, "GetObject", wanted, self.body).answer()
        content = origin.get("Body", b"")
        with draft.open("wb") as file:
            if hasattr(content, "read"):
                while chunk := (yield "read", origin):
                    file.write(chunk.encode() if isinstance(chunk, str) else chunk)
            else:
                file.write(content.encode() if isinstance(content, str) else content)
        return origin

    def _publish(self, draft: Path, given: Fields) -> Fields:
        draft.replace(self.held.to_write(self.path))
        described = self._described(self.path, given)
        result = {name: described[name] for name in ("ETag", "LastModified")}
        return {**result, "CopyObjectResult": result, **_naming(self.path)}


def _naming(path: str) -> Fields:
    bucket, _, key = path.partition("/")
    return {"Bucket": bucket, "Key": key}


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, timezone.utc)


def _tag(path: Path) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
    return f'"{digest.hexdigest()}"'
