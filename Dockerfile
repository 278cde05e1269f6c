FROM python:3.13-slim AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY router router
RUN python -m venv /opt/warmroute && /opt/warmroute/bin/pip install --no-cache-dir '.[k8s,otel,picker]'
# xds-protos overwrites this package's files with an old copy, and spans would go out as JSON.
RUN /opt/warmroute/bin/pip install --no-cache-dir --force-reinstall --no-deps \
    $(/opt/warmroute/bin/pip freeze | grep '^opentelemetry-proto==')

FROM python:3.13-slim
COPY --from=build /opt/warmroute /opt/warmroute
ENV PATH=/opt/warmroute/bin:$PATH HOME=/tmp PYTHONUNBUFFERED=1
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
# The admin port asks for no key, so it stays on loopback until --admin-host is given.
EXPOSE 8000
ENTRYPOINT ["warmroute"]
CMD ["serve", "--host", "0.0.0.0"]
