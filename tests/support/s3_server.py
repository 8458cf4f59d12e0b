"""SeaweedFS, as an S3 server on loopback."""

import json
import subprocess
from contextlib import contextmanager, suppress

from pyarrow import fs

from java_servers import free_ports
from served import eventually

_KEYS = {"accessKey": "meterbook", "secretKey": "hunter2"}


@contextmanager
def running(program, folder, bucket):
    """Gives the environment in which a client finds it."""
    folder.mkdir()
    user = {"name": "meterbook", "credentials": [_KEYS], "actions": ["Admin", "Read", "Write"]}
    (users := folder / "users.json").write_text(json.dumps({"identities": [user]}))
    names = [
        f"{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    options = {"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3.config": users}
    options |= ports | {"s3.port.iceberg": 0, "master.volumeSizeLimitMB": 64, "volume.max": 100}
    command = [program, "server", "-s3", *(f"-{key}={value}" for key, value in options.items())]
    address = f"http://127.0.0.1:{ports['s3.port']}"
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as server,
    ):
        try:
            files = fs.S3FileSystem(
                access_key=_KEYS["accessKey"],
                secret_key=_KEYS["secretKey"],
                region="us-east-1",
                endpoint_override=address,
                allow_bucket_creation=True,
            )

            def has_bucket():
                with suppress(OSError):
                    return files.create_dir(bucket) or True

            eventually(has_bucket, 300)
            yield {
                "AWS_ENDPOINT_URL": address,
                "AWS_ACCESS_KEY_ID": _KEYS["accessKey"],
                "AWS_SECRET_ACCESS_KEY": _KEYS["secretKey"],
                "AWS_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
            }
        finally:
            server.kill()
