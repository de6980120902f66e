# A group of three, on one host for a trial. docs/guides/containers.md says how to make the secrets.
name: keelmq-group

# Each member finds itself in the list by its host name.
x-member: &member
  image: keelmq
  pull_policy: never
  restart: unless-stopped
  environment:
    KEELMQ_MEMBERS: mq-0=mq-0:9414,mq-1=mq-1:9414,mq-2=mq-2:9414
    KEELMQ_GROUP_KEY: /run/secrets/group-key
    KEELMQ_ADMIN_PASSWORD_FILE: /run/secrets/admin-password
    # The ports are published on loopback only. Remove this line if you publish them on a network.
    KEELMQ_HTTP_CLEAR_PASSWORDS: "true"
  secrets: [admin-password, group-key]

services:
  mq-0:
    <<: *member
    hostname: mq-0
    ports: ["127.0.0.1:1414:1414", "127.0.0.1:9443:9443"]
    volumes: ["mq-0:/var/lib/keelmq", "./mqsc:/etc/keelmq/mqsc:ro"]
  mq-1:
    <<: *member
    hostname: mq-1
    ports: ["127.0.0.1:1415:1414", "127.0.0.1:9444:9443"]
    volumes: ["mq-1:/var/lib/keelmq", "./mqsc:/etc/keelmq/mqsc:ro"]
  mq-2:
    <<: *member
    hostname: mq-2
    ports: ["127.0.0.1:1416:1414", "127.0.0.1:9445:9443"]
    volumes: ["mq-2:/var/lib/keelmq", "./mqsc:/etc/keelmq/mqsc:ro"]

secrets:
  admin-password:
    file: secrets/admin-password
  group-key:
    file: secrets/group-key

volumes:
  mq-0:
  mq-1:
  mq-2:
