{% materialization incremental, adapter='hudi_flight' %}
  {% set relation = this.incorporate(type='table') %}
  {% set existing = load_cached_relation(relation) %}
  {% set is_rebuilt = existing is none or existing.is_view or should_full_refresh() %}
  {% set strategy = config.get('incremental_strategy') or 'default' %}
  {% set get_strategy_sql = adapter.get_incremental_strategy_macro(context, strategy) %}
  {% if strategy == 'insert_overwrite' %}
    {% do hudi_flight_check_partitions(none if is_rebuilt else relation) %}
  {% endif %}

  {% do hudi_flight_start_model() %}
  {% if is_rebuilt %}
    {% do hudi_flight_replace(relation, sql) %}
  {% else %}
    {% set staged = make_temp_relation(relation) %}
    {% do hudi_flight_check_contract(sql) %}
    {% call statement('stage') %}{{ create_table_as(true, staged, sql) }}{% endcall %}
    {% set on_change = incremental_validate_on_schema_change(config.get('on_schema_change')) %}
    {% set columns = process_schema_changes(on_change, staged, relation) %}
    {% call statement('main') %}
      {{ get_strategy_sql({
        'target_relation': relation,
        'temp_relation': staged,
        'unique_key': config.get('unique_key'),
        'dest_columns': columns or adapter.get_columns_in_relation(relation),
        'incremental_predicates': config.get('predicates') or config.get('incremental_predicates'),
      }) }}
    {% endcall %}
  {% endif %}
  {% do return(hudi_flight_finish_model(relation)) %}
{% endmaterialization %}


{# An overwrite of other partitions than the model's would delete rows that it means to keep. #}
{% macro hudi_flight_check_partitions(existing) %}
  {% set wanted = hudi_flight_column_names('partition_by') | map('lower') | sort %}
  {% if not wanted %}
    {% do exceptions.raise_compiler_error("The strategy insert_overwrite needs `partition_by`.") %}
  {% endif %}
  {% if existing %}
    {% set columns = adapter.get_columns_in_relation(existing) | selectattr('is_partition') %}
    {% set stored = columns | map(attribute='name') | map('lower') | sort %}
    {% if stored != wanted %}
      {% do exceptions.raise_compiler_error(
        existing ~ " is partitioned by " ~ stored ~ ", not by " ~ wanted ~ ". Use --full-refresh."
      ) %}
    {% endif %}
  {% endif %}
{% endmacro %}


{# Columns are dropped last, so that a model which fails keeps their values. #}
{% macro hudi_flight__sync_column_schemas(on_schema_change, relation, changes) %}
  {% set alterations = [] %}
  {% for column in changes.source_not_in_target %}
    {% do alterations.append('add column ' ~ column.quoted ~ ' ' ~ column.data_type) %}
  {% endfor %}
  {% if on_schema_change == 'sync_all_columns' %}
    {% for change in changes.new_target_types %}
      {% set name = adapter.quote(change.column_name) %}
      {% do alterations.append('alter column ' ~ name ~ ' type ' ~ change.new_type) %}
    {% endfor %}
    {% if changes.target_not_in_source %}
      {% set names = changes.target_not_in_source | map(attribute='quoted') | join(', ') %}
      {% do adapter.execute_after_commit('alter table ' ~ relation ~ ' drop columns (' ~ names ~ ')') %}
    {% endif %}
  {% endif %}
  {% if alterations %}
    {% do run_query('alter table ' ~ relation ~ ' ' ~ alterations | join(', ')) %}
  {% endif %}
{% endmacro %}


{# The strategies. dbt's own statements serve for `append`. #}

{% macro hudi_flight__get_incremental_default_sql(args) %}
  {% do return(get_incremental_merge_sql(args)) %}
{% endmacro %}


{% macro hudi_flight__get_incremental_merge_sql(args) %}
  {% if args.unique_key %}
    {% do return(default__get_incremental_merge_sql(args)) %}
  {% endif %}
  {% do return(get_incremental_append_sql(args)) %}
{% endmacro %}


{% macro hudi_flight__get_incremental_insert_overwrite_sql(args) %}
  {% set columns = args.dest_columns | map(attribute='quoted') | join(', ') %}
  insert overwrite table {{ args.target_relation }} ({{ columns }})
  select {{ columns }} from {{ args.temp_relation }}
{% endmacro %}


{% macro hudi_flight__get_incremental_delete_insert_sql(args) %}
  {% do adapter.begin_on_server() %}
  {% do return(default__get_incremental_delete_insert_sql(args)) %}
{% endmacro %}


{% macro hudi_flight__get_incremental_microbatch_sql(args) %}
  {% do adapter.begin_on_server() %}
  {% set time = config.get('event_time') %}
  delete from {{ args.target_relation }} as DBT_INTERNAL_DEST
  where {{ time }} >= cast({{ hudi_flight_text(model.batch.event_time_start) }} as timestamptz)
    and {{ time }} < cast({{ hudi_flight_text(model.batch.event_time_end) }} as timestamptz)
  {% for predicate in args.incremental_predicates or [] %} and ({{ predicate }}) {% endfor %};
  {{ get_incremental_append_sql(args) }}
{% endmacro %}
