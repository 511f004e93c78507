# One image for both roles of a job. docs/installation.md says how to build and use it.
# SGLang's own image brings CUDA, a compiler and the engine's kernels.
ARG SGLANG_IMAGE=lmsysorg/sglang:v1.0.1
FROM ${SGLANG_IMAGE}

# SGLang pins its own torch, so the trainer gets an environment of its own.
ENV TRAINER=/opt/nvfp4/bin/python
WORKDIR /opt/megatron-nvfp4
COPY requirements.lock ./
RUN python3 -m pip install --no-cache-dir --target /opt/uv uv \
    && /opt/uv/bin/uv venv --python 3.12 /opt/nvfp4 \
    && /opt/uv/bin/uv --no-config pip install --no-cache --python $TRAINER --no-deps -r requirements.lock

# Only the `te` back end, which needs Blackwell, uses TransformerEngine. Its binding takes minutes to compile.
ARG WITH_TRANSFORMER_ENGINE=false
RUN if [ "$WITH_TRANSFORMER_ENGINE" = true ]; then \
        /opt/uv/bin/uv --no-config pip install --no-cache --python $TRAINER --no-build-isolation \
        "transformer-engine[pytorch]==2.21.0" \
        # That put back the NCCL that torch asks for.
        && /opt/uv/bin/uv --no-config pip install --no-cache --python $TRAINER --no-deps -r requirements.lock; \
    fi

COPY pyproject.toml README.md ./
COPY megatron_nvfp4 megatron_nvfp4
COPY recipes recipes
COPY configs configs
COPY launchers launchers
# SGLang finds the serving plugin through the package's entry point, and needs little else of ours.
RUN /opt/uv/bin/uv --no-config pip install --no-cache --python $TRAINER --no-deps . \
    && python3 -m pip install --no-cache-dir --no-deps . lazy-loader simpleeval \
    && $TRAINER -m megatron_nvfp4 recipes
