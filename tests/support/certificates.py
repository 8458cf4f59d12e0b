"""Self-signed certificates for servers on loopback, and for their clients."""

import subprocess


class Certificate:
    def __init__(self, folder, name, address="127.0.0.1"):
        self.key, self.public, self.both = (
            folder / f"{name}.{ending}" for ending in ("key", "crt", "pem")
        )
        command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2"]
        command += ["-subj", f"/CN={name}", "-addext", f"subjectAltName=IP:{address}"]
        command += ["-keyout", self.key, "-out", self.public]
        subprocess.run(command, check=True, capture_output=True)
        self.both.write_text(self.key.read_text() + self.public.read_text())
