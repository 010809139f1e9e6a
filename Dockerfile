FROM python:3.13-slim AS build
COPY . /source
RUN python -m venv /opt/straywatch && /opt/straywatch/bin/pip install --no-cache-dir /source

FROM python:3.13-slim
RUN useradd --system --uid 10001 --no-create-home straywatch && install -d -o straywatch /data
COPY --from=build /opt/straywatch /opt/straywatch
ENV PATH=/opt/straywatch/bin:$PATH STRAYWATCH_HOME=/data
USER 10001
WORKDIR /data
ENTRYPOINT ["straywatch"]
CMD ["worker"]
