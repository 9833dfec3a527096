# Targets: cpu (the default), tensorrt, and baked, which is one of those with a model inside.
# docs/deployment.md has the commands.

# Debian or Ubuntu, with Python 3.11 or later as python3. TensorRT's wheels bring the CUDA libraries that they
# need and the container runtime brings the driver, so a CUDA base image is allowed but not required.
ARG CPU_BASE=python:3.11-slim-bookworm
ARG TENSORRT_BASE=python:3.11-slim-bookworm
ARG BAKE_INTO=cpu


# The wheel does not depend on the Python version, so both targets install this one.
FROM ${CPU_BASE} AS wheel
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ python3-venv \
    && python3 -m venv /opt/pip
WORKDIR /source
COPY . .
RUN /opt/pip/bin/pip wheel --no-cache-dir --no-deps --wheel-dir /wheels .


FROM ${CPU_BASE} AS cpu-packages
COPY pyproject.toml /source/
COPY scripts/requirements.py deploy/install-requirements /source/scripts/
RUN /source/scripts/install-requirements base
COPY --from=wheel /wheels /wheels
RUN /opt/pip/bin/pip --python /opt/enginebox/bin/python install --no-deps /wheels/*.whl


FROM ${TENSORRT_BASE} AS tensorrt-packages
# By the driver of the machines that will run the image: tensorrt needs 580 or later, and tensorrt-cu12 535 or later.
# Or tensorrt-rtx and tensorrt-rtx-cu12; docs/tensorrt.md compares them.
ARG TENSORRT_EXTRA=tensorrt
COPY pyproject.toml /source/
COPY scripts/requirements.py deploy/install-requirements /source/scripts/
RUN /source/scripts/install-requirements base "${TENSORRT_EXTRA}"
COPY --from=wheel /wheels /wheels
RUN /opt/pip/bin/pip --python /opt/enginebox/bin/python install --no-deps /wheels/*.whl


FROM ${CPU_BASE} AS cpu
COPY --from=cpu-packages /opt/enginebox /opt/enginebox
COPY deploy/healthcheck.py /opt/enginebox/
RUN useradd --uid 10001 --home-dir /cache enginebox && install --directory --owner 10001 --group 0 --mode 775 /cache
ENV PATH=/opt/enginebox/bin:$PATH HOME=/cache XDG_CACHE_HOME=/cache ENGINEBOX_HOST=0.0.0.0
USER 10001
EXPOSE 8000
HEALTHCHECK --interval=30s --timeout=20s --start-period=30m CMD ["python", "/opt/enginebox/healthcheck.py"]
ENTRYPOINT ["enginebox"]
CMD ["serve"]


FROM ${TENSORRT_BASE} AS tensorrt
COPY --from=tensorrt-packages /opt/enginebox /opt/enginebox
COPY deploy/healthcheck.py /opt/enginebox/
RUN useradd --uid 10001 --home-dir /cache enginebox && install --directory --owner 10001 --group 0 --mode 775 /cache
ENV PATH=/opt/enginebox/bin:$PATH HOME=/cache XDG_CACHE_HOME=/cache ENGINEBOX_HOST=0.0.0.0
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
EXPOSE 8000
HEALTHCHECK --interval=30s --timeout=20s --start-period=30m CMD ["python", "/opt/enginebox/healthcheck.py"]
ENTRYPOINT ["enginebox"]
CMD ["serve"]


FROM ${BAKE_INTO} AS baked
ARG MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
ARG EXPORT_FLAGS="--target cpu"
USER 0
# The download goes in the same step that removes it, so that the image holds the weights once.
RUN --mount=type=secret,id=hf_token \
    export HOME=/tmp/export XDG_CACHE_HOME=/tmp/export HF_TOKEN="$(cat /run/secrets/hf_token 2>/dev/null)" \
    && enginebox export "${MODEL}" --output /model ${EXPORT_FLAGS} \
    && chmod -R a+rX /model \
    && rm -rf /tmp/export
USER 10001
ENV ENGINEBOX_MODEL=/model


FROM cpu
