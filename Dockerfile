# One image for both roles of a job. docs/installation.md says how to build and use it.
# SGLang's own image brings CUDA, a compiler and the engine's kernels.
ARG SGLANG_IMAGE=lmsysorg/sglang:v1.0.1
FROM ${SGLANG_IMAGE}

# Only the `te` back end, which needs Blackwell, needs TransformerEngine. Its binding takes minutes to compile.
ARG WITH_TRANSFORMER_ENGINE=false
ARG UV_NO_CACHE=1
ENV TRAINER=/opt/nvfp4/bin/python
WORKDIR /opt/megatron-nvfp4
RUN python3 -m pip install --no-cache-dir --target /opt/uv uv

COPY requirements.lock requirements-te.lock ./
COPY docker/install.sh docker/
RUN PATH=/opt/uv/bin:$PATH docker/install.sh dependencies

COPY pyproject.toml README.md ./
COPY docker docker
COPY megatron_nvfp4 megatron_nvfp4
COPY recipes recipes
COPY configs configs
COPY launchers launchers
RUN PATH=/opt/uv/bin:$PATH docker/install.sh package
