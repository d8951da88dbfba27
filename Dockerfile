# See docs/clusters.md. The base is any Debian or Ubuntu whose python3 is 3.11 to 3.13.
ARG BASE=debian:12-slim
# hadolint ignore=DL3006
FROM ${BASE}

# Debian drops a version at each security update, so these are not pinned.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        ca-certificates libegl1 libgl1 libopengl0 libosmesa6 python3 python3-venv tini \
    && rm -rf /var/lib/apt/lists/* \
    && mkdir -p /usr/share/glvnd/egl_vendor.d \
    && echo '{"file_format_version": "1.0.0", "ICD": {"library_path": "libEGL_nvidia.so.0"}}' \
        > /usr/share/glvnd/egl_vendor.d/10_nvidia.json \
    && python3 -m venv /opt/berth
ENV PATH=/opt/berth/bin:$PATH

# pip's settings, and any credentials in them, come as a build secret and so stay out of the layers.
WORKDIR /src
COPY constraints.txt ./
ARG TORCH=cuda
ARG TORCH_INDEX=""
# hadolint ignore=DL3013
RUN --mount=type=secret,id=pip.conf,target=/etc/pip.conf \
    pip install --no-cache-dir --constraint constraints.txt ${TORCH_INDEX:+--extra-index-url "$TORCH_INDEX"} torch \
    && python -c "import sys, torch; got = 'cuda' if torch.version.cuda else 'cpu'; \
sys.exit(got != sys.argv[1] and f'TORCH={sys.argv[1]}, but pip chose a {got} build. Set TORCH_INDEX.')" "$TORCH"

COPY pyproject.toml ./
ARG EXTRAS=atari,box2d,contrib,export,figures,mujoco,search,tensorboard,video
RUN --mount=type=secret,id=pip.conf,target=/etc/pip.conf \
    python -c "import sys, tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
extras = [p['optional-dependencies'][e] for e in sys.argv[1].split(',') if e]; \
print(*sum(extras, p['dependencies']), sep='\n')" "$EXTRAS" > requirements.txt \
    && pip install --no-cache-dir --constraint constraints.txt --requirement requirements.txt

COPY . ./
RUN --mount=type=secret,id=pip.conf,target=/etc/pip.conf \
    pip install --no-cache-dir --no-deps . \
    && useradd --uid 1000 --no-create-home --home-dir /home/berth berth \
    && install --directory --mode 1777 /home/berth /work /work/outputs /leases

# Any user id can write to these, and has a name for libraries that ask.
ENV HOME=/home/berth USER=berth BERTH_LEASE_DIR=/leases PYTHONUNBUFFERED=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility,graphics
# GKE mounts the driver here, and sets no path to it. torch's Triton kernels need a C compiler.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin \
    TORCH_DISABLE_NATIVE_JIT=1
USER 1000
WORKDIR /work
# None under /work: below a mounted folder, a volume would hide what is written from the host.
VOLUME ["/leases"]
# An init passes on the signal of `docker stop`, and reaps what envs leave behind.
ENTRYPOINT ["tini", "--", "berth"]
