# What `dbt init` asks for.
fixed:
  type: hudi_flight
prompts:
  url:
    hint: grpc://HOST:PORT or grpc+tls://HOST:PORT
  token:
    hint: empty if the server has no token file
    default: ""
    hide_input: true
  schema:
    hint: where dbt builds its models
  threads:
    hint: 1 or more
    type: int
    default: 4
