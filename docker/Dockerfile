# From the repository's root: docker build --file docker/Dockerfile --tag hudi-flight .
FROM python:3.11-slim AS build
# Such as [azure,kafka].
ARG EXTRAS=""
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY engine engine
COPY flight_server flight_server
COPY clients/dbt clients/dbt
COPY clients/python clients/python
COPY clients/tools clients/tools
RUN python -m venv /opt/hudi-flight \
    && /opt/hudi-flight/bin/pip install --no-cache-dir --constraint constraints.txt ".${EXTRAS}"

FROM python:3.11-slim
COPY --from=build /opt/hudi-flight /opt/hudi-flight
COPY docker/ready.py /opt/hudi-flight/ready.py
RUN useradd --uid 10001 --create-home hudi && install -d -o hudi -g hudi /warehouse /cache
# A number, so that Kubernetes can tell that it is not root.
USER 10001
ENV PATH=/opt/hudi-flight/bin:$PATH \
    XDG_CACHE_HOME=/cache \
    HUDI_FLIGHT_HOST=0.0.0.0 \
    HUDI_FLIGHT_HEALTH_PORT=8816 \
    HUDI_FLIGHT_METRICS_PORT=8817 \
    HUDI_FLIGHT_LOG_FORMAT=json
# 8818 is for the Iceberg catalog, which HUDI_FLIGHT_HTTP_PORT=8818 turns on.
EXPOSE 8815 8816 8817 8818
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s CMD ["python", "/opt/hudi-flight/ready.py"]
ENTRYPOINT ["hudi-flight"]
CMD ["serve", "/warehouse"]
