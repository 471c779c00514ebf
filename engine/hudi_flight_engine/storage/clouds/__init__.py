"""Talking to S3, Google Cloud Storage and Azure Blob Storage.

Read `bucket` first: it builds whole operations, such as a large upload, out of requests.
`connection` parses a URI and its storage options, and gets each request through, with retries and
fresh credentials. A `driver` makes one attempt at one request, and `s3`, `gcs` and `azure` are the
three drivers.
"""
