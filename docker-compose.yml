# authsrv, PostgreSQL and Caddy. Put DOMAIN, POSTGRES_PASSWORD and SECRET_KEY in .env: see docs/production.md.
services:
  authsrv:
    build: .
    restart: unless-stopped
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    environment:
      AUTHSRV_ISSUER: https://${DOMAIN:?set DOMAIN to this server's public name}
      AUTHSRV_DATABASE_URL: postgresql://authsrv@postgres/authsrv
      PGPASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
      AUTHSRV_SECRET_KEY: ${SECRET_KEY:?set SECRET_KEY, from openssl rand -hex 32}
      AUTHSRV_TRUSTED_PROXIES: 172.29.113.2,fd3c:9a41:7e52::2
    networks: [front, back]
    depends_on:
      postgres: { condition: service_healthy }

  postgres:
    image: postgres:17-alpine
    restart: unless-stopped
    environment:
      POSTGRES_USER: authsrv
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
    volumes: [postgres:/var/lib/postgresql/data]
    networks: [back]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, authsrv]
      interval: 5s
      retries: 12

  caddy:
    image: caddy:2-alpine
    restart: unless-stopped
    environment:
      DOMAIN: ${DOMAIN:?set DOMAIN to this server's public name}
      NOTES_DOMAIN: ${NOTES_DOMAIN:-notes.localhost}
    ports: ["80:80", "443:443"]
    volumes: [./deploy/Caddyfile:/etc/caddy/Caddyfile:ro, caddy:/data]
    networks:
      front: { ipv4_address: 172.29.113.2, ipv6_address: "fd3c:9a41:7e52::2" }

  # The example MCP server: docker compose --profile example up
  notes:
    profiles: [example]
    build: { context: ., args: { EXTRAS: examples } }
    command: [uvicorn, "notes:app", --app-dir, /examples, --host, 0.0.0.0]
    healthcheck: { disable: true }
    environment:
      ISSUER: https://${DOMAIN}
      CONNECT_TO: http://authsrv:9000
      RESOURCE: https://${NOTES_DOMAIN:-notes.localhost}/mcp
    volumes: [./examples:/examples:ro]
    networks: [front]

networks:
  front:
    enable_ipv6: true  # Without it, Docker passes on all IPv6 users under one address.
    ipam:
      config:
        - { subnet: 172.29.113.0/24, ip_range: 172.29.113.128/25 }
        - { subnet: "fd3c:9a41:7e52::/64", ip_range: "fd3c:9a41:7e52::1:0/112" }
  back: { internal: true }

volumes:
  postgres:
  caddy:
