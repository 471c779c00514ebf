"""Turns JSON, Avro and text into Arrow columns. It knows neither the sources nor the tables.

Every step takes many values at once, and either converts them all or raises. JSON goes through
`json_parser`, or Avro through `avro_reader`, and then both through `json_types`. `messages` builds
on those to decode a stream into `changes`, and is the module to read first. `text_values` reads
numbers and dates as people write them. `storable` has the rules for the types that Hudi lacks.
"""
