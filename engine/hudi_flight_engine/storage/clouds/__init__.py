"""Talking to S3, Google Cloud Storage and Azure Blob Storage.

Read `bucket` first: it builds whole operations, such as a large upload, out of requests.
`connection` gets each request through, with retries and fresh credentials. A `driver` makes one
attempt at one request, and `s3`, `gcs` and `azure` are the three drivers. `address` parses URIs
and storage options.
"""
