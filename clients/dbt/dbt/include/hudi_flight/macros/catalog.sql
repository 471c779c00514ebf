{# What dbt asks about the warehouse. The server ignores case in names, so these do too. #}

{% macro hudi_flight_text(value) -%}
  '{{ value | string | replace("'", "''") }}'
{%- endmacro %}


{# The server would take another database for a part of the schema, where dbt finds nothing. #}
{% macro hudi_flight_check_database(database) %}
  {% if database and database.strip('"') | lower != 'hudi' %}
    {% do exceptions.raise_compiler_error(
      "There is no database " ~ database ~ ", only hudi. Leave `database` out, and use `schema`."
    ) %}
  {% endif %}
{% endmacro %}


{% macro hudi_flight__list_schemas(database) %}
  {% do hudi_flight_check_database(database) %}
  {% do return(run_query('show schemas')) %}
{% endmacro %}


{% macro hudi_flight__check_schema_exists(information_schema, schema) %}
  {% set query %}
    select count(*) from information_schema.schemata
    where lower(schema_name) = lower({{ hudi_flight_text(schema) }})
  {% endset %}
  {% do return(run_query(query)) %}
{% endmacro %}


{% macro hudi_flight__list_relations_without_caching(schema_relation) %}
  {% do hudi_flight_check_database(schema_relation.database) %}
  {% set query %}
    select table_catalog, table_name, table_schema,
      case table_type when 'VIEW' then 'view' else 'table' end as type
    from information_schema.tables
    where lower(table_schema) = lower({{ hudi_flight_text(schema_relation.schema) }})
  {% endset %}
  {% do return(run_query(query)) %}
{% endmacro %}


{% macro hudi_flight__get_columns_in_relation(relation) %}
  {% do return(adapter.get_columns_in_relation(relation)) %}
{% endmacro %}


{% macro hudi_flight__get_catalog(information_schema, schemas) %}
  {# With the names as they are stored, the server opens only the tables of these schemas. #}
  {% set names = [hudi_flight_text('')] %}
  {% for row in list_schemas(none) if row[0] | lower in schemas | map('lower') | list %}
    {% do names.append(hudi_flight_text(row[0])) %}
  {% endfor %}
  {% set query %}
    with tables as (
      select table_catalog, table_schema, table_name, table_type, table_comment
      from information_schema.tables where table_schema in ({{ names | join(', ') }})
    ), columns as (
      select table_schema, table_name, column_name, ordinal_position, data_type, column_comment
      from information_schema.columns where table_schema in ({{ names | join(', ') }})
    )
    select
      table_catalog as table_database, table_schema, table_name, table_type, table_comment,
      cast(null as string) as table_owner,
      column_name, ordinal_position as column_index, data_type as column_type, column_comment
    from tables join columns using (table_schema, table_name)
    order by table_schema, table_name, column_index
  {% endset %}
  {% do return(run_query(query)) %}
{% endmacro %}
