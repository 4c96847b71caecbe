"""Usage: pika_scenarios.py SCENARIO URL NAME. Prints what the scenario saw as JSON."""

import json
import re
import sys
import time

import pika
from pika.exceptions import ChannelClosedByBroker

SCENARIO, URL, NAME = sys.argv[1:]
PARAMETERS = pika.URLParameters(URL)


def connect():
    return pika.BlockingConnection(PARAMETERS).channel()


def with_queue():
    channel = connect()
    channel.queue_declare(NAME, durable=True)
    return channel


def wait_until(holds, *channels):
    deadline = time.monotonic() + 20
    while not holds():
        if time.monotonic() > deadline:
            raise TimeoutError
        for channel in channels:
            channel.connection.process_data_events(0.01)


def drain(channel):
    gets = iter(lambda: channel.basic_get(NAME, auto_ack=True), (None, None, None))
    return [(body.decode(), properties) for _, properties, body in gets]


def drain_bodies(channel):
    return [body for body, _ in drain(channel)]


def error_code(action):
    try:
        action()
    except ChannelClosedByBroker as error:
        return error.reply_code
    return None


def rpc(client, reply_to):
    server, addresses, replies = with_queue(), [], []

    def on_request(channel, method, request, body):
        addresses.append(request.reply_to)
        properties = pika.BasicProperties(correlation_id=request.correlation_id)
        channel.basic_publish("", request.reply_to, body.upper(), properties)
        channel.basic_ack(method.delivery_tag)

    def on_reply(_channel, _method, properties, body):
        replies.append([properties.correlation_id, body.decode()])

    server.basic_consume(NAME, on_request)
    client.basic_consume(reply_to, on_reply, auto_ack=True)
    for number, word in enumerate(["one", "two", "three"]):
        client.basic_publish(
            "", NAME, word, pika.BasicProperties(reply_to=reply_to, correlation_id=str(number))
        )
    wait_until(lambda: len(replies) == 3, server, client)
    return {"address": re.match(r"amq\.(gen|rabbitmq\.reply-to)", addresses[0])[0], "replies": replies}


def rpc_with_direct_reply_to():
    return rpc(connect(), "amq.rabbitmq.reply-to")


def rpc_with_server_named_queue():
    client = connect()
    return rpc(client, client.queue_declare("", exclusive=True).method.queue)


def transactions():
    reader, writer = with_queue(), connect()
    writer.tx_select()
    writer.basic_publish("", NAME, "kept")
    writer.basic_publish("", NAME, "")
    # A round trip, so that the broker has both publishes before the reader looks.
    writer.queue_declare(NAME, passive=True)
    report = {"before_commit": drain_bodies(reader)}
    writer.tx_commit()
    report["after_commit"] = drain_bodies(reader)
    writer.basic_publish("", NAME, "undone")
    writer.tx_rollback()
    writer.basic_publish("", NAME, "next")
    writer.tx_commit()
    return report | {"after_rollback": drain_bodies(reader)}


def cancel_from_broker():
    consumer, other, got, cancelled = with_queue(), connect(), [], []
    consumer.add_on_cancel_callback(lambda frame: cancelled.append(frame.method.consumer_tag))
    consumer.basic_consume(
        NAME, lambda *args: got.append(args[3].decode()), auto_ack=True, consumer_tag="watcher"
    )
    other.basic_publish("", NAME, "last")
    wait_until(lambda: got, consumer)
    other.queue_delete(NAME)
    wait_until(lambda: cancelled, consumer)
    consumer.basic_qos(prefetch_count=1)
    return {"got": got, "cancelled": cancelled, "is_open": consumer.is_open}


def qos_nack_recover():
    channel, arrived, tags = with_queue(), [], {}

    def on_message(_channel, method, _properties, body):
        tags[body.decode()] = method.delivery_tag
        arrived.append(body.decode() + " again" * method.redelivered)

    def take(count):
        wait_until(lambda: len(arrived) >= count, channel)
        taken = sorted(arrived)
        arrived.clear()
        return taken

    channel.confirm_delivery()
    for body in "abc":
        channel.basic_publish("", NAME, body)
    channel.basic_qos(prefetch_count=2)
    channel.basic_consume(NAME, on_message)
    report = {
        "prefetched": take(2),
        "held_back": channel.queue_declare(NAME, passive=True).method.message_count,
    }
    channel.basic_nack(tags["a"], requeue=True)
    report["after_requeue"] = take(1)
    channel.basic_nack(tags["b"], requeue=False)
    report["after_discard"] = take(1)
    channel.basic_recover(requeue=True)
    report["after_recover"] = take(2)
    channel.basic_ack(max(tags.values()), multiple=True)
    channel.connection.close()
    return report | {"left": drain_bodies(connect())}


def exclusive_queue():
    owner, other = connect(), connect()

    def look():
        return error_code(lambda: other.connection.channel().queue_declare(NAME, passive=True))

    owner.queue_declare(NAME, exclusive=True)
    other.confirm_delivery()
    other.basic_publish("", NAME, "hello")
    report = {"owner": drain_bodies(owner), "other": look()}
    owner.connection.close()
    wait_until(lambda: look() != report["other"], other)
    return report | {"after_close": look()}


def update_secret():
    channel = with_queue()
    channel.confirm_delivery()
    channel.basic_publish("", NAME, "before")
    channel.connection.update_secret(PARAMETERS.credentials.password, "renewed")
    channel.basic_publish("", NAME, "after")
    return drain_bodies(channel)


def user_id():
    channel = with_queue()
    channel.confirm_delivery()
    channel.basic_publish("", NAME, "own", pika.BasicProperties(user_id=PARAMETERS.credentials.username))
    forged = error_code(
        lambda: channel.basic_publish("", NAME, "forged", pika.BasicProperties(user_id="zoe"))
    )
    arrived = drain(channel.connection.channel())
    return {"forged": forged, "arrived": [[body, properties.user_id] for body, properties in arrived]}


print(json.dumps(globals()[SCENARIO]()))
