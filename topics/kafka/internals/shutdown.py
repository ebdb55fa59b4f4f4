"""Stops aiokafka's public clients in the cases in which their own `stop` leaves connections open."""

import asyncio

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, errors

_STOP_SECONDS = 2


async def stop_consumer(consumer: AIOKafkaConsumer) -> None:
    # `stop` cancels aiokafka's own tasks, and breaks off with the CancelledError of any that had not begun.
    await asyncio.gather(consumer.stop(), return_exceptions=True)
    await consumer._client.close()


async def stop_producer(producer: AIOKafkaProducer) -> None:
    # `stop` first sends what is queued, and with no broker it would wait for ever.
    try:
        async with asyncio.timeout(_STOP_SECONDS):
            await producer.stop()
    except (TimeoutError, errors.KafkaError):
        await producer.client.close()
