"""The Compose file and the systemd unit, as their own tools read them. Nothing is started."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from doc_pages import parsed
from scenario import ROOT

UNIT = ROOT / "deploy/systemd/meterbook.service"


@pytest.fixture(scope="module")
def compose_command():
    """Debian 12 has only version 1, which cannot read the file, so CI too may skip."""
    for command in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(command[0]):
            done = subprocess.run([*command, "version", "--short"], capture_output=True, text=True)
            if done.returncode == 0 and not done.stdout.startswith("1."):
                return command
    pytest.skip("Docker Compose 2 or later is not installed")


@pytest.fixture
def compose(compose_command, tmp_path, monkeypatch):
    monkeypatch.delenv("POSTGRES_PASSWORD", raising=False)

    def config(settings):
        (file := tmp_path / ".env").write_text(settings)
        files = ["--file", ROOT / "compose.yaml", "--env-file", file]
        command = [*compose_command, *files, "config", "--format", "json"]
        return subprocess.run(command, capture_output=True, text=True)

    return config


@pytest.mark.parametrize("settings", ["", "POSTGRES_PASSWORD="])
def test_compose_has_no_default_password(compose, settings):
    done = compose(settings)
    assert done.returncode != 0
    assert "set it in the file .env" in done.stderr


def test_compose_publishes_only_the_server_and_only_on_loopback(compose):
    services = json.loads(compose("POSTGRES_PASSWORD=a@b/c").stdout)["services"]
    assert [
        (name, port["host_ip"], port["target"])
        for name, service in services.items()
        for port in service.get("ports", ())
    ] == [("server", "127.0.0.1", 8080)]
    assert services["server"]["environment"]["PGPASSWORD"] == "a@b/c"
    assert services["database"]["environment"]["POSTGRES_PASSWORD"] == "a@b/c"


def test_systemd_has_no_complaint_about_the_unit(program, tmp_path):
    # It checks that the program exists, and only warns of a setting that it does not know.
    unit = UNIT.read_text().replace("/opt/meterbook/bin/meterbook", sys.executable)
    (file := tmp_path / UNIT.name).write_text(unit)
    command = [program("systemd-analyze"), "verify", file]
    done = subprocess.run(command, capture_output=True, text=True)
    complaints = [line for line in done.stderr.splitlines() if UNIT.name in line]
    assert (done.returncode, complaints) == (0, [])


def test_the_unit_listens_on_loopback():
    (line,) = re.findall(r"(?m)^ExecStart=\S+/meterbook (.*)", UNIT.read_text())
    assert parsed(line).params["host"] == "127.0.0.1"


def test_the_images_commands_parse():
    (command,) = re.findall(r"(?m)^CMD (.*)", (ROOT / "Dockerfile").read_text())
    lines = re.findall(r"meterbook ([^&]+)", json.loads(command)[-1])
    assert [parsed(line).command.name for line in lines] == ["init", "serve"]
