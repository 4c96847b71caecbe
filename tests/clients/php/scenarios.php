<?php
// Usage: scenarios.php SCENARIO URL NAME. Prints what the scenario saw as JSON.

declare(strict_types=1);

use PhpAmqpLib\Connection\AMQPStreamConnection;
use PhpAmqpLib\Message\AMQPMessage;

// The library can be older than the interpreter.
error_reporting(E_ALL & ~E_DEPRECATED);
require getenv('AUTOLOAD');

function connect(string $url): AMQPStreamConnection
{
    ['host' => $host, 'port' => $port, 'user' => $user, 'pass' => $password, 'path' => $path] = parse_url($url);
    return new AMQPStreamConnection($host, $port, $user, $password, rawurldecode(substr($path, 1)));
}

// As a web request does it: the answer to the close is the only receipt.
function connection_per_message(string $url, string $queue): array
{
    foreach (range(0, 19) as $number) {
        $connection = connect($url);
        $channel = $connection->channel();
        $channel->queue_declare($queue, false, true, false, false);
        $channel->basic_publish(new AMQPMessage((string) $number, ['delivery_mode' => 2]), '', $queue);
        $connection->close();
    }

    $connection = connect($url);
    $channel = $connection->channel();
    $received = [];
    while ($message = $channel->basic_get($queue, true)) {
        $received[] = (int) $message->getBody();
    }
    $connection->close();
    return $received;
}

[, $scenario, $url, $name] = $argv;
echo json_encode($scenario($url, $name)), "\n";
