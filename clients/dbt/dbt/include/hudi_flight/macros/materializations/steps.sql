{# The steps that materializations share. #}

{# Takes the place of dbt's own, to put a model and its hooks into one transaction. #}
{% macro run_hooks(hooks, inside_transaction=True) %}
  {% set all_hooks = hooks + (pre_hooks or []) + (post_hooks or []) %}
  {% if inside_transaction and all_hooks | selectattr('transaction') | list %}
    {% do adapter.begin_on_server() %}
  {% endif %}
  {% for hook in hooks if hook.transaction == inside_transaction %}
    {% call statement(auto_begin=inside_transaction) %}
      {{ render(hook.sql) }}
    {% endcall %}
  {% endfor %}
{% endmacro %}


{% macro hudi_flight_start_model() %}
  {% do run_hooks(pre_hooks, inside_transaction=false) %}
  {% do run_hooks(pre_hooks, inside_transaction=true) %}
{% endmacro %}


{# Returns what a materialization must return. #}
{% macro hudi_flight_finish_model(relation) %}
  {% do persist_docs(relation, model) %}
  {% do run_hooks(post_hooks, inside_transaction=true) %}
  {% do adapter.commit() %}
  {% do run_hooks(post_hooks, inside_transaction=false) %}
  {% do return({'relations': [relation]}) %}
{% endmacro %}


{#
  Builds a table or a view in place of what has its name. No statement replaces one with the other,
  so then the new one is built under another name first, in case its query fails.
#}
{% macro hudi_flight_replace(relation, sql) %}
  {% set existing = load_cached_relation(relation) %}
  {% set changes_type = existing is not none and existing.type != relation.type %}
  {% set built = make_intermediate_relation(relation) if changes_type else relation %}
  {% if changes_type %}
    {% do drop_relation_if_exists(load_cached_relation(built)) %}
  {% endif %}

  {% call statement('main') %}
    {{ create_view_as(built, sql) if relation.is_view else create_table_as(false, built, sql) }}
  {% endcall %}

  {% if changes_type %}
    {% do adapter.drop_relation(existing) %}
    {% do adapter.rename_relation(built, relation) %}
  {% endif %}
{% endmacro %}
