{% materialization table, adapter='hudi_flight' %}
  {% set relation = this.incorporate(type='table') %}
  {% do hudi_flight_start_model() %}
  {% do hudi_flight_replace(relation, sql) %}
  {% do return(hudi_flight_finish_model(relation)) %}
{% endmaterialization %}


{% materialization view, adapter='hudi_flight' %}
  {% set relation = this.incorporate(type='view') %}
  {% do hudi_flight_start_model() %}
  {% do hudi_flight_replace(relation, sql) %}
  {% do return(hudi_flight_finish_model(relation)) %}
{% endmaterialization %}


{# The rows go to a temporary table first. That refuses a value which its type would change. #}
{% materialization seed, adapter='hudi_flight' %}
  {% set relation = this.incorporate(type='table') %}
  {% set existing = load_cached_relation(relation) %}
  {% if existing and existing.is_view %}
    {% do exceptions.raise_compiler_error("Cannot seed to " ~ existing ~ ", as it is a view") %}
  {% endif %}

  {% set seed = load_agate_table() %}
  {% do store_result('agate_table', response='OK', agate_table=seed) %} {# for `seed --show` #}
  {% set staged = make_temp_relation(relation) %}
  {% set nulls, columns = [], [] %}
  {% for name in seed.column_names %}
    {% set type = config.get('column_types').get(name) or adapter.convert_type(seed, loop.index0) %}
    {% set column = adapter.quote_seed_column(name, config.get('quote_columns')) %}
    {% do nulls.append('cast(null as ' ~ type ~ ') as ' ~ column) %}
    {% do columns.append(column ~ ' as ' ~ column) %}
  {% endfor %}
  {% do run_query(create_table_as(true, staged, 'select ' ~ nulls | join(', ') ~ ' limit 0')) %}
  {% do adapter.insert_seed(staged, seed) %}

  {% do hudi_flight_start_model() %}
  {% do hudi_flight_replace(relation, 'select ' ~ columns | join(', ') ~ ' from ' ~ staged) %}
  {% do return(hudi_flight_finish_model(relation)) %}
{% endmaterialization %}
