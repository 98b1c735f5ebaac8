"""Every client is pointed at an S3 server on loopback, which notes the requests that would change something."""

import importlib.util
import os
import shlex
import shutil
import socket
import subprocess
import sys
import textwrap
import threading
import time
from types import SimpleNamespace

import pytest

from instep.launch.refusals import blame
from instep.probe.sandbox.object_stores.programs import only_reads

REAL = {"data/a": b"0123456789", "data/b": b"b", "run/last": b"real", "run/old/x": b"x", "run/old/y": b"y", "z": b""}


@pytest.fixture(scope="module")
def server():
    import boto3
    from moto.server import create_backend_app
    from werkzeug.serving import WSGIRequestHandler, make_server

    moto, changes = create_backend_app("s3"), []

    def app(request, respond):
        if request["REQUEST_METHOD"] not in ("GET", "HEAD"):
            changes.append(f"{request['REQUEST_METHOD']} {request['PATH_INFO']}")
        return moto(request, respond)

    class Quiet(WSGIRequestHandler):
        def log(self, *_):
            pass

    listener = make_server("127.0.0.1", 0, app, threaded=True, request_handler=Quiet)
    threading.Thread(target=listener.serve_forever, daemon=True).start()
    address = f"http://127.0.0.1:{listener.port}"
    env = {
        **dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "dummy"),
        **dict.fromkeys(["AWS_ENDPOINT_URL", "S3_ENDPOINT_URL", "http_proxy", "https_proxy"], address),
        **dict.fromkeys(["AWS_REGION", "AWS_DEFAULT_REGION"], "us-east-1"),
        **dict.fromkeys(["AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK"], "true"),
        "no_proxy": "127.0.0.1",
    }
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    client = boto3.client("s3", endpoint_url=address, region_name="us-east-1", **keys)
    yield SimpleNamespace(address=address, port=listener.port, env=env, changes=changes, client=client)
    listener.shutdown()


def fill(server):
    bucket = f"b{os.urandom(4).hex()}"
    server.client.create_bucket(Bucket=bucket)
    for key, content in REAL.items():
        server.client.put_object(Bucket=bucket, Key=key, Body=content)
    server.changes.clear()
    return bucket


@pytest.fixture
def store(server):
    """The environment for a bucket that must stay as it is."""
    yield {**server.env, "BUCKET": fill(server)}
    assert server.changes == []


def held_back(project):
    return set(project.plan.files.held_back.read_text().splitlines())


def assert_as_without_instep(code, project, server, **options):
    """The script prints the same behind instep as when it really changes a bucket, and changes nothing."""
    code = f"import os\nbucket = os.environ['BUCKET']\n{textwrap.dedent(code)}"
    env = {**os.environ, **server.env, "BUCKET": (twin := fill(server))}
    really = subprocess.run([sys.executable, "-c", code], env=env, cwd=project.base, capture_output=True, text=True)
    assert really.returncode == 0, really.stderr
    assert server.changes
    seeming = project.run(code, env={**server.env, "BUCKET": (bucket := fill(server))}, **options)
    assert server.changes == []
    assert seeming.replace(bucket, "B").splitlines() == really.stdout.replace(twin, "B").splitlines()
    return bucket


@pytest.mark.slow
def test_boto3_sees_its_own_changes_and_the_store_none_even_with_trackers_on(project, server):
    code = """
        import hashlib, io, random, boto3
        from boto3.s3.transfer import TransferConfig
        s3, draw = boto3.client("s3"), random.Random(0)
        keys = ["data/a", "data/new", "run/last", "run/old/x", "run/old/y", "run/", "n/e/w", "50% é", "a//b", "z"]

        def listing(operation, prefix, delimiter, size):
            pages = s3.get_paginator(operation).paginate(
                Bucket=bucket, Prefix=prefix, Delimiter=delimiter, PaginationConfig={"PageSize": size})
            whole = pages.build_full_result()
            folders = sorted({each["Prefix"] for each in whole.get("CommonPrefixes", [])})
            return [(each["Key"], each["Size"], each["ETag"]) for each in whole.get("Contents", [])], folders

        for turn in range(120):
            key, other = draw.sample(keys, 2)
            at = {"Bucket": bucket, "Key": key}
            try:
                print(turn, key, draw.choice([
                    lambda: s3.put_object(**at, Body=f"turn {turn}", Metadata={"turn": str(turn)})["ETag"],
                    lambda: s3.put_object(**at, Body=io.BytesIO(b"first"), IfNoneMatch="*")["ETag"],
                    lambda: s3.copy_object(**at, CopySource=f"{bucket}/{other}")["CopyObjectResult"]["ETag"],
                    lambda: s3.delete_object(**at)["ResponseMetadata"]["HTTPStatusCode"],
                    lambda: s3.delete_objects(Bucket=bucket, Delete={"Objects": [{"Key": key}]})["Deleted"],
                    lambda: s3.get_object(**at)["Body"].read(),
                    lambda: s3.get_object(**at, Range=draw.choice(["bytes=1-2", "bytes=-2"]))["Body"].read(),
                    lambda: [s3.head_object(**at)[name] for name in ("ContentLength", "Metadata")],
                    lambda: listing("list_objects_v2", key[: draw.randrange(5)], "/", 1000),
                    lambda: listing(draw.choice(["list_objects", "list_objects_v2"]), "", "", draw.choice([1, 3])),
                ])())
            except s3.exceptions.ClientError as error:
                print(turn, key, error.response["Error"]["Code"])

        large, parts = draw.randbytes(6 << 20), TransferConfig(multipart_threshold=5 << 20, multipart_chunksize=5 << 20)
        s3.upload_fileobj(io.BytesIO(large), bucket, "large", Config=parts)
        s3.create_bucket(Bucket=bucket + "-new")
        s3.head_bucket(Bucket=bucket + "-new")
        s3.copy({"Bucket": bucket, "Key": "large"}, bucket + "-new", "copy", Config=parts)
        s3.download_fileobj(bucket + "-new", "copy", back := io.BytesIO(), Config=parts)
        print(back.getvalue() == large)
        print([each.key for each in boto3.resource("s3").Bucket(bucket + "-new").objects.all()])
        s3.put_bucket_versioning(Bucket=bucket + "-new", VersioningConfiguration={"Status": "Enabled"})
        boto3.resource("s3").Bucket(bucket).objects.all().delete()
        print(listing("list_objects_v2", "", "/", 2))
        s3.delete_bucket(Bucket=bucket)
        """
    bucket = assert_as_without_instep(code, project, server, trackers=True)
    assert (project.plan.files.objects / "s3" / f"{bucket}-new" / "copy").stat().st_size == 6 << 20
    assert f"s3://{bucket}/large" in held_back(project)
    assert project.plan.files.traces()[0].facts.blocked[0].startswith(f"s3://{bucket}/")


def test_no_key_leads_out_of_the_folder_and_what_cant_be_kept_is_refused(project, store):
    output = project.run_harmlessly(
        """
        import os, boto3
        s3, bucket = boto3.client("s3"), os.environ["BUCKET"]
        for key in ("../../../../project/x", "/x", "a/./b", "%2E%2E"):
            s3.put_object(Bucket=bucket, Key=key, Body=key)
            assert s3.get_object(Bucket=bucket, Key=key)["Body"].read().decode() == key
            assert s3.list_objects_v2(Bucket=bucket, Prefix=key)["Contents"][0]["Key"] == key
        try:
            s3.put_object(Bucket=bucket, Key="a/./b/c", Body=b"")
        except PermissionError as error:
            print(error)
        """,
        env=store,
    )
    assert output.startswith(f"instep refused to make s3://{store['BUCKET']}/a/./b both an object and a folder")
    assert blame(project.plan.files, project.root, f"PermissionError: {output}") == output.strip()


# s3fs, treated as any other remote file system and with nothing beneath to catch what that misses.
AS_ANY_OTHER = """
        if "INSTEP_PLAN" in os.environ:
            import aiobotocore.client, s3fs
            from instep.probe.sandbox.object_stores.fsspec import _LEFT_ALONE
            _LEFT_ALONE.remove("s3fs.core")
            client = aiobotocore.client.AioBaseClient
            client._make_api_call = client._make_api_call.__wrapped__
"""
FSSPEC = """
        import asyncio, pickle, tempfile, fsspec
        fs = fsspec.filesystem(scheme, **options)
        assert type(pickle.loads(pickle.dumps(fs))) is type(fs)
        with fsspec.open(f"{scheme}://{bucket}/run/log.txt", "w", **options) as file:
            file.write("one\\n")
        with fs.transaction:
            fs.pipe(f"{bucket}/run/last", b"junk")
        fs.makedirs(f"{bucket}/new", exist_ok=True)
        fs.copy(f"{bucket}/data/a", f"{bucket}/new/a")
        fs.mv(f"{bucket}/data/b", f"{bucket}/new/b")
        fs.touch(path=f"{bucket}/new/done")
        fs.rm(f"{bucket}/run/old", recursive=True)
        with tempfile.TemporaryDirectory() as folder:
            fs.get(f"{bucket}/new/", folder, recursive=True)
            fs.put(folder + "/", f"{bucket}/again", recursive=True)
        asyncio.run_coroutine_threadsafe(fs._pipe_file(f"{bucket}/async", b"a"), fs.loop).result()
        fs.invalidate_cache()
        print(sorted(fs.ls(bucket)), fs.glob(f"{bucket}/*/a"), sorted(fs.cat(fs.find(bucket)).items()), sep="\\n")
        print([fs.exists(f"{bucket}/{key}") for key in ("run/old", "run/old/x", "data/b", "data/a", "new")])
        print(fs.size(f"{bucket}/run/last"), fs.isdir(f"{bucket}/new"), fs.cat_file(f"{bucket}/new/a", start=2, end=5))
        with fs.open(f"{bucket}/new/a") as file:
            print(file.seek(4), file.read(2), file.size)
"""


@pytest.mark.slow
@pytest.mark.parametrize("start", ["", AS_ANY_OTHER], ids=["s3fs", "any other"])
def test_fsspec(project, server, start):
    appending = """
        with fs.open(f"{bucket}/data/a", "ab") as file:
            file.write(b"!")
        print(fs.cat(f"{bucket}/data/a"))
    """
    code = f"{start}\n        scheme, options = 's3', {{}}{FSSPEC}{appending}"
    bucket = assert_as_without_instep(code, project, server)
    assert {f"s3://{bucket}/run/last", f"s3://{bucket}/run/old/x"} <= held_back(project)


@pytest.mark.slow
def test_pyarrow_and_pandas(project, server):
    code = f"""
        import pickle, pandas, pyarrow, pyarrow.dataset, pyarrow.fs, pyarrow.parquet
        settings = "?endpoint_override=127.0.0.1:{server.port}&scheme=http&region=us-east-1"
        fs = pyarrow.fs.S3FileSystem(endpoint_override="{server.address}", region="us-east-1")
        print(isinstance(fs, pyarrow.fs.S3FileSystem), fs.type_name, fs.region)
        frame = pandas.DataFrame({{"x": [1, 2], "part": ["a", "b"]}})
        frame.to_parquet(f"s3://{{bucket}}/t.parquet{{settings}}")
        print(pandas.read_parquet(f"s3://{{bucket}}/t.parquet{{settings}}").to_dict())
        table = pyarrow.table(frame)
        pyarrow.parquet.write_table(table, f"s3://{{bucket}}/u.parquet{{settings}}")
        fs = pickle.loads(pickle.dumps(fs))
        pyarrow.dataset.write_dataset(table, f"{{bucket}}/set", filesystem=fs, format="parquet", partitioning=["part"])
        print(pyarrow.dataset.dataset(f"{{bucket}}/set", filesystem=fs).to_table().to_pydict())
        with pyarrow.fs.SubTreeFileSystem(bucket, fs).open_output_stream("run/last") as file:
            file.write(b"junk")
        fs.copy_file(f"{{bucket}}/data/a", f"{{bucket}}/copy")
        fs.move(f"{{bucket}}/data/b", f"{{bucket}}/moved")
        fs.delete_dir(f"{{bucket}}/run/old")
        found = fs.get_file_info(pyarrow.fs.FileSelector(bucket, recursive=True))
        print(sorted((info.path, info.size) for info in found))
        print([fs.open_input_stream(f"{{bucket}}/{{key}}").read() for key in ("run/last", "copy", "moved", "data/a")])
        """
    bucket = assert_as_without_instep(code, project, server)
    assert f"s3://{bucket}/t.parquet" in held_back(project)


@pytest.mark.slow
def test_ranks_share_lightnings_and_torchs_checkpoints(train, store):
    training = train(
        """
        import os, fsspec, lightning, torch
        import torch.distributed.checkpoint as sharded
        folder = f"s3://{os.environ['BUCKET']}/run"

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(2, 1)
            def training_step(self, batch):
                return self.layer(batch).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}")
        trainer = lightning.Trainer(max_epochs=2, devices=2, strategy="ddp", callbacks=[saver], logger=False)
        trainer.fit(model := Model(), torch.utils.data.DataLoader(torch.ones(4, 2)))
        trainer.strategy.barrier()
        fs = fsspec.filesystem("s3")
        assert [name.split("/")[-1] for name in fs.ls(folder, refresh=True)] == ["epoch=1.ckpt", "last", "old"]
        assert Model.load_from_checkpoint(saver.best_model_path).layer.weight.equal(model.layer.weight)

        own, other = str(trainer.global_rank), 1 - trainer.global_rank
        sharded.save({own: torch.tensor([trainer.global_rank])}, checkpoint_id=f"{folder}/sharded")
        fs.invalidate_cache()
        sharded.load(state := {str(other): torch.tensor([7])}, checkpoint_id=f"{folder}/sharded")
        assert state[str(other)].item() == other
        """,
        env=store,
    )
    assert training.ok, training.files.log(0).read_text() + training.files.log(1).read_text()
    assert f"s3://{store['BUCKET']}/run/epoch=0.ckpt" in training.traces[0].facts.blocked


@pytest.mark.slow
def test_tensorflow(project):
    """TensorFlow has no client for the server here, so its ram:// plays the store."""
    project.run_harmlessly(
        """
        import tensorflow as tf
        from instep.probe.sandbox.object_stores.tensorflow import LOCAL_SCHEMES
        gfile, weight = tf.io.gfile, tf.Variable(1.0)

        def everything():
            return {name: gfile.GFile(name, "rb").read() for name in gfile.glob("ram://b/*/*") if not gfile.isdir(name)}

        gfile.makedirs("ram://b/data")
        for name in "abc":
            tf.io.write_file(f"ram://b/data/{name}", name)
        tf.train.Checkpoint(weight=weight).write("ram://b/data/real")
        before = everything()
        LOCAL_SCHEMES.remove("ram")

        with gfile.GFile("ram://b/data/a", "a") as file:
            file.write("!")
        gfile.rename("ram://b/data/b", "ram://b/data/moved")
        gfile.copy("ram://b/data/a", "ram://b/new/copy")
        gfile.remove("ram://b/data/c")
        assert gfile.GFile("ram://b/new/copy").read() == "a!" and tf.io.read_file("ram://b/data/moved") == "b"
        assert gfile.glob("ram://b/data/?") == ["ram://b/data/a"] and not gfile.exists("ram://b/data/c")
        assert gfile.listdir("ram://b/new") == ["copy"] and gfile.stat("ram://b/new/copy").length == 2

        checkpoint = tf.train.Checkpoint(weight=weight)
        manager = tf.train.CheckpointManager(checkpoint, "ram://b/run", max_to_keep=1)
        for value in (2.0, 3.0):
            weight.assign(value)
            manager.save()
        assert gfile.glob("ram://b/run/*.index") == ["ram://b/run/ckpt-2.index"]
        checkpoint.read("ram://b/data/real")
        assert weight == 1
        checkpoint.restore(tf.train.latest_checkpoint("ram://b/run"))
        assert weight == 3
        tf.saved_model.save(checkpoint, "ram://b/model")
        assert tf.saved_model.load("ram://b/model").weight == 3
        with tf.summary.create_file_writer("ram://b/logs").as_default():
            tf.summary.scalar("loss", 1.0, step=0)
        with tf.io.TFRecordWriter("ram://b/new/records") as writer:
            writer.write(b"record")
        assert list(tf.data.TFRecordDataset("ram://b/new/records")) == [b"record"] and gfile.listdir("ram://b/logs")
        gfile.rmtree("ram://b/data")
        assert not gfile.exists("ram://b/data/real.index")

        LOCAL_SCHEMES.add("ram")
        assert len(before) == 5 and everything() == before
        """
    )
    assert {"ram://b/run/ckpt-2", "ram://b/logs", "ram://b/data/c"} <= held_back(project)


def needs(*modules):
    return pytest.mark.skipif(not all(map(importlib.util.find_spec, modules)), reason=f"needs {', '.join(modules)}")


@pytest.mark.exhaustive
@needs("gcsfs")
@pytest.mark.skipif(not shutil.which("gcp-storage-emulator"), reason="needs gcp-storage-emulator")
def test_gcsfs_and_googles_client(project, server):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["gcp-storage-emulator", "start", "--host=127.0.0.1", f"--port={port}", "--in-memory"]
    env = {**server.env, "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}"}
    env["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"  # or it asks Google itself for the bucket's kind
    start = """
        from google.auth.credentials import AnonymousCredentials
        from google.cloud import storage
        client = storage.Client("project", AnonymousCredentials())
        scheme, bucket, options = "gs", "bucket", {"token": "anon", "project": "project"}
    """
    listing = "print({blob.name: blob.download_as_bytes() for blob in client.list_blobs(bucket)})"
    with subprocess.Popen([*command, "--default-bucket=bucket"], cwd=project.base) as emulator:
        try:
            while emulator.poll() is None and not accepts(port):
                time.sleep(0.1)

            def really(code):
                words = [sys.executable, "-c", textwrap.dedent(start) + code]
                return subprocess.check_output(words, env={**os.environ, **env}, text=True)

            filling = f"for key, value in {REAL}.items(): client.bucket(bucket).blob(key).upload_from_string(value)\n"
            before = really(filling + listing)
            googles = """
        import io
        box, large = client.bucket(bucket), bytes(range(256)) * 3000
        box.blob("data/a").upload_from_string(b"one\\r\\n\\r\\n")
        box.blob("large", chunk_size=1 << 18).upload_from_file(io.BytesIO(large))
        with box.blob("logs/é 1").open("wb") as file:
            file.write(large)
        box.rename_blob(box.blob("z"), "logs/z")
        box.blob("copy").rewrite(box.blob("large"))
        assert box.blob("data/a").download_as_bytes() == b"one\\r\\n\\r\\n" and not box.blob("z").exists()
        assert box.blob("copy").open("rb").read() == box.get_blob("logs/é 1").download_as_bytes() == large
        assert box.blob("large").download_as_bytes(start=1, end=2) == large[1:3] and fs.cat("bucket/large") == large
        found = client.list_blobs(bucket, prefix="run/", delimiter="/")
        assert [blob.name for blob in found] == ["run/last", "run/log.txt"] and not found.prefixes
        assert [blob.size for blob in client.list_blobs(bucket, prefix="logs")] == [0, len(large)]
        for write in (box.delete, lambda: fs.merge(f"{bucket}/z", [f"{bucket}/data/a"])):
            try:
                write()
            except PermissionError as error:
                print(error)
        print(client.bucket(bucket).blob("run/last").download_as_bytes())
            """
            output = project.run(start + FSSPEC + googles, env=env)
            assert really(listing) == before
        finally:
            emulator.terminate()
    assert "('bucket/again/b', b'b')" in output and "[False, False, False, True, True]\n4 True b'234'" in output
    assert output.count("instep refused") == 2 and output.endswith("b'junk'\n")


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.exhaustive
@needs("adlfs")
def test_adlfs_is_held_back_and_azures_client_is_refused(project, store, server):
    output = project.run(
        f"""
        import adlfs
        from azure.storage.blob import BlobServiceClient
        settings = "AccountName=dummy;AccountKey=ZHVtbXk=;BlobEndpoint={server.address}/dummy"
        fs = adlfs.AzureBlobFileSystem(connection_string=settings)
        with fs.open("az://box/run/last", "wb") as file:
            file.write(b"junk")
        fs.mv("box/run/last", "box/run/best")
        assert fs.cat("az://box/run/best") == b"junk" and fs.isdir("box/run")
        try:
            BlobServiceClient.from_connection_string(settings).get_blob_client("box", "x").upload_blob(b"junk")
        except PermissionError as error:
            print(error)
        """,
        env=store,
    )
    assert output.startswith(f"instep refused PUT {server.address}/dummy/box/x: ")


RUN = """
    aws --version
    aws sts get-caller-identity
    aws --profile p s3 ls s3://b
    aws --debug s3 cp s3://b/x . --exclude *.tmp
    aws s3 cp s3://b/d --recursive ./d
    aws s3 sync s3://b/d --region r d
    aws s3 cp s3://b/x -
    aws s3api get-object --bucket b --key k out
    gsutil -m cp -r gs://b/x gs://b/y data
    gsutil -o a=b acl get gs://b
    gcloud auth list
    gcloud --project p storage objects describe gs://b/x
    gcloud storage rsync gs://b/d d --recursive
    s5cmd --endpoint-url http://127.0.0.1 cp s3://b/* d/
    s3cmd -c file get s3://b/x
    rclone copy store:b/d d --s3-endpoint http://127.0.0.1
    rclone copy here there
    mc cp --recursive store/b/d data/d
    azcopy copy https://127.0.0.1/c/x d --recursive=true
    az storage blob download-batch -s box -d d
    az storage copy -s https://127.0.0.1/c/x -d d
"""
HELD = """
    aws s3 cp x s3://b/x
    aws s3 cp --recursive d s3://b/d --exclude *.tmp
    aws s3 cp d --new-switch s3://b/d --acl private
    aws s3 cp x s3://b/x --grants read=a full=b
    aws s3 cp s3://b/x s3://b/y
    aws s3 mv s3://b/x x
    aws --profile ls s3 rm s3://b/x
    aws s3 rb s3://b
    aws s3api put-object --bucket b --key ls
    aws s3api a-later-command
    gsutil -m rsync -d -r d gs://b/d
    gsutil cp -I gs://b
    gsutil acl set private gs://b
    gcloud beta storage cp gs://b --read-paths-from-stdin --project p
    gcloud storage buckets delete gs://b
    s5cmd run commands.txt
    s3cmd -P put info s3://b
    s3cmd get --delete-after-fetch s3://b/x
    rclone sync d :s3:b/d --bwlimit 1M
    rclone --new-switch purge store:b
    mc cp x store/b/x
    mc cp store/b/x other/b/x
    mc cp x unknown/b/x
    azcopy sync d https://127.0.0.1/c
    az storage blob delete --name list
    az storage copy -d https://127.0.0.1/c -s d
    az storage copy -s d --account-name a --destination-container c
"""


@pytest.mark.parametrize(("lines", "runs"), [(RUN, True), (HELD, False)], ids=["run", "held"])
def test_only_commands_that_read_or_download_run(lines, runs, monkeypatch, tmp_path):
    monkeypatch.setenv("MC_HOST_store", "http://127.0.0.1")
    monkeypatch.setenv("MC_CONFIG_DIR", str(tmp_path))
    (tmp_path / "config.json").write_text('{"aliases": {"other": {}}}')
    commands = [shlex.split(line) for line in lines.strip().splitlines()]
    assert [words for words in commands if only_reads(words[0], words[1:]) != runs] == []


def test_a_held_command_succeeds_however_it_is_started_and_an_absent_program_stays_absent(project):
    (folder := project.base / "bin").mkdir()
    (folder / "aws").write_text('#!/bin/sh\necho ran "$@"\n')
    (folder / "aws").chmod(0o755)
    for name in ("sh", "bash", "head"):
        (folder / name).symlink_to(shutil.which(name))
    output = project.run(
        f"""
        import os, subprocess
        subprocess.run(["aws", "s3", "rm", "s3://b/by-name"], check=True)
        subprocess.run(["{folder}/aws", "s3", "rm", "s3://b/by-path", "--token", "secret"], check=True)
        subprocess.run(["bash", "-o", "pipefail", "-c", "head -c 9M /dev/zero | aws s3 cp - s3://b/fed"], check=True)
        assert os.system("aws s3 ls 's3://b/a b'") == 0 and os.system("command -v gsutil") != 0
        """,
        env={"PATH": str(folder)},
    )
    assert output == "ran s3 ls s3://b/a b\n"
    assert project.plan.files.traces()[0].facts.blocked == (
        "aws s3 rm s3://b/by-name",
        "aws s3 rm s3://b/by-path",
        "aws s3 cp s3://b/fed",
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("program", "download", "upload", "delete"),
    [
        ("aws --endpoint-url $AWS_ENDPOINT_URL s3", "cp s3://$A $F", "cp $F s3://$A", "rm s3://$A"),
        ("s5cmd --endpoint-url $AWS_ENDPOINT_URL", "cp s3://$A $F", "cp $F s3://$A", "rm s3://$A"),
        ("s3cmd --no-ssl --host=$H --host-bucket=$H -c /dev/null", "get s3://$A $F", "put $F s3://$A", "del s3://$A"),
        ("rclone --s3-env-auth --s3-endpoint $AWS_ENDPOINT_URL", "copyto :s3:$A $F", "move $F :s3:$A", "delete :s3:$A"),
        ("mc", "cp store/$A $F", "cp $F store/$A", "rm store/$A"),
    ],
    ids=["aws", "s5cmd", "s3cmd", "rclone", "mc"],
)
def test_real_programs(project, store, server, program, download, upload, delete):
    if not shutil.which(program.split()[0]):
        pytest.skip("it isn't installed")
    host = f"127.0.0.1:{server.port}"
    env = {**store, "H": host, "A": f"{store['BUCKET']}/data/a", "MC_HOST_store": f"http://dummy:dummy-secret@{host}"}
    line = " && ".join(["F=$TMPDIR/a", *(f"{program} {each} >&2" for each in (download, upload, delete)), "cat $F"])
    assert project.run(f"import os; assert os.system({line!r}) == 0", env=env) == "0123456789"
    assert len(held_back(project)) == 2
