# Two images, built from the repository's root: `zookeeper`, and `shardkv` (the default).
# A base image that already has the Debian packages needs no network for them.
ARG BASE_IMAGE=debian:bookworm-slim

FROM $BASE_IMAGE AS base
# A new volume takes its owner from /data.
RUN groupadd --gid 10001 shardkv \
    && useradd --uid 10001 --gid 10001 --no-create-home --home-dir /tmp shardkv \
    && install --directory --owner shardkv --group shardkv --mode 700 /data


FROM base AS zookeeper
RUN packages="default-jre-headless libzookeeper-java"; dpkg --status $packages >/dev/null 2>&1 || { \
        apt-get update && apt-get install --yes --no-install-recommends $packages \
        && rm -r /var/lib/apt/lists/*; }
COPY --chown=shardkv deploy/zoo.cfg deploy/zookeeper.sh /opt/zookeeper/
USER 10001:10001
ENTRYPOINT ["sh", "/opt/zookeeper/zookeeper.sh"]
# A member reports a mode only while it is part of a quorum.
HEALTHCHECK --interval=3s --timeout=3s --start-period=60s CMD ["bash", "-c", \
    "exec 3<>/dev/tcp/127.0.0.1/2181 && echo srvr >&3 && grep Mode: <&3"]


FROM base AS python
RUN dpkg --status python3-venv >/dev/null 2>&1 || { \
        apt-get update && apt-get install --yes --no-install-recommends python3-venv \
        && rm -r /var/lib/apt/lists/*; }
ENV PATH=/opt/shardkv/bin:$PATH


FROM python AS build
# Anything but empty installs only from the wheels that `make wheels` fetched.
ARG OFFLINE=
ENV PIP_OPTIONS="--no-cache-dir ${OFFLINE:+--no-index --find-links /inputs}"
# Dependencies come first, so that their layer outlives a change to the source. The brackets make
# the wheels optional. S3 is included, since a container has no lasting folder for a backup.
COPY pyproject.toml deploy/wheel[s] /inputs/
RUN python3 -m venv /opt/shardkv \
    && python3 -c 'import sys, tomllib; \
project = tomllib.load(sys.stdin.buffer)["project"]; \
print(*project["dependencies"], *project["optional-dependencies"]["s3"], sep="\n")' \
        </inputs/pyproject.toml >/inputs/requirements.txt \
    && pip install $PIP_OPTIONS --requirement /inputs/requirements.txt
COPY . /source
RUN pip install $PIP_OPTIONS /source


FROM python AS shardkv
COPY --from=build /opt/shardkv /opt/shardkv
COPY --chown=shardkv deploy/healthcheck.py /opt/shardkv/
USER 10001:10001
WORKDIR /tmp
ENTRYPOINT ["shardkv"]
HEALTHCHECK --interval=5s --timeout=5s --start-period=60s \
    CMD ["python3", "-I", "-S", "/opt/shardkv/healthcheck.py"]
