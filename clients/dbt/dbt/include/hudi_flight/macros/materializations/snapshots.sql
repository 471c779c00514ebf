{# dbt's own materialization takes the snapshots, with one MERGE each. #}

{% macro hudi_flight__snapshot_get_time() -%}
  cast(now() as timestamp)
{%- endmacro %}


{% macro hudi_flight__snapshot_string_as_time(timestamp) -%}
  cast({{ hudi_flight_text(timestamp) }} as timestamp)
{%- endmacro %}


{# Validity is kept as timestamps even if `updated_at` is a date, as a delete has a time of day. #}
{% macro hudi_flight__build_snapshot_table(strategy, sql) %}
  {% set query = default__build_snapshot_table(strategy, sql) %}
  {% set names = config.get('snapshot_table_column_names') or get_snapshot_table_column_names() %}
  {% set times = [names.dbt_updated_at, names.dbt_valid_from, names.dbt_valid_to] %}
  {% set casts = [] %}
  {% for column in get_column_schema_from_query(query) %}
    {% if column.name in times and column.dtype == 'date' %}
      {% do casts.append('cast(' ~ column.quoted ~ ' as timestamp) as ' ~ column.quoted) %}
    {% endif %}
  {% endfor %}
  {% if casts %}
    select * replace ({{ casts | join(', ') }}) from ({{ query }}) as versions
  {% else %}
    {{ query }}
  {% endif %}
{% endmacro %}
