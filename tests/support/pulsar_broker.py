"""Apache Pulsar itself: a standalone broker with its bookie, on loopback."""

import ssl
from pathlib import Path

import httpx

from java_servers import JavaServer, free_ports

_SETTINGS = {
    "clusterName": "standalone",
    "bindAddress": "127.0.0.1",
    "advertisedAddress": "127.0.0.1",
    "brokerClient_dnsLookupBindAddress": "127.0.0.1",  # or its resolver would bind every interface
    "allowAutoTopicCreation": "true",  # as it is by default
    "brokerDeleteInactiveTopicsEnabled": "false",
    "managedLedgerDefaultEnsembleSize": 1,
    "managedLedgerDefaultWriteQuorum": 1,
    "managedLedgerDefaultAckQuorum": 1,
    "managedLedgerMinLedgerRolloverTimeMinutes": 0,
    "managedLedgerCacheSizeMB": 16,
    "defaultNumberOfNamespaceBundles": 1,
    "loadBalancerEnabled": "false",
    # The bookie's. Without an interface, it would listen on all of them.
    "listeningInterface": "lo",
    "nettyMaxFrameSizeBytes": 5_253_120,
    "allowLoopback": "true",
    "journalSyncData": "false",
    "diskUsageThreshold": 0.999,
    "diskUsageWarnThreshold": 0.999,
    "dbStorage_writeCacheMaxSizeMb": 16,
    "dbStorage_readAheadCacheMaxSizeMb": 16,
}
_TLS = ssl.create_default_context()  # unused, but slow to make for each request
_OPENED = "java.io", "java.lang", "java.nio", "java.util.zip", "sun.net", "jdk.internal.misc"
_OPENING = [f"--add-opens=java.base/{package}=ALL-UNNAMED" for package in _OPENED]


class PulsarBroker(JavaServer):
    def __init__(self, folder, settings=(), certificate=None):
        super().__init__(folder, "pulsar_broker")
        port, secure_port, web_port, self._bookie_port = free_ports(4)
        self.address, self.web = f"pulsar://127.0.0.1:{port}", f"http://127.0.0.1:{web_port}"
        own = {"brokerServicePort": port, "webServicePort": web_port}
        if certificate:
            self.secure_address = f"pulsar+ssl://127.0.0.1:{secure_port}"
            own |= {
                "brokerServicePortTls": secure_port,
                "tlsCertificateFilePath": certificate.public,
                "tlsKeyFilePath": certificate.key,
            }
        (self.folder / "standalone.conf").write_text(
            "".join(f"{key}={value}\n" for key, value in (_SETTINGS | own | dict(settings)).items())
        )

    def start(self):
        self._launch(
            *_OPENING,
            "org.apache.pulsar.PulsarStandaloneStarter",
            *("--config", "standalone.conf", "--bookkeeper-port", str(self._bookie_port)),
            *("--no-functions-worker", "--no-stream-storage"),
            is_ready=self._has_its_namespace,
        )

    def _has_its_namespace(self):
        try:
            return "public/default" in self.admin("GET", "namespaces/public")
        except httpx.HTTPError:
            return False

    def transact(self, topic, transactions):
        """Each is "commit" or "abort", and then its messages. Only Java's client can do this."""
        program = Path(__file__).parents[1] / "integrations/pulsar_broker/Transact.java"
        self._run(*_OPENING, program, self.address, topic, *map("\n".join, transactions))

    def admin(self, method, path, body=None):
        url = f"{self.web}/admin/v2/{path}"
        answer = httpx.request(method, url, json=body, timeout=60, trust_env=False, verify=_TLS)
        return answer.raise_for_status().json() if answer.content or answer.is_error else None
