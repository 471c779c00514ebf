"""The dbt adapter of hudi-flight, which dbt imports for a profile of `type: hudi_flight`.

`connections` runs statements through the Python client, and `adapter` has what macros cannot do.
The SQL is in the macros of `dbt.include.hudi_flight`.
"""

from dbt.adapters.base import AdapterPlugin
from dbt.adapters.hudi_flight.adapter import HudiFlightAdapter
from dbt.adapters.hudi_flight.connections import HudiFlightCredentials
from dbt.include.hudi_flight import PACKAGE_PATH

Plugin = AdapterPlugin(
    adapter=HudiFlightAdapter, credentials=HudiFlightCredentials, include_path=PACKAGE_PATH
)
