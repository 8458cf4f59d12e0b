# Meterbook with PostgreSQL, for one machine. docs/deployment.md says how to use it.
name: meterbook

x-service: &service
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: { max-size: 20m, max-file: "5" }

services:
  server:
    <<: *service
    build: .
    depends_on:
      database: { condition: service_healthy }
    environment:
      METERBOOK_BOOKS: postgresql://meterbook@database/meterbook
      # Apart from the URL, in which some characters would need escaping.
      PGPASSWORD: &password ${POSTGRES_PASSWORD:?set it in the file .env}
      # These are passed on only if they are set.
      METERBOOK_URL:
      METERBOOK_STRIPE_KEY:
      METERBOOK_STRIPE_WEBHOOK_SECRET:
      AWS_ACCESS_KEY_ID:
      AWS_SECRET_ACCESS_KEY:
      AWS_REGION:
      AWS_ENDPOINT_URL:
    # It speaks plain HTTP, so only this machine's TLS proxy may reach it.
    ports: ["127.0.0.1:${METERBOOK_PORT:-8080}:8080"]
    networks: [default, books]
    volumes: ["work:/var/lib/meterbook"]
    # It takes up to 25 s to answer the requests that have come, and then stops its tasks.
    stop_grace_period: 60s

  database:
    <<: *service
    image: postgres:18-trixie
    user: postgres
    environment:
      POSTGRES_USER: meterbook
      POSTGRES_PASSWORD: *password
    healthcheck:
      # Over TCP, since the temporary server of a first start answers on the socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=meterbook]
      interval: 5s
      start_period: 5m
    networks: [books]
    volumes: ["books:/var/lib/postgresql"]
    tmpfs: [/tmp, "/var/run/postgresql:mode=1777"]
    shm_size: 256m
    stop_grace_period: 60s

networks:
  books: { internal: true }

volumes:
  books:
  work:
