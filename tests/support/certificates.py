"""Certificates for a server on loopback and for its clients."""

import subprocess

import pytest


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """Each certificate is its own authority."""
    folder = tmp_path_factory.mktemp("certificates")
    for name in ("server", "client", "other"):
        line = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 "
        line += f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.1 "
        line += f"-keyout {name}.key -out {name}.crt"
        subprocess.run(line.split(), cwd=folder, check=True, capture_output=True)
    return folder
