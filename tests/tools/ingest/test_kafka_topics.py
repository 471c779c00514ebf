import pytest

from hudi_flight_tools.ingest.errors import IngestError
from hudi_flight_tools.ingest.sources.kafka_topics import match_topics, name_tables


def test_a_pattern_passes_over_internal_topics_unless_it_names_them():
    names = ["shop.a", "shop.b", "shopping", "_schemas", "__debezium-heartbeat.shop"]
    assert match_topics(names, ["shop.*"]) == {"shop.a", "shop.b"}
    assert match_topics(names, ["*"]) == {"shop.a", "shop.b", "shopping"}
    assert match_topics(names, ["_s*", "*.[b-z]"]) == {"_schemas", "shop.b"}


@pytest.mark.parametrize(
    ("topic", "template", "table"),
    [
        ("shop.public.orders", "", "public.orders"),
        ("page-views", "", "page-views"),
        ("shop.public.orders", "raw.{schema}_{table}", "raw.public_orders"),
        ("shop.public.orders", "{topic}", "shop.public.orders"),
        ("shop.public.orders", "sales", "sales"),
    ],
)
def test_the_table_of_a_topic(topic, template, table):
    assert name_tables([topic], template) == {topic: table}


def test_topics_share_a_table_only_if_it_is_named_outright():
    topics = ["eu.public.orders", "us.public.orders"]
    assert set(name_tables(topics, "orders").values()) == {"orders"}
    for template in ("", "{table}"):
        with pytest.raises(IngestError, match="would both go to the table"):
            name_tables(topics, template)


@pytest.mark.parametrize("template", ["{schema}", "{name}"])
def test_a_placeholder_that_has_no_value_is_refused(template):
    with pytest.raises(IngestError, match=r"has no \{\w+\}, only \{topic\}, \{table\}"):
        name_tables(["orders"], template)
