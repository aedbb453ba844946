# Put paperdesk.toml, and any price and strategy files, in ./desk. Put the secrets in ./.env.
name: paperdesk

services:
  desk:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    init: true
    restart: unless-stopped
    # On shutdown the daemon waits up to 20 seconds for alert channels, then 10 for its worker.
    stop_grace_period: 45s
    depends_on:
      redis:
        condition: service_healthy
    environment:
      PAPERDESK_REDIS_URL: redis://redis:6379/0
      PAPERDESK_ALERT_URLS: ${PAPERDESK_ALERT_URLS:-}
      PAPERDESK_HEARTBEAT_URL: ${PAPERDESK_HEARTBEAT_URL:-}
      PAPERDESK_DASHBOARD_TOKEN: ${PAPERDESK_DASHBOARD_TOKEN:?set it in .env, to at least 16 characters}
    # A published port reaches only a server that listens on the container's own address.
    command: [run, --state, /data/state, --host, 0.0.0.0]
    ports:
      - 127.0.0.1:8750:8750
    volumes:
      - ./desk:/desk:ro
      - data:/data
    healthcheck:
      test: [CMD, paperdesk, status, --state, /data/state]
      interval: 5m
      start_period: 15m
    logging:
      options:
        max-size: 10m
        max-file: "3"

  # All durable state is in the ledger, so Redis needs no persistence. Its port is not published.
  redis:
    image: redis:8-alpine
    restart: unless-stopped
    command: [redis-server, --save, "", --appendonly, "no"]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 10s

volumes:
  data:
