"""A Celery application on the broker at BROKER_URL. Run as a program, it calls a worker and then stops it."""

import json
import os

from celery import Celery

app = Celery("shop", broker=os.environ["BROKER_URL"], backend="rpc://")


@app.task(name="add")
def add(a, b):
    return a + b


@app.task(name="divide")
def divide(a, b):
    return a / b


if __name__ == "__main__":
    report = {
        "sum": add.delay(40, 2).get(timeout=20),
        "failure": type(divide.delay(1, 0).get(timeout=20, propagate=False)).__name__,
        "ping": app.control.ping(timeout=20, limit=1),
    }
    app.control.shutdown()
    app.close()
    print(json.dumps(report))
