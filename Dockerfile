FROM python:3.13-slim AS build
COPY pyproject.toml README.md /source/
COPY authsrv /source/authsrv
COPY migrations /source/migrations
COPY templates /source/templates
ARG EXTRAS=postgres
RUN python -m venv /opt/authsrv && /opt/authsrv/bin/pip install --no-cache-dir "/source[${EXTRAS}]"

FROM python:3.13-slim
COPY --from=build /opt/authsrv /opt/authsrv
RUN useradd --uid 10001 authsrv && install -d -o authsrv -m 700 /data
ENV PATH=/opt/authsrv/bin:$PATH AUTHSRV_HOST=0.0.0.0 AUTHSRV_DATA_DIR=/data
USER 10001
VOLUME /data
EXPOSE 9000
HEALTHCHECK --interval=15s --timeout=5s --start-period=30s \
  CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:9000/readyz')"]
CMD ["authsrv", "serve"]
