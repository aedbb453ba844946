FROM python:3.15-slim

COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY paperdesk /source/paperdesk
RUN pip install --no-cache-dir --only-binary :all: --constraint /source/constraints.txt /source \
    && useradd --create-home --home-dir /data paperdesk

USER paperdesk
ENV PAPERDESK_CACHE=/data/cache
WORKDIR /desk
ENTRYPOINT ["paperdesk"]
CMD ["run", "--state", "/data/state"]
