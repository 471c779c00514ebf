import sys

from typer.testing import CliRunner

from hudi_flight_tools.cli import app

LINE = ["ingest", "kafka", "topic", "table", "--brokers", "127.0.0.1:9092"]


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "confluent_kafka", None)
    result = CliRunner().invoke(app, LINE)
    assert result.exit_code == 1
    assert "pip install 'hudi-flight[kafka]'" in result.output


def test_a_malformed_option_is_not_repeated():
    result = CliRunner().invoke(app, [*LINE, "--kafka-option", "hunter2"])
    assert result.exit_code == 2
    assert "KEY=VALUE" in result.output
    assert "hunter2" not in result.output


def test_avro_needs_a_registry():
    result = CliRunner().invoke(app, [*LINE, "--format", "avro"])
    assert result.exit_code == 2
    assert "avro needs --schema-registry" in result.output
