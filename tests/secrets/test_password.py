"""The password of instep's servers. tests/flows/test_operations.py tries it on `instep up`."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from instep.errors import MachineError

pytestmark = pytest.mark.slow


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path))
    from instep.server import services

    def settings(**more):
        database = {"server.database.connection_url": f"sqlite+aiosqlite:///{tmp_path}/prefect.db"}
        return services.temporary_settings({"home": tmp_path, "api.url": None} | database | more)

    return settings


def test_the_temporary_server_takes_the_users_own_password_and_closes_an_old_database(settings, tmp_path, instep_home):
    from instep.server import services

    (tmp_path / "prefect.db").touch(mode=0o644)
    with settings(**{"server.api.auth_string": "me:my own"}), services.connected():
        url = f"{services.get_current_settings().api.url}/flows/filter"
        answers = [httpx.post(url, auth=auth, trust_env=False, timeout=60) for auth in (None, ("me", "my own"))]
        assert [answer.status_code for answer in answers] == [401, 200]
        assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("prefect.db*")} == {0o600}
    assert not (instep_home / "server-password").exists()


def test_a_second_machine_is_kept_from_a_database_that_is_in_use(settings, monkeypatch):
    from instep.server import database

    with settings():
        monkeypatch.setattr("socket.gethostname", lambda: "login1")
        with database.claimed(), database.claimed():
            monkeypatch.setattr("socket.gethostname", lambda: "login2")
            with pytest.raises(MachineError, match="in use on login1"), database.claimed():
                pass
        with database.claimed():
            pass


def test_another_server_on_loopback_is_not_sent_the_password(settings):
    from instep.server import password, services

    heard = []

    class Stranger(BaseHTTPRequestHandler):
        def do_POST(self):
            heard.append(self.headers["Authorization"])
            self.send_error(401)

        do_GET = do_POST

    assert password.stored_password() == password.stored_password()
    with ThreadingHTTPServer(("127.0.0.1", 0), Stranger) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/api"
        with settings(**{"api.url": url}), pytest.raises(MachineError, match="wants a password"), services.connected():
            pass
        server.shutdown()
    assert set(heard) == {None}
