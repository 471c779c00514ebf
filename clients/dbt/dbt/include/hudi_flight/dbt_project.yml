name: dbt_hudi_flight
version: "1.0"
config-version: 2
macro-paths: ["macros"]
