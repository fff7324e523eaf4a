# The `outbox` binary. This file has not been tested.
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked -p txoutbox-cli

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libssl3 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /src/target/release/outbox /usr/local/bin/outbox
# With an arena for each thread, glibc keeps twice the memory after large messages.
ENV MALLOC_ARENA_MAX=2
USER 65534:65534
ENTRYPOINT ["outbox"]
CMD ["relay"]
