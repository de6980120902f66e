# One broker, for this host alone. docs/guides/containers.md says how to make the secret.
name: keelmq

services:
  qm1:
    build: ../..
    image: keelmq
    restart: unless-stopped
    environment:
      KEELMQ_ADMIN_PASSWORD_FILE: /run/secrets/admin-password
      # The ports are published on loopback only. Remove this line if you publish them on a network.
      KEELMQ_HTTP_CLEAR_PASSWORDS: "true"
    ports: ["127.0.0.1:1414:1414", "127.0.0.1:9443:9443"]
    secrets: [admin-password]
    volumes: ["data:/var/lib/keelmq", "./mqsc:/etc/keelmq/mqsc:ro"]

secrets:
  admin-password:
    file: secrets/admin-password

volumes:
  data:
