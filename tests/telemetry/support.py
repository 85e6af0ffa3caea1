"""Actors for the tests of telemetry, and ways to read what it says."""

import http.client
import logging
import os
import signal
import time
from urllib.parse import urlsplit

from monarch.actor import Actor, current_rank, endpoint, get_meter, proc_mesh, span, traced

HOSTILE = (
    "</script><img src=x onerror=document.title='struck'>\"'); DROP TABLE actors;--\\\n\ud800é"
)


class Trainer(Actor):
    def __init__(self, start_s=0):
        time.sleep(start_s)

    @endpoint
    def step(self, seconds=0, slow_rank=None, slow_seconds=0):
        if current_rank().rank == slow_rank:
            self.read_from_a_slow_disk(slow_seconds)
        elif seconds:
            time.sleep(seconds)

    def read_from_a_slow_disk(self, seconds):
        logging.getLogger("train").warning("the disk is slow")
        time.sleep(seconds)

    @endpoint
    def fail(self, text="no"):
        raise ValueError(text)

    @endpoint
    def die(self):
        os.kill(os.getpid(), signal.SIGKILL)

    @endpoint
    def run(self, function, *args):
        return function(*args)

    @endpoint
    def hire(self):
        self.staff = proc_mesh(gpus=1).spawn("staff", Trainer)
        self.staff.step.call().get()


class Relay(Actor):
    @endpoint
    @traced
    async def forward(self, others):
        with span("inner", size=3) as inner:
            inner.set_attribute("late", True)
            get_meter().create_counter("tokens.seen").add(5, {"split": "train"})
            if others is not None:
                await others.forward.call_one(None)


def table(history, sql, *parameters):
    return [tuple(row.values()) for row in history.query(sql, parameters)["rows"]]


def samples(text):
    """By a metric's name and the values of its labels, in the order of their names."""
    from prometheus_client.parser import text_string_to_metric_families

    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def fetch(url, body=None, **headers):
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.hostname, parts.port, timeout=60)
    try:
        path = f"{parts.path}?{parts.query}"
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def eventually(check, timeout_s=120):
    end_s = time.monotonic() + timeout_s
    while not (found := check()):
        assert time.monotonic() < end_s, "it never happened"
        time.sleep(0.05)
    return found
