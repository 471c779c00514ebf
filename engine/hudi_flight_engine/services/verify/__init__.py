"""Looking for damage, with nothing changed and no lock taken."""

from hudi_flight_engine.services.verify.checks import verify
from hudi_flight_engine.services.verify.report import Finding, Verification

__all__ = ["Finding", "Verification", "verify"]
