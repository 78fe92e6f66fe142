# The daemon's image. The first stage builds a venv, so that the image needs no compiler.
FROM debian:bookworm-slim AS build
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates gcc libc6-dev python3-dev python3-venv
COPY pyproject.toml setup.py README.md /source/
COPY phcsyncd /source/phcsyncd
# The system's packages stay visible, as pyverbs must be the distribution's.
RUN python3 -m venv --system-site-packages /opt/phcsyncd \
 && /opt/phcsyncd/bin/pip install --no-cache-dir /source

FROM debian:bookworm-slim
RUN apt-get update \
 && apt-get install -y --no-install-recommends ibverbs-providers python3 python3-pyverbs tzdata \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 19588 --user-group --no-create-home --shell /usr/sbin/nologin phcsyncd \
 && install -d -o phcsyncd -g phcsyncd /run/phcsyncd /var/lib/phcsyncd \
 && ln -s /opt/phcsyncd/bin/phcsyncd /usr/local/bin/
COPY --from=build /opt/phcsyncd /opt/phcsyncd
USER 19588:19588
EXPOSE 19588
HEALTHCHECK --interval=30s --timeout=10s CMD ["phcsyncd", "wait", "--allow-no-nic", "--timeout", "5"]
ENTRYPOINT ["phcsyncd"]
CMD ["run"]
