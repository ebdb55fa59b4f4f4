"""What the worker is measured against. Run as: python -m tests.benchmarks.worker.peers NAME SERVERS PREFIX

Each reads PREFIX.responses in the group PREFIX, and writes PREFIX.openai-chat.responses.
"""

import asyncio
import logging
import sys


async def copy_loop(servers, prefix, input_name="responses", output_name="openai-chat.responses"):
    """The limit: aiokafka alone, one transaction for each poll, with no translation, state or metrics."""
    from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
    from aiokafka.producer import sender

    output, group = f"{prefix}.{output_name}", prefix if input_name == "responses" else f"{prefix}.{input_name}"
    consumer = AIOKafkaConsumer(
        f"{prefix}.{input_name}",
        bootstrap_servers=servers,
        group_id=group,
        enable_auto_commit=False,
        auto_offset_reset="earliest",
        isolation_level="read_committed",
    )
    # At aiokafka's own back-offs, 20 and 100 ms, the loop would mostly sleep while its last transaction is finished.
    sender.BACKOFF_OVERRIDE = 0.001
    logging.getLogger("aiokafka").setLevel(logging.ERROR)  # It warns of each of those retries.
    producer = AIOKafkaProducer(
        bootstrap_servers=servers, transactional_id=group, max_batch_size=1 << 20, retry_backoff_ms=1
    )
    async with consumer, producer:
        while True:
            if not (polled := await consumer.getmany(timeout_ms=500)):
                continue
            async with producer.transaction():
                sent = []
                for source, records in polled.items():
                    batch = producer.create_batch()
                    for record in records:
                        key, value, headers = record.key, record.value, list(record.headers)
                        if batch.append(timestamp=None, key=key, value=value, headers=headers) is None:
                            sent.append(await producer.send_batch(batch, output, partition=source.partition))
                            batch = producer.create_batch()
                            batch.append(timestamp=None, key=key, value=value, headers=headers)
                    sent.append(await producer.send_batch(batch, output, partition=source.partition))
                offsets = {source: records[-1].offset + 1 for source, records in polled.items()}
                await asyncio.gather(producer.send_offsets_to_transaction(offsets, group), *sent)


async def plain_copy_loop(servers, prefix, input_name, output_name):
    """A hop with no transaction, as an executor's is."""
    from aiokafka import AIOKafkaConsumer, AIOKafkaProducer

    options = {"bootstrap_servers": servers, "auto_offset_reset": "earliest", "isolation_level": "read_committed"}
    consumer = AIOKafkaConsumer(f"{prefix}.{input_name}", **options)
    async with consumer, AIOKafkaProducer(bootstrap_servers=servers, enable_idempotence=True) as producer:
        async for record in consumer:
            await producer.send(f"{prefix}.{output_name}", record.value, record.key)


def stock_app(servers, prefix):
    """Faust as its manual has it: `exactly_once`, and otherwise only what it takes to run here."""
    import faust

    app = faust.App(
        prefix,
        broker=f"kafka://{servers}",
        processing_guarantee="exactly_once",
        store="memory://",
        topic_partitions=4,
        web_enabled=False,
        broker_session_timeout=9,
        broker_heartbeat_interval=1,
    )
    raw = {"key_type": bytes, "value_type": bytes, "key_serializer": "raw", "value_serializer": "raw"}
    source = app.topic(f"{prefix}.responses", allow_empty=True, **raw)
    output = app.topic(f"{prefix}.openai-chat.responses", **raw)
    return app, source, output, app.Table("streams", key_type=bytes, value_type=bytes)


def idiomatic_agent(servers, prefix):
    """The same translation as the worker's, with one table write and one send for each record."""
    from milena.ir import Translator

    app, source, output, table = stock_app(servers, prefix)
    translator = Translator("anthropic", "openai-chat")

    @app.agent(source)
    async def translate(records):
        async for event in records.events():
            key, headers = event.key, dict(event.headers)
            stream = translator.resume(table[key]) if key in table else translator.stream(key=key.decode())
            ended = headers["llm-kind"] == b"end"
            for chunk in (stream.end() if ended else stream.feed(event.value)).data:
                await output.send(key=key, value=chunk, headers=headers)
            if ended:
                await output.send(key=key, value=b"", headers=headers)
                table.pop(key, None)
            else:
                table[key] = stream.save()

    return app


def counting_agent(servers, prefix):
    """Passes each record on with a count of its key's records so far, which shows repeats and wrong state."""
    app, source, output, table = stock_app(servers, prefix)

    @app.agent(source)
    async def count(records):
        async for key, value in records.items():
            table[key] = b"%d" % (int(table.get(key, b"0")) + 1)
            await output.send(key=key, value=value + b" " + table[key])

    return app


if __name__ == "__main__":
    name, *where = sys.argv[1:]
    if name == "copy_loop":
        asyncio.run(copy_loop(*where))
    elif name == "plain_copy_loop":
        asyncio.run(plain_copy_loop(*where))
    else:
        import faust

        agent = {"idiomatic_agent": idiomatic_agent, "counting_agent": counting_agent}[name]
        faust.Worker(agent(*where), loglevel="error", quiet=True).execute_from_commandline()
