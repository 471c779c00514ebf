"""Turns JSON, messages and text into Arrow columns. It knows neither the sources nor the server.

Every step takes many values at once, and either converts them all or raises. JSON goes through
`json_parser` and then `json_types`. `messages` builds on those to decode a stream into `changes`,
and is the module to read first. `text_values` reads numbers and dates as people write them.
"""
