"""Each library writes over a user's file and into a new folder, and reads back what it wrote."""

import pytest


@pytest.fixture
def project(guarded):
    return guarded


def test_torch_and_safetensors(project, tmp_path):
    project.add(dict.fromkeys(["model.pt", "modèle.pt", "script.pt", "model.safetensors", "shards/.metadata"], "mine"))
    source = tmp_path / "digits.bin"
    source.write_text("downloaded")
    before = project.state()
    project.run(
        f"""
        import os, pathlib, torch, safetensors.torch, torch.distributed.checkpoint as dcp
        os.mkdir("new")
        state = {{"w": torch.arange(3.0)}}
        for name in ("model.pt", "modèle.pt", pathlib.Path("new/model.pt")):
            torch.save(state, name)
            assert torch.load(name)["w"][2] == torch.load(name, mmap=True)["w"][2] == 2
        torch.jit.save(torch.jit.script(torch.nn.Linear(1, 5)), "script.pt")
        assert torch.jit.load("script.pt").bias.numel() == 5
        torch.export.save(torch.export.export(torch.nn.Linear(1, 5), (torch.ones(1),)), "new/exported.pt2")
        torch.export.load("new/exported.pt2")
        safetensors.torch.save_file(state, "model.safetensors")
        assert safetensors.torch.load_file("model.safetensors")["w"][2] == 2
        torch.distributed.init_process_group("gloo", init_method="file://" + os.path.abspath("new/store"), rank=0,
                                             world_size=1)
        dcp.save(state, checkpoint_id="shards")
        loaded = {{"w": torch.zeros(3)}}
        dcp.load(loaded, checkpoint_id="shards")
        assert loaded["w"][2] == 2
        os.mkdir("data")
        for name in ("data/digits.bin", "model.pt"):
            torch.hub.download_url_to_file({source.as_uri()!r}, name, progress=False)
    """,
        env={"GLOO_SOCKET_IFNAME": "lo"},
    )
    after = project.state()
    assert after.pop("data/digits.bin")[0] == b"downloaded" and after.pop("data")
    assert after == before


def test_numpy_h5py_arrow_sqlite_and_tokenizers(project):
    import sqlite3

    project.add(dict.fromkeys(["a.npy", "a.bin", "a.h5", "a.parquet", "a.arrow", "a.csv", "tokenizer.json"], "mine"))
    with sqlite3.connect(project.root / "study.db") as database:
        database.execute("create table trials as select 1")
    project.run_harmlessly("""
        import os, sqlite3, h5py, numpy as np, pyarrow as pa, pyarrow.csv, pyarrow.feather, pyarrow.parquet as pq
        import pandas, tokenizers
        os.mkdir("new")
        np.memmap("a.bin", dtype="u1", mode="r+")[0] = ord("n")
        assert open("a.bin").read() == "nine"
        table = pa.table({"x": [1, 2]})
        for at in ("", "new/"):
            np.save(at + "a.npy", np.arange(3))
            assert np.load(at + "a.npy", mmap_mode="r")[2] == 2
            np.arange(3).tofile(at + "a.bin")
            assert np.fromfile(at + "a.bin", int)[2] == 2
            np.savetxt(at + "a.csv", [1, 2])
            assert np.loadtxt(at + "a.csv")[1] == 2
            for mode in "wa":
                with h5py.File(at + "a.h5", mode) as file:
                    file[mode] = 1
            assert list(h5py.File(at + "a.h5")) == ["a", "w"]
            pq.write_table(table, at + "a.parquet")
            assert pq.read_table(at + "a.parquet") == table
            table.to_pandas().to_parquet(at + "a.parquet")
            assert len(pandas.read_parquet(at + "a.parquet")) == 2
            pq.write_to_dataset(table, at + "parts")
            assert pq.read_table(at + "parts") == table
            pa.feather.write_feather(table, at + "a.arrow")
            assert pa.feather.read_table(at + "a.arrow") == table
            with pa.OSFile(at + "a.arrow", "wb") as sink, pa.ipc.new_file(sink, table.schema) as writer:
                writer.write(table)
            assert pa.ipc.open_file(pa.memory_map(at + "a.arrow")).read_all() == table
            pa.csv.write_csv(table, at + "a.csv")
            assert pa.csv.read_csv(at + "a.csv") == table
            tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).save(at + "tokenizer.json")
            tokenizer = tokenizers.Tokenizer.from_file(at + "tokenizer.json")
            assert os.path.exists(tokenizer.model.save(at or ".")[0])
        with sqlite3.connect("study.db") as database:
            database.execute("insert into trials values (2)")
        database = sqlite3.connect("file:study.db?mode=ro", uri=True)
        assert database.execute("select * from trials").fetchall() == [(1,), (2,)]
    """)


def test_hydra_changes_into_its_output_folder(project):
    output = project.run_harmlessly("""
        import os, sys, hydra
        sys.argv += ["hydra.job.chdir=True", "hydra.run.dir=outputs/run"]

        @hydra.main(version_base=None)
        def main(config):
            print(os.getcwd(), hydra.utils.get_original_cwd(), sorted(os.listdir()))
        main()
    """)
    assert output == f"{project.root}/outputs/run {project.root} ['.hydra', 'script.log']\n"


@pytest.mark.slow
def test_tensorflow_and_keras(project):
    project.add(dict.fromkeys(["a.txt", "old/a", "model.keras", "model.weights.h5", "ckpt/checkpoint.txt"], "mine"))
    project.run_harmlessly("""
        import glob, os, numpy as np, tensorflow as tf, keras, tf_keras
        files = tf.io.gfile
        with files.GFile("a.txt", "a") as file:
            file.write("!")
        files.makedirs("new/deep")
        files.rename("a.txt", "new/a.txt")
        files.copy("new/a.txt", "new/b.txt")
        files.rmtree("old")
        assert files.GFile("new/b.txt").read() == "mine!" and files.stat("new/b.txt").length == 5
        assert sorted(files.glob("new/*.txt")) == ["new/a.txt", "new/b.txt"] and not files.exists("old")
        tf.io.write_file("made/c.txt", "c")
        assert tf.io.read_file("made/c.txt") == "c"
        with tf.io.TFRecordWriter("new/a.tfrecord") as writer:
            writer.write(b"r")
        assert list(tf.data.TFRecordDataset(["new/a.tfrecord"]).cache("new/cache").as_numpy_iterator()) == [b"r"]

        weight = tf.Variable(1.0)
        checkpoint = tf.train.Checkpoint(weight=weight)
        manager = tf.train.CheckpointManager(checkpoint, "ckpt", max_to_keep=1)
        for value in (2.0, 3.0):
            weight.assign(value)
            manager.save()
        weight.assign(0.0)
        checkpoint.restore(tf.train.latest_checkpoint("ckpt")).assert_consumed()
        assert weight.numpy() == 3 and glob.glob("ckpt/*.index") == ["ckpt/ckpt-2.index"]
        tf.saved_model.save(checkpoint, "exported")
        assert tf.saved_model.load("exported").weight.numpy() == 3

        for library, name in ((keras, "model.keras"), (tf_keras, "legacy")):
            model = library.Sequential([library.Input((1,)), library.layers.Dense(1)])
            model.compile("sgd", "mse")
            logs = f"logs/{name}"
            callbacks = library.callbacks
            model.fit(np.ones((2, 1)), np.ones(2), verbose=0, callbacks=[
                callbacks.TensorBoard(logs), callbacks.ModelCheckpoint(name), callbacks.CSVLogger("log.csv"),
                callbacks.BackupAndRestore("backup")])
            assert library.models.load_model(name).get_weights()[1] == model.get_weights()[1]
            model.save_weights("model.weights.h5")
            model.load_weights("model.weights.h5")
            assert glob.glob(f"{logs}/train/events*")
    """)
