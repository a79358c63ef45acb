# Build from the repository's root: docker build -f serving/Dockerfile -t stillroom-serve .
FROM python:3.14-slim AS build
WORKDIR /source
COPY constraints.txt serving/requirements.txt ./
RUN python -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir -c constraints.txt -r requirements.txt
COPY pyproject.toml README.md ./
COPY stillroom stillroom
COPY pretrain pretrain
COPY distill distill
COPY cluster cluster
RUN /opt/venv/bin/pip install --no-cache-dir --no-deps .

FROM python:3.14-slim
COPY --from=build /opt/venv /opt/venv
USER 1000
EXPOSE 8080
ENTRYPOINT ["/opt/venv/bin/stillroom", "serve", "/bundle", "--host", "0.0.0.0"]
