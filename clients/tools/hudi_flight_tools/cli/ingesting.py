"""`hudi-flight ingest kafka`: an ingest's life as a process."""

import logging
import signal
from functools import partial

from hudi_flight_tools.cli.options import ConnectionOptions
from hudi_flight_tools.cli.terminal import exit_with_error
from hudi_flight_tools.ingest.connection import IngestLifecycle
from hudi_flight_tools.ingest.errors import IngestError
from hudi_flight_tools.ingest.options import KafkaOptions, SinkOptions
from hudi_flight_tools.ingest.sources.kafka import ingest_topic, raise_gc_threshold

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def ingest_until_stopped(
    source: KafkaOptions, target: SinkOptions, place: ConnectionOptions
) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("hudi_flight_tools.ingest").setLevel(logging.INFO)
    raise_gc_threshold()
    patience = IngestLifecycle()

    def stop(*_: object) -> None:
        patience.stop()
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)  # a second signal ends the process at once

    for number in _STOP_SIGNALS:
        signal.signal(number, stop)
    connect = partial(place.connect, creates=target.create, maintenance=True, retries=0)
    try:
        ingest_topic(connect, source, target, patience)
    except IngestError as error:
        exit_with_error(str(error))
