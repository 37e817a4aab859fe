FROM rust:1.95-slim-trixie AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked --bin aegis && strip target/release/aegis

FROM debian:trixie-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /src/target/release/aegis /usr/local/bin/
RUN groupadd --gid 65532 aegis \
 && useradd --uid 65532 --gid 65532 --no-log-init --home-dir /tmp --no-create-home aegis \
 && install -d -o 65532 -g 65532 /var/lib/aegis
# By number, so that Kubernetes can tell that it is not root.
USER 65532:65532
ENV AEGIS_CONFIG=/etc/aegis/aegis.toml
EXPOSE 7070 7071
ENTRYPOINT ["aegis"]
CMD ["serve"]
