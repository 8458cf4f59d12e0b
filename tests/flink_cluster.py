"""A standalone Flink cluster on loopback, from the scripts in Apache's own package."""

import os
import re
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import httpx

from meterbook.flink import home
from served import eventually, free_port


@contextmanager
def running(folder, taskmanagers=2):
    """Gives the jobmanager's address, and the taskmanagers' processes."""
    (flink,) = home.folder().glob("lib/*/site-packages/pyflink")
    opens = re.search(r"all: (.*)", (flink / "conf/config.yaml").read_text())[1].split()
    rest, rpc = free_port(), free_port()
    config = {
        **dict.fromkeys(["jobmanager.bind-host", "jobmanager.rpc.address"], "127.0.0.1"),
        **dict.fromkeys(["taskmanager.bind-host", "taskmanager.host"], "127.0.0.1"),
        **dict.fromkeys(["rest.bind-address", "rest.address"], "127.0.0.1"),
        "rest.port": rest,
        "jobmanager.rpc.port": rpc,
        "jobmanager.memory.process.size": "1200m",
        "taskmanager.memory.process.size": "2400m",
        "heartbeat.interval": "1 s",
        "heartbeat.timeout": "20 s",
        "io.tmp.dirs": folder,
        "env.java.opts.all": " ".join(opens),
    }
    (folder / "config.yaml").write_text("".join(f"{k}: {v}\n" for k, v in config.items()))
    env = os.environ | {"FLINK_CONF_DIR": str(folder), "FLINK_LOG_DIR": str(folder)}
    with ExitStack() as stack:

        def start(script):
            command = ["bash", flink / f"bin/{script}.sh", "start-foreground"]
            process = subprocess.Popen(
                command,
                env=env | {"FLINK_PID_DIR": str(folder)},
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        start("jobmanager")
        workers = [start("taskmanager") for _ in range(taskmanagers)]
        address = f"127.0.0.1:{rest}"
        eventually(lambda: ask(address, "overview").get("taskmanagers") == taskmanagers, 180)
        yield address, workers


def ask(address, path):
    with suppress(httpx.TransportError):
        return httpx.get(f"http://{address}/{path}", trust_env=False).json()
    return {}
