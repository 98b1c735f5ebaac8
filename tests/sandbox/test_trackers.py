"""Every client is pointed at a listener on loopback, which notes what reaches it."""

import base64
import http.server
import importlib.util
import json
import threading

import pytest

from instep.records.plan import STEP_CHECK


@pytest.fixture
def listener():
    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            server.heard.append(f"{self.command} {self.path}")
            served = "/resolve/" in self.path and "/public/" in self.path
            self.send_response(200 if served else 400)
            for name, value in {"ETag": '"abc"', "X-Repo-Commit": "1" * 40, "Content-Length": 2 * served}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"{}" * (served and self.command == "GET"))

        do_GET = do_POST = do_PUT = do_HEAD = do_DELETE = do_PATCH = do_CONNECT = answer

        def log_message(self, *_):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.heard = []
    address = f"http://127.0.0.1:{server.server_port}"
    names = ["WANDB_BASE_URL", "MLFLOW_TRACKING_URI", "HF_ENDPOINT", "http_proxy", "https_proxy"]
    names += ["HTTP_PROXY", "HTTPS_PROXY", "COMET_URL_OVERRIDE"]
    names += ["CLEARML_API_HOST", "CLEARML_WEB_HOST", "CLEARML_FILES_HOST"]
    server.env = {
        **dict.fromkeys(names, address),
        **dict.fromkeys(["no_proxy", "NO_PROXY"], "127.0.0.1"),
        **dict.fromkeys(["HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK"], "1"),
        "MLFLOW_DISABLE_TELEMETRY": "true",
        **dict.fromkeys(
            ["WANDB_ERROR_REPORTING", "COMET_ERROR_TRACKING_ENABLE", "COMET_AUTO_LOG_ENV_DETAILS"], "false"
        ),
        **dict.fromkeys(["COMET_API_KEY", "CLEARML_API_ACCESS_KEY", "CLEARML_API_SECRET_KEY"], "key"),
        "NEPTUNE_API_TOKEN": base64.b64encode(
            json.dumps({"api_address": address, "api_url": address}).encode()
        ).decode(),
        "WANDB_API_KEY": "0" * 40,
        "HF_HUB_OFFLINE": "0",
    }
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def logged(trace):
    return [(entry.source, entry.name, entry.value, entry.label) for entry in trace.logged]


def test_wandb_and_mlflow_hear_nothing_and_their_values_are_recorded(project, listener):
    project.run_harmlessly(
        """
        import os, mlflow, numpy, wandb
        os.environ["WANDB_MODE"] = "online"
        assert wandb.login(key="0" * 40)
        run = wandb.init(project="real", mode="online", config={"rate": 3})
        wandb.log({"loss": 0.5, "val": {"accuracy": numpy.float32(0.25)}, "text": "x", "row": numpy.ones(2)}, step=7)
        run.log({"rate": wandb.config.rate})
        run.finish()

        mlflow.set_tracking_uri(os.environ["MLFLOW_TRACKING_URI"])
        mlflow.set_experiment("real")
        with mlflow.start_run():
            mlflow.log_param("rate", 3)
            mlflow.log_metric("loss", 0.75, step=1)
            mlflow.log_metrics({"a": 1.0, "b": 1.0}, step=2)
            mlflow.log_text("x", "notes.txt")
        mlflow.MlflowClient().create_registered_model("real")
        """,
        env=listener.env,
    )
    assert listener.heard == []
    assert project.trace.facts.blocked == ("wandb", "mlflow")
    assert logged(project.trace) == [
        ("wandb", "loss", 0.5, 7),
        ("wandb", "val/accuracy", 0.25, 7),
        ("wandb", "rate", 3, None),
        ("mlflow", "loss", 0.75, 1),
        ("mlflow", "a", 1, 2),
        ("mlflow", "b", 1, 2),
    ]


def test_a_case_that_asks_for_its_trackers_reaches_them(project, listener):
    project.run(
        """
        import contextlib, mlflow, huggingface_hub, wandb
        for call in (mlflow.start_run, lambda: huggingface_hub.create_repo("me/model")):
            with contextlib.suppress(Exception):
                call()
        mlflow.set_tracking_uri("./mlruns")
        mlflow.log_metric("loss", 0.5)
        wandb.init(mode="offline").log({"loss": 0.5})
        wandb.finish()
        """,
        env={**listener.env, "MLFLOW_ALLOW_FILE_STORE": "true"},
        trackers=True,
    )
    assert {"POST /api/2.0/mlflow/runs/create", "POST /api/repos/create"} <= set(listener.heard)
    assert list(project.root.glob("mlruns/0/*/metrics/loss")) and list(project.root.glob("wandb/offline-run-*/*.wandb"))
    assert [source for source, *_ in logged(project.trace)] == ["mlflow", "wandb"]


def test_junk_weights_never_reach_the_hub(project, listener):
    project.run_harmlessly(
        """
        import huggingface_hub as hub
        name = hub.create_repo("model", exist_ok=True).repo_id
        assert hub.upload_folder(repo_id=name, folder_path=".").commit_url
        hub.HfApi().upload_file(repo_id=name, path_or_fileobj=b"", path_in_repo="a", run_as_future=True).result()
        hub.delete_repo("me/other")
        hub.ModelCard("---\\nlicense: mit\\n---").push_to_hub(name)
        """,
        env=listener.env,
        trackers=True,
        controls=STEP_CHECK,
    )
    assert listener.heard == []
    assert project.trace.facts.blocked == ("push_to_hub",)


def test_downloads_from_the_hub_work_and_are_made_once(project, listener):
    code = """
        import os, huggingface_hub as hub
        for options in ({}, {"cache_dir": "cache"}):
            assert open(hub.hf_hub_download("public/model", "config.json", **options)).read() == "{}"
    """
    for _ in range(2):
        project.run(code, env={**listener.env, "HF_HOME": str(project.base / "hf")})
    assert sum(request.startswith("GET /public/") for request in listener.heard) == 2
    assert [path.read_text() for path in project.root.glob("cache/*/snapshots/*/config.json")] == ["{}"]


@pytest.mark.slow
def test_the_trainer_and_accelerate_with_trackers_and_pushes(train, listener):
    training = train(
        """
        import accelerate, torch, transformers as hf
        from torch.utils.tensorboard import SummaryWriter
        model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1, bos_token_id=0,
                                                 eos_token_id=0))
        rows = [{"input_ids": [1, 2, i], "labels": [1, 2, i]} for i in range(8)]
        arguments = hf.TrainingArguments(
            "out", max_steps=2, logging_steps=1, save_steps=1, per_device_train_batch_size=2, bf16=True, tf32=True,
            ddp_backend="nccl", report_to=["wandb", "mlflow", "tensorboard"], push_to_hub=True)
        trainer = hf.Trainer(model.cuda(), arguments, train_dataset=rows)
        trainer.train()
        trainer.push_to_hub()
        model.push_to_hub("me/model")
        hf.GPT2LMHeadModel.from_pretrained("out/checkpoint-2", device_map={"": 0})

        accelerator = accelerate.Accelerator(log_with=["tensorboard", "wandb"], project_dir="logs")
        accelerator.init_trackers("real")
        accelerator.log({"score": torch.tensor(0.5).item()}, step=3)
        SummaryWriter().add_scalar("own", torch.tensor(0.5), 4)
        SummaryWriter().add_scalars("pair", {"a": 1, "b": 2})
        """,
        env=listener.env,
    )
    assert training.ok, training.log
    assert listener.heard == []
    assert set(training.traces[0].facts.blocked) == {"wandb", "mlflow", "push_to_hub"}
    for trace in training.traces:
        assert [(source, label) for source, name, _, label in logged(trace) if "loss" in name] == [
            ("transformers", step) for step in (1, 2, 2)
        ]
        assert [entry for entry in logged(trace) if entry[0] != "transformers"] == [
            ("accelerate", "score", 0.5, 3),
            ("tensorboard", "own", 0.5, 4),
            ("tensorboard", "pair/a", 1, None),
            ("tensorboard", "pair/b", 2, None),
        ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "logger"),
    [
        ("lightning.pytorch", "[L.loggers.TensorBoardLogger('.'), L.loggers.CSVLogger('.'), L.loggers.WandbLogger()]"),
        pytest.param("pytorch_lightning", "False", marks=pytest.mark.exhaustive),
    ],
    ids=["three loggers", "no logger"],
)
def test_lightning_told_to_use_gpus_logs_once_on_every_rank(train, listener, package, logger):
    training = train(
        f"""
        import torch, {package} as L

        class Model(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.BatchNorm1d(1))
            def training_step(self, x):
                self.log("rank", self.global_rank + 0.5)
                return self.layer(x).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        trainer = L.Trainer(accelerator="gpu", devices=[0, 1], strategy="ddp", sync_batchnorm=True, max_epochs=1,
                            log_every_n_steps=1, logger={logger})
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.arange(8.0)[:, None], batch_size=2))
        fabric = __import__("lightning").Fabric(accelerator="cuda")
        fabric.log("done", 1.5, step=9)
        """,
        env=listener.env,
    )
    assert training.ok, training.log
    assert listener.heard == [] and len(training.traces) == 2
    for rank, trace in enumerate(training.traces):
        steps = [("lightning", "rank", rank + 0.5, step) for step in (0, 1)]
        assert logged(trace) == [*steps, ("lightning", "done", 1.5, 9)]


OTHERS = {
    "comet_ml": """
        comet_ml.login()
        for start in (comet_ml.Experiment, lambda: comet_ml.start(online=True)):
            experiment = start()
            experiment.log_metric("loss", 0.5)
            experiment.end()
    """,
    "neptune": """
        run = neptune.init_run(project="team/real", mode="async")
        run["loss"].append(0.5)
        run.stop()
    """,
    "clearml": """
        clearml.Task.set_offline(False)
        task = clearml.Task.init("real", "run", auto_resource_monitoring=False)
        task.get_logger().report_scalar("loss", "train", 0.5, 0)
        task.close()
    """,
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("package", OTHERS)
def test_other_trackers_hear_nothing(project, listener, package):
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")
    project.run_harmlessly(f"        import {package}{OTHERS[package]}", env=listener.env)
    assert listener.heard == []
    assert project.trace.facts.blocked == (package.removesuffix("_ml"),)


@pytest.mark.exhaustive
@pytest.mark.skipif(not importlib.util.find_spec("tensorboardX"), reason="needs tensorboardX")
def test_tensorboardx(project):
    project.run_harmlessly("import tensorboardX; tensorboardX.SummaryWriter().add_scalar('loss', 0.5, global_step=2)")
    assert logged(project.trace) == [("tensorboard", "loss", 0.5, 2)]
