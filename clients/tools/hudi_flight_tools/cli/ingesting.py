"""`hudi-flight ingest kafka`: an ingest's life as a process."""

import logging
import signal
from functools import partial

from hudi_flight_tools.cli.exits import fail
from hudi_flight_tools.cli.place import Place
from hudi_flight_tools.ingest.errors import IngestError
from hudi_flight_tools.ingest.patience import Patience
from hudi_flight_tools.ingest.pump import ingest
from hudi_flight_tools.ingest.reader import calm_garbage_collector
from hudi_flight_tools.ingest.settings import Source, Target

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def ingest_until_stopped(source: Source, target: Target, place: Place) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("hudi_flight_tools.ingest").setLevel(logging.INFO)
    calm_garbage_collector()
    patience = Patience()

    def stop(*_: object) -> None:
        patience.stop()
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)  # a second signal ends the process at once

    for number in _STOP_SIGNALS:
        signal.signal(number, stop)
    connect = partial(place.connect, creates=target.create, maintenance=True, retries=0)
    try:
        ingest(connect, source, target, patience)
    except IngestError as error:
        fail(str(error))
