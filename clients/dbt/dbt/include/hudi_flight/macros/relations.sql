{# The statements that create, alter and drop tables and views. #}

{% macro hudi_flight__create_table_as(temporary, relation, sql) -%}
  {%- do hudi_flight_check_name(relation) -%}
  {%- set has_contract = not temporary and hudi_flight_check_contract(sql) -%}
  {{ config.get('sql_header') or '' }}
  {% if temporary -%}
    create or replace temporary table {{ relation.include(database=false, schema=false).render() }}
  {%- else -%}
    {#- A table that dbt does not know of is never replaced. #}
    create {{ 'or replace ' if load_cached_relation(relation) }}table {{ relation.render() }}
    {{ hudi_flight_table_clauses() }}
  {%- endif %}
  as (
    {{ get_select_subquery(sql) if has_contract else sql }}
  )
{%- endmacro %}


{% macro hudi_flight__create_view_as(relation, sql) -%}
  {%- do hudi_flight_check_name(relation) -%}
  {%- do hudi_flight_check_contract(sql) -%}
  {{ config.get('sql_header') or '' }}
  create or replace view {{ relation.render() }} as (
    {{ sql }}
  )
{%- endmacro %}


{# The server would put `a.b` into another schema, where dbt does not look for it. #}
{% macro hudi_flight_check_name(relation) %}
  {% if '.' in relation.identifier %}
    {% do exceptions.raise_compiler_error(
      "The name of a table or a view cannot have a dot. Give it an `alias` without one."
    ) %}
  {% endif %}
{% endmacro %}


{# Checks the query against the model's contract, and returns whether it has one. #}
{% macro hudi_flight_check_contract(sql) %}
  {% set contract = config.get('contract') %}
  {% if not (contract and contract.enforced) %}
    {% do return(false) %}
  {% endif %}
  {% do get_assert_columns_equivalent(sql) %}
  {% do get_table_columns_and_constraints() %} {# which warns of each constraint #}
  {% do return(true) %}
{% endmacro %}


{# dbt would compare only the word `decimal`, without its digits. #}
{% macro hudi_flight__format_column(column) %}
  {% set formatted = column.name | lower ~ ' ' ~ column.data_type %}
  {% do return({'name': column.name, 'data_type': column.data_type, 'formatted': formatted}) %}
{% endmacro %}


{# Returns a config that names one column or several, as a list. #}
{% macro hudi_flight_column_names(setting) %}
  {% set value = config.get(setting) or [] %}
  {% if value is mapping %}
    {% do exceptions.raise_compiler_error("`" ~ setting ~ "` takes a column or a list of columns") %}
  {% endif %}
  {% do return([value] if value is string else value) %}
{% endmacro %}


{% macro hudi_flight_table_clauses() -%}
  {%- set key = hudi_flight_column_names('primary_key') -%}
  {%- set partition_by = hudi_flight_column_names('partition_by') -%}
  {%- set properties = dict(config.get('tblproperties') or {}) -%}
  {%- if config.get('ordering') -%}
    {%- do properties.update(ordering=hudi_flight_column_names('ordering') | join(',')) -%}
  {%- endif -%}
  {%- if config.get('table_type') -%}
    {%- do properties.update(type=config.get('table_type')) -%}
  {%- endif -%}
  {%- if key and model.resource_type == 'snapshot' -%}
    {%- do exceptions.raise_compiler_error(
      "A snapshot keeps several rows for each key, so it takes `unique_key` and no `primary_key`."
    ) -%}
  {%- endif -%}

  {%- if key %} primary key ({{ get_quoted_csv(key) }}) {%- endif -%}
  {%- if partition_by %} partitioned by ({{ get_quoted_csv(partition_by) }}) {%- endif -%}
  {%- if properties %} tblproperties (
    {%- for name, value in properties.items() -%}
      {%- set text = value | lower if value is boolean else value -%}
      {{ hudi_flight_text(name) }} = {{ hudi_flight_text(text) }}{{ ', ' if not loop.last }}
    {%- endfor -%}
  ) {%- endif -%}
{%- endmacro %}


{% macro hudi_flight__make_temp_relation(base_relation, suffix) %}
  {% set path = {'database': none, 'schema': none, 'identifier': base_relation.identifier ~ suffix} %}
  {% do return(base_relation.incorporate(path=path)) %}
{% endmacro %}


{# Without CASCADE, since the views that read it work again once its name is back. #}
{% macro hudi_flight__drop_view(relation) -%}
  drop view if exists {{ relation.render() }}
{%- endmacro %}


{% macro hudi_flight__alter_column_type(relation, column_name, new_column_type) %}
  {% call statement('alter_column_type') %}
    alter table {{ relation.render() }}
    alter column {{ adapter.quote(column_name) }} type {{ new_column_type }}
  {% endcall %}
{% endmacro %}


{# Comments wait for the commit, as a table cannot be altered by a transaction that wrote to it. #}
{% macro hudi_flight__persist_docs(relation, model, for_relation, for_columns) %}
  {% if for_relation and config.persist_relation_docs() and model.description %}
    {% do adapter.execute_after_commit(alter_relation_comment(relation, model.description)) %}
  {% endif %}
  {% if for_columns and config.persist_column_docs() and model.columns %}
    {% set names = adapter.get_columns_in_relation(relation) | map(attribute='name') | list %}
    {% set columns = validate_doc_columns(relation, model.columns, names) %}
    {% if columns %}
      {% do adapter.execute_after_commit(alter_column_comment(relation, columns)) %}
    {% endif %}
  {% endif %}
{% endmacro %}


{% macro hudi_flight__alter_relation_comment(relation, comment) %}
  comment on {{ 'view' if relation.is_view else 'table' }} {{ relation.render() }}
  is {{ hudi_flight_text(comment) }}
{% endmacro %}


{% macro hudi_flight__alter_column_comment(relation, column_dict) %}
  {% for name, column in column_dict.items() %}
    {% set text = hudi_flight_text(column.description) if column.description else 'null' %}
    {% if relation.is_view %}
      comment on column {{ relation.render() }}.{{ adapter.quote(name) }} is {{ text }};
    {% else %}
      {{ 'alter table ' ~ relation.render() if loop.first else ',' }}
      alter column {{ adapter.quote(name) }} comment {{ text }}
    {% endif %}
  {% endfor %}
{% endmacro %}
