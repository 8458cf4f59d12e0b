# docs/deployment.md says how to use this image.
FROM python:3.14-slim-trixie AS build
WORKDIR /source
COPY constraints.txt pyproject.toml README.md ./
COPY src src
ARG EXTRAS=all
# The wheel is built without isolation, so that the constraints pin its builder too.
RUN pip install --no-cache-dir --constraint constraints.txt hatchling \
 && pip wheel --no-cache-dir --no-deps --no-build-isolation --wheel-dir dist . \
 && python -m venv /opt/meterbook \
 && /opt/meterbook/bin/pip install --no-cache-dir --constraint constraints.txt \
      "$(echo dist/*.whl)[${EXTRAS}]"

FROM python:3.14-slim-trixie
# A PDF is refused if no font has one of its characters. Debian drops old versions, so none is pinned.
# hadolint ignore=DL3008
RUN apt-get update \
 && apt-get install --yes --no-install-recommends \
      fonts-noto-cjk fonts-noto-color-emoji fonts-noto-core tini \
 && rm -rf /var/lib/apt/lists/* \
 && groupadd --gid 10001 meterbook \
 && useradd --uid 10001 --gid 10001 --home-dir /var/lib/meterbook --shell /usr/sbin/nologin meterbook \
 && install -d --owner 10001 --group 10001 --mode 700 /var/lib/meterbook
COPY --from=build /opt/meterbook /opt/meterbook

# Work that does not fit in memory goes to the volume, so the rest may be read-only.
ENV PATH=/opt/meterbook/bin:$PATH \
    METERBOOK_BOOKS=/var/lib/meterbook/meterbook.db \
    TMPDIR=/var/lib/meterbook
USER 10001:10001
WORKDIR /var/lib/meterbook
VOLUME /var/lib/meterbook
EXPOSE 8080

# Not /readyz: a restart does not mend a database that is down.
HEALTHCHECK --interval=15s --timeout=10s --start-period=60s \
  CMD ["python", "-I", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8080); c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)"]

# As process 1, a command with no handler for SIGTERM would ignore it.
ENTRYPOINT ["tini", "--"]
# `init` leaves live books as they are, and refuses a sandbox.
CMD ["sh", "-c", "meterbook init && exec meterbook serve --host 0.0.0.0"]
