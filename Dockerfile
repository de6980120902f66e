FROM rust:1.95-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends tini
WORKDIR /source
COPY . .
RUN cargo build --locked --release --package keelmq && strip target/release/keelmq

FROM debian:bookworm-slim
COPY --from=build /source/target/release/keelmq /usr/local/bin/keelmq
COPY --from=build /usr/bin/tini /usr/bin/tini
# A channel trusts these authorities if the broker has no ca.crt of its own.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/ca-certificates.crt
RUN groupadd --gid 1414 keelmq \
    && useradd --uid 1414 --gid 1414 --home-dir /var/lib/keelmq keelmq \
    && install -d -o keelmq -g keelmq -m 700 /var/lib/keelmq \
    && install -d /etc/keelmq/mqsc

# XDG_STATE_HOME makes /var/lib/keelmq/NAME the data folder, where the command line also finds the broker's socket.
ENV XDG_STATE_HOME=/var/lib \
    KEELMQ_LISTEN=0.0.0.0:1414 \
    KEELMQ_HTTP=0.0.0.0:9443 \
    KEELMQ_MQSC=/etc/keelmq/mqsc
USER 1414:1414
VOLUME /var/lib/keelmq
EXPOSE 1414 9443 9414
HEALTHCHECK --interval=10s --timeout=6s --start-period=60s CMD ["keelmq", "health"]
# As the first process, tini passes signals on to every subcommand, and reaps the programs that workers leave behind.
ENTRYPOINT ["tini", "-s", "--", "keelmq"]
CMD ["serve"]
