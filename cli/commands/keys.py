import os
import time

import click

from straywatch import keys as store
from straywatch.cli import options
from straywatch.streams.endpoint import Endpoint

_KEY_VARIABLE = "STRAYWATCH_SIGNING_KEY"


@click.group()
def keys() -> None:
    """Manage the signing key, the digest key, and the keys that are trusted."""


@keys.command()
def create() -> None:
    """Make this user's signing key and digest key, unless they exist, and print the public key."""
    public_key = _own_key(create=True).public_key
    store.read_or_create(store.DIGEST_FILE, store.DigestKey.new_secret)
    click.echo(f"The keys are in {store.home()}. Trust this one with `straywatch keys trust`:", err=True)
    click.echo(public_key)


@keys.command()
@click.argument("public_key", required=False)
@options.broker(required=False)
@options.endpoint()
def trust(public_key: str | None, broker: str | None, endpoint: str | None) -> None:
    """Trust a public key, by default this user's own: here, and with --broker or --endpoint in the workers too."""
    remote = options.one_source(broker, endpoint, required=False)
    _decide(public_key_of(public_key) if public_key else _own_key().public_key, remote, trusted=True)


@keys.command()
@click.argument("public_key")
@options.broker(required=False)
@options.endpoint()
def revoke(public_key: str, broker: str | None, endpoint: str | None) -> None:
    """Stop trusting a public key. All that it signed becomes untrusted."""
    remote = options.one_source(broker, endpoint, required=False)
    public_key = public_key_of(public_key)
    if public_key not in store.trusted_keys() | trusted_at(remote):
        raise click.ClickException("that key is not trusted; `straywatch keys list` shows those that are")
    _decide(public_key, remote, trusted=False)


@keys.command()
@options.broker(required=False)
@options.endpoint()
def rotate(broker: str | None, endpoint: str | None) -> None:
    """Replace this user's signing key, and trust the new one. Processes pick it up when they next start.

    The old key stays trusted, so that what it signed still verifies. Revoke it if it has leaked.
    """
    remote = options.one_source(broker, endpoint, required=False)
    if os.environ.get(_KEY_VARIABLE):
        raise click.ClickException(f"{_KEY_VARIABLE} would override the new key; unset it to rotate this user's")
    old, secret = _own_key(), store.SigningKey.new_secret()
    public_key = store.SigningKey.parse(secret).public_key
    _decide(public_key, remote, trusted=True)  # First, so that a broker that is away leaves the old key in use.
    store.write_private(store.home() / store.SIGNING_FILE, secret, replace=True)
    click.echo(f"It replaces {old.public_key}", err=True)
    click.echo(public_key)


@keys.command("list")
@options.broker(required=False)
@options.endpoint()
def list_keys(broker: str | None, endpoint: str | None) -> None:
    """Print the public keys that are trusted here, or with --broker or --endpoint by the workers."""
    remote = options.one_source(broker, endpoint, required=False)
    has_key = os.environ.get(_KEY_VARIABLE) or (store.home() / store.SIGNING_FILE).exists()
    own = _own_key().public_key if has_key else None
    trusted = trusted_at(remote)
    for public_key in sorted(trusted | ({own} if own else set())):
        click.echo(
            f"{public_key}  {'trusted' if public_key in trusted else 'untrusted'}{'  own' * (public_key == own)}"
        )


def public_key_of(text: str) -> str:
    if not store.PUBLIC_KEY.fullmatch(text := text.strip().lower()):
        raise click.UsageError("a public key is 64 hexadecimal digits, as `straywatch keys create` prints it")
    return text


def trusted_at(remote: options.Remote) -> set[str]:
    """The keys that an installation trusts, or without one those that this user does."""
    if remote.endpoint:
        decisions = Endpoint.from_environment(remote.endpoint).get("decisions").values()
        return {decision["publicKey"] for decision in decisions if decision["kind"] == "trust"}
    if not (broker := remote.broker):
        return store.trusted_keys()
    import asyncio
    from contextlib import suppress

    from straywatch.streams import kafka
    from straywatch.streams.cluster import Cluster
    from straywatch.streams.codec import BadRecord
    from straywatch.streams.control import Controls
    from straywatch.streams.topics import Topic

    async def read() -> set[str]:
        controls = Controls()
        async for batch in kafka.read_topics(Cluster.from_environment(broker), Topic.CONTROL):
            for record in batch:
                with suppress(BadRecord):  # Workers pass over it too.
                    controls.apply((record.key or b"").decode(errors="replace"), record.value)
        return controls.trusted_keys

    return asyncio.run(read())


def _own_key(*, create: bool = False) -> store.SigningKey:
    if configured := os.environ.get(_KEY_VARIABLE):
        try:
            return store.SigningKey.load(configured)
        except ValueError as error:
            raise click.ClickException(f"{_KEY_VARIABLE}: {error}") from error
    path = store.home() / store.SIGNING_FILE
    if not (create or path.exists()):
        raise click.ClickException(f"there is no {path}; run `straywatch keys create`")
    try:
        return store.SigningKey.parse(store.read_or_create(store.SIGNING_FILE, store.SigningKey.new_secret))
    except (OSError, ValueError) as error:
        raise click.ClickException(f"{path}: {error}") from error


def _decide(public_key: str, remote: options.Remote, *, trusted: bool) -> None:
    if remote.broker:
        _tell_workers(public_key, remote.broker, trusted=trusted)
    elif remote.endpoint:
        server = Endpoint.from_environment(remote.endpoint)
        server.request("PUT" if trusted else "DELETE", server.target("trusted-keys", public_key))
    store.set_trusted(public_key, trusted)
    address = remote.broker or remote.endpoint
    where = f"here and at {address}" if address else "here; add --broker or --endpoint to tell the pipeline"
    click.echo(f"{public_key} is {'now' if trusted else 'no longer'} trusted {where}", err=True)


def _tell_workers(public_key: str, broker: str, *, trusted: bool) -> None:
    import asyncio

    from aiokafka.errors import KafkaError

    from straywatch.streams import codec, kafka
    from straywatch.streams.admin import ensure_topics
    from straywatch.streams.cluster import Cluster, ClusterError
    from straywatch.streams.control import Trust
    from straywatch.streams.topics import Topic

    cluster = Cluster.from_environment(broker)
    decision = Trust(public_key=public_key, at=int(time.time() * 1000))

    async def write() -> None:
        await ensure_topics(cluster)
        async with kafka.connected(kafka.new_producer(cluster), cluster) as producer:
            value = codec.dumps(decision) if trusted else None
            async with asyncio.timeout(kafka.STALL_TIMEOUT_S):
                await producer.send_and_wait(cluster.name(Topic.CONTROL), value, decision.key.encode())

    try:
        asyncio.run(write())
    except (KafkaError, TimeoutError) as error:
        raise ClusterError(f"cannot write to {cluster.name(Topic.CONTROL)}: {error!r}") from error
