# Built by ./build.sh image, which fills the context and gives the arguments and the labels.
ARG BASE

FROM scratch AS payload
COPY . /

FROM ${BASE}
ARG BASE_USER
USER root
# Checks the base's vLLM by its files' hashes, then writes ours: graft_tool/package/image_layer.py.
RUN --mount=type=bind,from=payload,target=/graft ["python3", "-B", "/graft"]
USER ${BASE_USER}
