"""Nightly operation, against the real server and worker of `instep up`."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from datetime import datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from uuid import uuid4
from zoneinfo import ZoneInfo

import httpx
import psutil
import pytest
from suite_kit import gone, processes_with, quick, until, write_suite
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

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
                self.told = [up.stdout.readline().strip() for _ in range(5)]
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

    def start(self, suite):
        path = f"/deployments/{self.deployment('on-demand')['id']}/create_flow_run"
        return self.post(path, parameters={"suite": str(suite)}, state={"type": "SCHEDULED"})["id"]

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


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    with ExitStack() as stack:
        yield Team(tmp_path_factory.mktemp("team"), stack)


@pytest.mark.slow
def test_the_server_listens_on_loopback_alone_and_the_deployments_have_a_form(team):
    sockets = [each for child in psutil.Process(team.process.pid).children(True) for each in child.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
    form = team.deployment("on-demand")["parameter_openapi_schema"]["properties"]
    assert form["suite"]["type"] == "string" and all(field["description"] for field in form.values())


@pytest.mark.slow
def test_without_the_password_only_the_health_checks_answer(team):
    paths = team.get("/openapi.json")["paths"]
    routes = [(method, re.sub("{.*?}", "x", path)) for path in paths for method in paths[path]]
    with httpx.Client(base_url=f"{team.ui}/api", trust_env=False) as guest:
        assert {path for method, path in routes if guest.request(method, path).status_code != 401} == {
            "/health",
            "/ready",
        }
        assert guest.post("/flows/filter", auth=("instep", "wrong")).status_code == 401
    assert len(routes) > 100


@pytest.mark.slow
@pytest.mark.parametrize(
    "path",
    ["events/in", "events/out", "logs/out", "task_runs/subscriptions/scheduled", "work_pools/instep/workers/connect"],
)
def test_a_websocket_takes_the_password_alone(team, path):
    def greeting(token):
        with connect(f"ws{team.ui[4:]}/api/{path}", subprotocols=["prefect"], proxy=None, open_timeout=120) as socket:
            socket.send(json.dumps({"type": "auth", "token": token}))
            return json.loads(socket.recv())["type"]

    assert greeting(team.password) == "auth_success"
    with pytest.raises(ConnectionClosed):
        greeting(None)


@pytest.mark.slow
def test_the_owner_joins_with_no_password_and_it_reaches_no_training_command_line_or_file(team, tmp_path):
    suite = write_suite(tmp_path, quick("curious", 1))
    script = tmp_path / "quick.py"
    script.write_text(f"import os; open('environment', 'w').write(str(os.environ))\n{script.read_text()}")
    env = team.env | {"PREFECT_API_URL": team.env["PREFECT_API_URL"].replace("127.0.0.1", "localhost")}
    subprocess.run([sys.executable, "-m", "instep", "run", suite], env=env, check=True)
    assert team.ending(team.start(suite)) == "Completed"

    assert len(list(team.folder.glob("home/**/environment"))) == 2
    files = [path for name in ("home", "prefect") for path in (team.folder / name).rglob("*") if path.is_file()]
    holding = [path for path in files if team.password.encode() in path.read_bytes()]
    assert holding == [team.folder / "home/server-password"]
    assert {path.stat().st_mode & 0o777 for path in (*holding, *team.folder.glob("prefect/prefect.db*"))} == {0o600}
    services = psutil.Process(team.process.pid).children()
    lines = [each.cmdline() for service in services for each in (service, *service.children())]
    assert team.password not in str([lines, team.told])


@pytest.mark.slow
def test_a_deployment_run_exits_0_only_on_a_pass(team, tmp_path):
    def watch(score):
        suite = write_suite(tmp_path, quick("watched", score))
        as_told = next(line for line in team.told if "deployment run" in line)
        env = team.env | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        return subprocess.run(["sh", "-c", f'{as_told} -p suite="$0"', suite], env=env, timeout=600).returncode

    assert (watch(0.95), watch(0.5)) == (0, 1)


@pytest.mark.slow
def test_the_schedule_fires(team):
    run = until(team.nightly_runs)[0]
    team.stop_schedule()
    assert run["auto_scheduled"] and team.result(run["id"])["suite"] == "scheduled"


@pytest.mark.slow
def test_retry_in_the_browser_trains_only_the_failed_case_and_notices_arrive(team, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    (tmp_path / "score.txt").write_text("0.5")
    cases = quick("steady", 1, more="secrets: {TOKEN: token}"), quick("flaky", "score.txt")
    run = team.start(write_suite(tmp_path, *cases, top=f"name: retried\n{NOTIFY}"))
    assert team.ending(run) == "Fail"
    assert any("retried: FAIL" in notice and "flaky" in notice for notice in team.notices)

    (tmp_path / "score.txt").write_text("0.95")
    # Without WebGL, as the run's graph would be redrawn in software all the time.
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-3d-apis"]) as browser,
    ):
        page = browser.new_page()
        page.route(lambda url: not url.startswith(team.ui), lambda route: route.abort())
        page.set_default_timeout(180_000)
        page.goto(f"{team.ui}/v2/runs/flow-run/{run}")
        page.locator("input[type=password]").fill(team.password)
        page.get_by_role("button", name="Login").click()
        page.get_by_role("tablist").get_by_text("Artifacts").click()
        expect(page.get_by_text("FAIL: flaky").first).to_be_visible(timeout=180_000)
        page.get_by_text("FAIL: flaky").first.click()
        expect(page.get_by_role("cell", name="val_accuracy", exact=True)).to_be_visible(timeout=180_000)
        page.wait_for_function("document.querySelector('img[alt*=val_accuracy]')?.naturalWidth > 0")
        page.go_back()
        page.locator("button[aria-haspopup=menu]").first.click()
        page.get_by_role("menuitem", name="Retry").click()
        page.get_by_role("button", name="Retry").click()
        until(lambda: team.get(f"/flow_runs/{run}")["state_name"] != "Fail")
    assert team.ending(run, attempt=2) == "Completed"

    result = team.result(run)
    folder = Path(result["folder"])
    assert [len(list(folder.glob(f"cases/{name}/candidate*"))) for name in ("steady", "flaky")] == [1, 2]
    assert [case["attempt"] for case in result["cases"]] == [1, 2]
    assert "Attempt 1 ended as fail" in (folder / "report.html").read_text()
    assert any("retried: RECOVERED" in notice for notice in team.notices)
    assert (folder / "cases/steady/candidate/rank-0.log").read_text() == "token: ***\n"
    told = [team.post(f"/{kind}/filter") for kind in ("logs", "artifacts", "task_runs", "flow_runs")]
    assert SECRET not in json.dumps([told, team.notices, result])


@pytest.mark.slow
@pytest.mark.parametrize(("blow", "state"), [("cancel", "Cancelled"), ("kill the flow", "Crashed")])
def test_a_run_that_is_cut_short_leaves_no_process_and_keeps_its_finished_case(team, tmp_path, blow, state):
    run, flow, trainings = team.stuck_run(tmp_path)
    if blow == "cancel":
        team.post(f"/flow_runs/{run}/set_state", state={"type": "CANCELLING"})
    else:
        flow.kill()
    until(lambda: gone([flow, *trainings]), 120)
    assert team.ending(run) == state
    assert [case["verdict"] for case in team.result(run)["cases"]] == ["pass", "error"]


@pytest.mark.exhaustive
def test_plain_prefect_deploy_works_from_the_checkout(team):
    checkout = Path(__file__).parents[2]
    before = (checkout / "deployments/prefect.yaml").read_bytes()
    assert team.prefect("deploy", "--all", "--prefect-file", "deployments/prefect.yaml", cwd=checkout) == 0
    assert team.deployment("nightly")["schedules"][0]["schedule"]["cron"] == "0 2 * * *"
    assert team.ending(team.start(team.suite)) == "Completed"
    assert (checkout / "deployments/prefect.yaml").read_bytes() == before


@pytest.fixture
def second_worker(team):
    """Another `instep up` joins the server, with a pool of its own that the deployments move to."""
    with team.up("--pool", f"pool-{os.urandom(3).hex()}") as (up, ui):
        assert ui == team.ui
        team.stop_schedule()
        yield lambda: psutil.Process(up.pid).children()[0].children()[0]


@pytest.mark.slow
def test_a_killed_worker_leaves_no_training_and_its_run_crashes_with_a_notice(team, second_worker, tmp_path):
    run, flow, trainings = team.stuck_run(tmp_path)
    second_worker().kill()
    until(lambda: gone([flow, *trainings]), 120)
    assert team.ending(run) == "Crashed"
    until(lambda: any(run in notice and "without a verdict" in notice for notice in team.notices))


@pytest.mark.exhaustive
def test_stopping_instep_up_ends_its_run_as_crashed(team, second_worker, tmp_path):
    run, flow, trainings = team.stuck_run(tmp_path)
    worker = second_worker()
    worker.parent().parent().terminate()
    until(lambda: gone([worker, flow, *trainings]), 120)
    assert team.get(f"/flow_runs/{run}")["state_name"] == "Crashed"


@pytest.mark.exhaustive
def test_a_run_whose_flow_and_worker_both_died_does_not_stay_running(team, second_worker, tmp_path):
    run, flow, trainings = team.stuck_run(tmp_path)
    for process in (second_worker(), flow):
        process.kill()
    until(lambda: gone(trainings), 120)
    assert team.ending(run) == "Crashed"


@pytest.mark.usefixtures("second_worker")
@pytest.mark.exhaustive
def test_a_night_with_no_run_sends_a_notice(team):
    [automation] = [each for each in team.post("/automations/filter") if "no run" in each["name"]]
    assert automation["trigger"]["within"] > 22 * 3600
    kept = {name: automation[name] for name in ("name", "actions")}
    team.post("/automations/", **kept, trigger=automation["trigger"] | {"within": 10, "id": str(uuid4())})
    until(lambda: any("has not started on schedule" in notice for notice in team.notices))
