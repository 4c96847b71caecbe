// Usage: scenarios.js SCENARIO URL NAME. Prints what the scenario saw as JSON.
"use strict";

const amqp = require("amqplib");

const [scenario, url, name] = process.argv.slice(2);

// Consumes until `count` messages have come. They are left unacknowledged.
async function take(channel, queue, count) {
  const messages = [];
  let finish;
  const finished = new Promise((resolve) => (finish = resolve));
  const { consumerTag } = await channel.consume(queue, (message) => {
    if (messages.push(message) === count) finish();
  });
  await finished;
  await channel.cancel(consumerTag);
  return messages;
}

const scenarios = {
  // The queue has room for all but the last message, which the broker nacks.
  async confirms(channel) {
    const room = 300;
    await channel.assertExchange(name, "direct");
    await channel.assertQueue(name, { maxLength: room, arguments: { "x-overflow": "reject-publish" } });
    await channel.bindQueue(name, name, "image.resizeRequested");

    const returned = [];
    channel.on("return", (message) => returned.push(message.fields.routingKey));
    const isAcked = (key, body, options) =>
      new Promise((resolve) => channel.publish(name, key, Buffer.from(body), options, (error) => resolve(!error)));

    const numbers = [...Array(room + 1).keys()];
    const acks = await Promise.all(numbers.map((n) => isAcked("image.resizeRequested", `${n}`, { persistent: true })));
    if (!(await isAcked("image.Unbound", "", { mandatory: true }))) throw new Error("a returned message was nacked");
    // Nobody asked for this one back, so it must stay away even though keyway sets `mandatory` upstream.
    if (!(await isAcked("image.Dropped", "", {}))) throw new Error("a dropped message was nacked");
    return {
      acked: numbers.filter((n) => acks[n]),
      nacked: numbers.filter((n) => !acks[n]),
      returned,
      received: (await take(channel, name, room)).map((message) => Number(message.content)),
    };
  },

  async deadLettering(channel) {
    const dead = `${name}.dead`;
    await channel.assertExchange(name, "direct");
    await channel.assertQueue(name, { deadLetterExchange: name, deadLetterRoutingKey: "image.resizeFailed" });
    await channel.assertQueue(dead);
    await channel.bindQueue(name, name, "image.resizeRequested");
    await channel.bindQueue(dead, name, "image.resizeFailed");

    channel.publish(name, "image.resizeRequested", Buffer.from("rejected"));
    const [message] = await take(channel, name, 1);
    channel.nack(message, false, false);
    const rejected = await take(channel, dead, 1);

    channel.publish(name, "image.resizeRequested", Buffer.from("expired"), { expiration: 1 });
    const expired = await take(channel, dead, 1);
    await channel.waitForConfirms();

    return [...rejected, ...expired].map(({ content, fields, properties }) => {
      const [death] = properties.headers["x-death"];
      return { body: `${content}`, reason: death.reason, key: fields.routingKey, firstKeys: death["routing-keys"] };
    });
  },
};

async function main() {
  const connection = await amqp.connect(url);
  const report = await scenarios[scenario](await connection.createConfirmChannel());
  await connection.close();
  console.log(JSON.stringify(report));
}

main();
