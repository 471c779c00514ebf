{# dbt's cross-database macros, where its own form is not DuckDB's. #}

{% macro hudi_flight__current_timestamp() -%}
  now()
{%- endmacro %}


{% macro hudi_flight__date(year, month, day) -%}
  make_date({{ year }}, {{ month }}, {{ day }})
{%- endmacro %}


{% macro hudi_flight__dateadd(datepart, interval, from_date_or_timestamp) -%}
  {#- The null makes a timestamp of text, and lets one with a zone keep it. -#}
  (coalesce({{ from_date_or_timestamp }}, cast(null as timestamp))
    + ({{ interval }}) * interval '1 {{ datepart }}')
{%- endmacro %}


{# Counts the boundaries between two times. For weeks, DuckDB counts whole spans of seven days. #}
{% macro hudi_flight__datediff(first_date, second_date, datepart) -%}
  {%- set first = 'cast(' ~ first_date ~ ' as timestamp)' -%}
  {%- set second = 'cast(' ~ second_date ~ ' as timestamp)' -%}
  {%- if datepart | lower == 'week' -%}
    date_diff('week', date_trunc('week', {{ first }}), date_trunc('week', {{ second }}))
  {%- else -%}
    date_diff('{{ datepart }}', {{ first }}, {{ second }})
  {%- endif -%}
{%- endmacro %}


{% macro hudi_flight__listagg(measure, delimiter_text, order_by_clause, limit_num) -%}
  {%- if limit_num -%}
    array_to_string(
      list_slice(array_agg({{ measure }} {{ order_by_clause or '' }}), 1, {{ limit_num }}),
      {{ delimiter_text }}
    )
  {%- else -%}
    string_agg({{ measure }}, {{ delimiter_text }} {{ order_by_clause or '' }})
  {%- endif -%}
{%- endmacro %}


{% macro hudi_flight__safe_cast(field, type) -%}
  try_cast({{ field }} as {{ type }})
{%- endmacro %}
