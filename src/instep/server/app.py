"""Prefect's server, which also shows the runs' reports behind its password."""

import base64
import hashlib
import re
from pathlib import Path

from fastapi import FastAPI, HTTPException
from fastapi.responses import FileResponse, HTMLResponse
from prefect.server.api.server import create_app as prefects_app

from instep.records import store

ROUTE = "/reports/{suite}/{run}/report.html"
_OPENER = Path(__file__).with_name("opener.html")
_NO_SCRIPTS = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; frame-ancestors 'none'"


def create_app() -> FastAPI:
    app = prefects_app()
    app.api_app.add_api_route(ROUTE, _report, methods=["GET", "HEAD"], include_in_schema=False)  # type: ignore[attr-defined]
    app.add_api_route(ROUTE, _opener, include_in_schema=False)
    app.router.routes.insert(0, app.router.routes.pop())  # the UI answers every other path
    return app


def _report(suite: str, run: str) -> FileResponse:
    report = store.RunFolder(store.runs_folder() / suite / run).report
    if not (re.fullmatch(r"[\w-]+", suite + run) and report.is_file()):
        raise HTTPException(404)
    return FileResponse(report, headers={"Content-Security-Policy": _NO_SCRIPTS, "Cache-Control": "no-store"})


def _opener() -> HTMLResponse:
    """A browser that follows a link sends no password, so this page fetches the report with the UI's."""
    page = _OPENER.read_text(encoding="utf-8")
    script = page.partition("<script>")[2].partition("</script>")[0]
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"{_NO_SCRIPTS}; script-src 'sha256-{digest}'; connect-src 'self'; form-action 'none'"
    return HTMLResponse(page, headers={"Content-Security-Policy": policy})
