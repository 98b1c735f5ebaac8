"""Nightly operation, against the real server and worker of `instep up`."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from uuid import uuid4

import httpx
import psutil
import pytest
from suite_kit import gone, quick, until, write_suite
from team_kit import NOTIFY, SECRET, Team, browser_page
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

LIKE_A_CRASH = "Traceback|NoneType|unexpected exception"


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
    from playwright.sync_api import expect

    (tmp_path / "score.txt").write_text("0.5")
    cases = quick("steady", 1, more="secrets: {TOKEN: token}"), quick("flaky", "score.txt")
    run = team.start(write_suite(tmp_path, *cases, top=f"name: retried\n{NOTIFY}"))
    assert team.ending(run) == "Fail"
    [notice] = [notice for notice in team.notices if "retried: FAIL" in notice]
    cause = "flaky, accuracy: Epoch 1, metric: val_accuracy is 0.5"
    assert cause in team.get(f"/flow_runs/{run}")["state"]["message"]
    assert re.findall(f"{LIKE_A_CRASH}|{cause}", team.log(run)) == [cause] * 3  # the check, the case and the run

    (tmp_path / "score.txt").write_text("0.95")
    with browser_page(team.ui) as page:
        team.log_in(page, f"runs/flow-run/{run}")
        page.get_by_role("tablist").get_by_text("Artifacts").click()
        page.get_by_text("FAIL: flaky (attempt 1)").first.click()
        expect(page.get_by_role("cell", name="val_accuracy", exact=True)).to_be_visible()
        page.wait_for_function("document.querySelector('img[alt*=val_accuracy]')?.naturalWidth > 0")
        page.go_back()
        page.get_by_text("FAIL (attempt 1): 2 checks").first.wait_for()
        page.get_by_text("FAIL (attempt 1): 2 checks").first.click()
        expect(page.get_by_role("row").nth(1)).to_contain_text("flaky")
        expect(page.get_by_role("paragraph").filter(has_text=cause)).to_be_in_viewport(ratio=1)
        page.go_back()
        page.get_by_text("The whole report (attempt 1)").first.click()
        page.get_by_role("link", name="Open the report").click()
        expect(page.get_by_role("heading", name="FAIL retried")).to_be_visible()
        page.goto(f"{team.ui}/v2/runs/flow-run/{run}")
        page.locator("button[aria-haspopup=menu]").first.click()
        page.get_by_role("menuitem", name="Retry").click()
        page.get_by_role("button", name="Retry").click()
        until(lambda: team.get(f"/flow_runs/{run}")["state_name"] != "Fail")

        stranger = page.context.browser.new_page()
        stranger.goto(re.search(r"Report: (\S+)", notice)[1])
        for password, answer in (("instep:wrong", "not this server's password"), (team.password, "To run it again")):
            stranger.get_by_label("Password").fill(password)
            stranger.get_by_role("button").click()
            expect(stranger.locator("body")).to_contain_text(answer)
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
    assert "PASS: flaky (attempt 2)" in [artifact["description"] for artifact in told[1]]
    report = f"/reports/retried/{folder.name}/report.html"
    assert team.client.get(report).text == (folder / "report.html").read_text()
    assert httpx.get(f"{team.ui}/api{report}", trust_env=False).status_code == 401
    assert "steady" not in httpx.get(f"{team.ui}{report}", trust_env=False).text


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
    if blow == "cancel":
        assert not re.findall(LIKE_A_CRASH, team.log(run))
        assert "had not finished this case" in Path(team.result(run)["folder"], "report.html").read_text()


@pytest.mark.slow
def test_a_second_suite_has_its_own_deployments_and_alerts_and_tells_of_a_recovery(team, tmp_path):
    from playwright.sync_api import expect

    team.stop_schedule()
    with team.up(team.suite):  # its block was made after its first start
        assert "validate/nightly is switched off" in "".join(team.told)
    first, alerts = team.deployment("nightly"), {each["id"] for each in team.post("/automations/filter")}
    top = "schedule: '0 3 29 2 *'\nname: "
    quiet = write_suite(tmp_path / "a", quick("one", 1), top=f"{top}quiet")
    loud = write_suite(tmp_path / "b", quick("one", 1), top=f"{top}loud\n{NOTIFY}\nreport_url: https://example.com/r/")
    with team.up(quiet, loud):
        assert f'validate/nightly-loud runs {loud} at "0 3 29 2 *"' in "".join(team.told)
        mistyped = team.start(deployment="on-demand-loud", cases=["eno"])
        assert team.ending(mistyped) == "Failed"
        assert re.findall(f"{LIKE_A_CRASH}|has no case `eno`", team.log(mistyped)) == ["has no case `eno`"]
        until(lambda: any("of on-demand-loud ended without a verdict" in notice for notice in team.notices))
        runs = [team.start(deployment=f"on-demand-{name}") for name in ("quiet", "loud")]
        with browser_page(team.ui) as page:
            team.log_in(page, "deployments")
            for name in ("nightly", "nightly-quiet", "nightly-loud"):
                expect(page.get_by_text(name, exact=True).first).to_be_visible()
        assert [(team.ending(run), team.result(run)["suite"]) for run in runs] == [
            ("Completed", "quiet"),
            ("Completed", "loud"),
        ]
    [notice] = [notice for notice in team.notices if "loud: RECOVERED" in notice]
    assert f"Report: https://example.com/r/loud/{team.result(runs[1])['run']}/report.html" in notice
    assert team.deployment("nightly")["parameters"] == first["parameters"] == {"suite": str(team.suite)}
    now = {each["id"] for each in team.post("/automations/filter")}
    assert len(alerts) == 3 and alerts < now and len(now) == 3 + 1 + 3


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
    [automation] = [each for each in team.post("/automations/filter") if each["name"].endswith("no run")]
    assert automation["trigger"]["within"] > 22 * 3600
    kept = {name: automation[name] for name in ("name", "actions")}
    team.post("/automations/", **kept, trigger=automation["trigger"] | {"within": 10, "id": str(uuid4())})
    until(lambda: any("has not started on schedule" in notice for notice in team.notices))


@pytest.mark.exhaustive
def test_plain_prefect_deploy_works_from_the_checkout(team):
    checkout = Path(__file__).parents[2]
    before = (checkout / "deployments/prefect.yaml").read_bytes()
    assert team.prefect("deploy", "--all", "--prefect-file", "deployments/prefect.yaml", cwd=checkout) == 0
    assert team.deployment("nightly")["schedules"][0]["schedule"]["cron"] == "0 2 * * *"
    assert team.ending(team.start(team.suite)) == "Completed"
    assert (checkout / "deployments/prefect.yaml").read_bytes() == before
