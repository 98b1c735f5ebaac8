"""A real `instep up`, and a browser for its pages."""

import json
import os
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from datetime import datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import takewhile
from zoneinfo import ZoneInfo

import httpx
from suite_kit import processes_with, quick, until, write_suite

ZONE = "Asia/Kolkata"
SECRET = "hunter2-hunter2"
NOTIFY = "notify: custom-webhook/team"


class Team:
    """A team's installation: `instep up`, and a listener for its notices."""

    def __init__(self, folder, stack):
        self.folder, self.notices = folder, []
        own = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
        self.env = own | {"INSTEP_HOME": str(folder / "home"), "PREFECT_HOME": str(folder / "prefect")}
        self.env |= {"DO_NOT_TRACK": "1", "PREFECT_WORKER_QUERY_SECONDS": "1", "PREFECT_WORKER_PREFETCH_SECONDS": "0"}
        # Every minute of the next hours as they are in ZONE: read as UTC, it would not fire.
        hours = ",".join(str((datetime.now(ZoneInfo(ZONE)) + timedelta(hours=more)).hour) for more in range(2))
        top = f"name: scheduled\nschedule: {{cron: '* {hours} * * *', timezone: {ZONE}}}\n{NOTIFY}"
        self.suite = write_suite(folder / "project", quick("nightly", 1), top=top)
        self.process, self.ui = stack.enter_context(self.up("--port", "0"))
        self.env["PREFECT_API_URL"] = f"{self.ui}/api"
        self.password = (folder / "home/server-password").read_text().strip()
        self.client = stack.enter_context(httpx.Client(base_url=f"{self.ui}/api", timeout=120, trust_env=False))
        self.client.auth = tuple(self.password.split(":"))
        self.save_block("secret", "token", value=SECRET)
        url = stack.enter_context(self.listener())
        self.save_block("custom-webhook", "team", name="team", url=url, json_data={"text": "{{body}}"})

    @contextmanager
    def up(self, *options):
        command = [sys.executable, "-m", "instep", "up", *options]
        with subprocess.Popen(command, cwd=self.suite.parent, env=self.env, stdout=subprocess.PIPE, text=True) as up:
            try:
                self.told = list(takewhile(lambda line: "Ctrl-C" not in line, map(str.strip, up.stdout)))
                yield up, self.told[0].removeprefix("UI: ")
            finally:
                up.terminate()

    @contextmanager
    def listener(self):
        notices = self.notices

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                notices.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"])
                self.send_response(200)
                self.end_headers()

        with HTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            try:
                yield f"http://127.0.0.1:{server.server_port}/"
            finally:
                server.shutdown()

    def ask(self, method, path, **content):
        """As Prefect's own client does, it asks again while SQLite is busy."""
        answer = until(lambda: (got := self.client.request(method, path, **content)).status_code != 503 and got)
        return answer.raise_for_status()

    def get(self, path):
        return self.ask("GET", path).json()

    def post(self, path, /, **body):
        return self.ask("POST", path, json=body).json()

    def save_block(self, kind, name, /, **data):
        kind_id = self.get(f"/block_types/slug/{kind}")["id"]
        [schema] = self.post("/block_schemas/filter", block_schemas={"block_type_id": {"any_": [kind_id]}})
        self.post("/block_documents/", name=name, data=data, block_type_id=kind_id, block_schema_id=schema["id"])

    def deployment(self, name):
        return self.get(f"/deployments/name/validate/{name}")

    def start(self, suite=None, deployment="on-demand", **parameters):
        path = f"/deployments/{self.deployment(deployment)['id']}/create_flow_run"
        parameters |= {"suite": str(suite)} if suite else {}
        return self.post(path, parameters=parameters, state={"type": "SCHEDULED"})["id"]

    def log(self, run):
        """Once the flow's own last line is there."""

        def lines():
            return self.post("/logs/filter", logs={"flow_run_id": {"any_": [run]}})

        until(lambda: any(line["message"].startswith("Finished") and not line["task_run_id"] for line in lines()))
        return "\n".join(line["message"] for line in lines())

    def log_in(self, page, path):
        page.goto(f"{self.ui}/v2/{path}")
        page.locator("input[type=password]").fill(self.password)
        page.get_by_role("button", name="Login").click()

    def ending(self, run, attempt=1):
        def ended():
            stored = self.get(f"/flow_runs/{run}")
            final = stored["state_type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")
            return final and stored["run_count"] >= attempt and stored["state_name"]

        return until(ended)

    def result(self, run):
        [path] = (self.folder / "home/runs").glob(f"*/*-{run[-8:]}/result.json")
        return json.loads(path.read_text())

    def prefect(self, *arguments, cwd=None):
        command = [sys.executable, "-P", "-m", "prefect", "--no-prompt", *arguments]
        env = self.env | {"PREFECT_API_AUTH_STRING": self.password}
        return subprocess.run(command, env=env, cwd=cwd, timeout=600).returncode

    def stuck_run(self, folder):
        """A run that has finished one case and hangs in the next: its id, its process and its trainings."""
        timed = quick("stuck", "hang", folder).replace("checks: {", "checks: {speed: {min_throughput: 1}, ")
        run = self.start(write_suite(folder, quick("done", 1), timed))
        until(lambda: len(processes_with(folder)) == 2)
        trainings = processes_with(folder)
        return run, next(each for each in trainings[0].parents() if "prefect.engine" in each.cmdline()), trainings

    def nightly_runs(self):
        nightly = {"id": {"any_": [self.deployment("nightly")["id"]]}}
        return self.post(
            "/flow_runs/filter", deployments=nightly, flow_runs={"state": {"type": {"any_": ["COMPLETED"]}}}
        )

    def stop_schedule(self):
        nightly = self.deployment("nightly")
        self.ask(
            "PATCH", f"/deployments/{nightly['id']}/schedules/{nightly['schedules'][0]['id']}", json={"active": False}
        )


@contextmanager
def browser_page(only_under, **options):
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=180_000)
    # Without WebGL, as a run's graph would be redrawn in software all the time.
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-3d-apis"]) as browser,
    ):
        context = browser.new_context(**options)
        context.route(lambda url: not url.startswith(only_under), lambda route: route.abort())
        context.set_default_timeout(180_000)
        yield context.new_page()
